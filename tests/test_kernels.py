"""Each fused kernel against the plain path, at the 8B model's sizes and at awkward ones."""

import os
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from acdir_server.networks.critic.config import CriticConfig
from acdir_server.networks.critic.inputs import Verdict, VisibleSet
from acdir_server.networks.critic.network import Critic
from acdir_server.networks.forward_batch import AttentionLayout, ForwardBatch, Span
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.kernels.sampling import Draw
from acdir_server.networks.kv_cache import KVCache
from acdir_server.networks.layers.attention import HeadNorm
from acdir_server.networks.layers.experts import ExpertMatrices, Experts
from acdir_server.networks.layers.fp8 import Fp8Linear
from acdir_server.networks.layers.integer import IntegerLinear
from acdir_server.networks.layers.lora import LoraUpdate
from acdir_server.networks.layers.lora_by_mode import LoraByMode, Selector
from acdir_server.networks.layers.rotary import rotary_table
from acdir_server.networks.transformer_config import ExpertsConfig

from acdir_server.decoding.remask import Controls, answer
from tests.tiny import CONFIG

# With TRITON_INTERPRET=1 and triton installed, the float32 cases also run on a CPU: .ci/checks/triton.sh.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
pytestmark = [] if INTERPRETED else [pytest.mark.gpu]
every_dtype = pytest.mark.parametrize("dtype", [torch.float32] + [torch.bfloat16, torch.float16] * (not INTERPRETED))
PLAIN = PlainKernels()


@pytest.fixture
def fused():
    from acdir_server.networks.kernels.fused import FusedKernels

    torch.manual_seed(0)
    return FusedKernels()


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_rows_close(got, expected, tolerance=None):
    tolerance = tolerance or {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[expected.dtype]
    errors = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    assert errors.max() < tolerance


@every_dtype
@pytest.mark.parametrize("width", [96, 4096])
def test_add_norm(fused, dtype, width):
    residual, update, weight = normal(5, width, dtype=dtype), normal(5, width, dtype=dtype), normal(width, dtype=dtype)
    for given in (update, None):
        got, expected = (each.add_norm(residual, given, weight, 1e-5) for each in (fused, PLAIN))
        assert torch.equal(got[0], expected[0])
        assert_rows_close(got[1], expected[1])


@every_dtype
@pytest.mark.parametrize("width", [80, 12288])
def test_gated_activations(fused, dtype, width):
    gate_up = normal(5, 2 * width, dtype=dtype) * 4
    assert_rows_close(fused.swiglu(gate_up), PLAIN.swiglu(gate_up))
    assert_rows_close(fused.geglu(gate_up), PLAIN.geglu(gate_up))


@every_dtype
@pytest.mark.parametrize("width", [48, 2816])
def test_wide_norm(fused, dtype, width):
    rows, weight, addend, factors = (
        normal(*shape, dtype=dtype) for shape in ((5, width), (width,), (5, width), (2, 1))
    )
    for given in ((None, 1e-6), (weight, 1e-6, 0.3), (weight, 1e-6, 1.0, addend, (factors, integers(range(5))))):
        assert_rows_close(fused.wide_norm(rows, *given), PLAIN.wide_norm(rows, *given))


@every_dtype
@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "projected"), [(16, 8, 256, 32), (16, 2, 512, 18), (2, 1, 16, 3)]
)
def test_norm_heads(fused, dtype, heads, key_heads, size, projected):
    given = (
        normal(3, projected * size, dtype=dtype),
        HeadNorm(normal(2, size, dtype=dtype), 1e-6),
        heads,
        key_heads,
        4.0,
    )
    assert_rows_close(*(kernels.norm_heads(*given).view(-1, size) for kernels in (fused, PLAIN)))


def attention_shape(heads, key_heads, head_size, rotary_size=None, normed=False, block=None):
    return heads, key_heads, head_size, rotary_size or head_size, normed, block


ATTENTION_SHAPES = {
    "odd": attention_shape(3, 3, 32),
    "llada": attention_shape(*((2, 2) if INTERPRETED else (32, 32)), 128),
    "dream": attention_shape(*((3, 1, 32) if INTERPRETED else (28, 4, 128))),
    "sdar": attention_shape(*((4, 2, 32) if INTERPRETED else (32, 8, 128)), normed=True, block=4),
    "llada2": attention_shape(*((2, 1, 32, 16) if INTERPRETED else (16, 4, 128, 64)), normed=True, block=96),
}


@every_dtype
@pytest.mark.parametrize("shape", ATTENTION_SHAPES)
def test_attention_in_scratch_and_cache_slots(fused, dtype, shape):
    """Unwritten slots hold NaN, so a read beyond a span shows. There are more tiles than programs."""
    heads, key_heads, head_size, rotary_size, normed, block = ATTENTION_SHAPES[shape]
    norm = HeadNorm(normal(2, head_size, dtype=dtype), 1e-6) if normed else None
    ones = 16 if shape == "odd" or not INTERPRETED else 1
    cached = [704, 512, 640, 576]  # Pages in no order.

    def spans_of(*entries):
        pages = [cached if first is None else list(range(first, first + keys, 64)) for _, _, first, keys in entries]
        starts = accumulate(map(len, pages), initial=0)
        return [Span(*each[:2], start, each[3], own) for each, start, own in zip(entries, starts, pages, strict=False)]

    def cache_slots(start, stop):
        return [cached[position // 64] + position % 64 for position in range(start, stop)]

    first = spans_of((0, 131, 0, 131), (131, 200, None, 200), *((331 + i, 1, 331 + i, 1) for i in range(ones)))
    second = spans_of((0, 32, None, 200), (32, 64, 32, 64))
    passes = [
        (first, [*range(131), *range(200), *[0] * ones], [*range(131), *cache_slots(0, 200), *range(331, 331 + ones)]),
        (second, [*range(100, 132), *range(64)], [*cache_slots(100, 132), *range(32, 96)]),
    ]
    table = rotary_table(replace(CONFIG, rotary_dim=rotary_size, rope_theta=500000.0), 256, DEVICE)
    stores = [KVCache(512, 256, 2, key_heads, head_size, normal(1, dtype=dtype)) for _ in range(2)]
    for store in stores:
        store.keys.fill_(torch.nan)
        store.values.fill_(torch.nan)
    for spans, positions, slots in passes:
        qkv = normal(len(slots), (heads + 2 * key_heads) * head_size, dtype=dtype)
        limits = block and (integers(positions) // block + 1) * block
        outputs = []
        for kernels, store in zip((fused, PLAIN), stores, strict=True):
            layout = AttentionLayout.of(spans, DEVICE, limits)
            layout = replace(layout, spans=[]) if kernels is fused else layout
            batch = ForwardBatch(integers(slots), integers(positions), integers(slots), layout)
            queries = kernels.rotate_and_store(qkv, table, batch, store, 1, norm)
            outputs.append((queries, kernels.attend(queries, layout, store, 1)))
        for got, expected in zip(*outputs, strict=True):
            assert_rows_close(got, expected)
        assert torch.equal(stores[0].keys.isnan(), stores[1].keys.isnan())


@every_dtype
@pytest.mark.parametrize("shape", ["llada", "sdar"])
def test_attention_gives_the_same_bits_wherever_the_pages_lie(fused, dtype, shape):
    heads, key_heads, head_size, _, _, block = ATTENTION_SHAPES[shape]
    store, queries = (
        KVCache(8, 768, 2, key_heads, head_size, normal(1, dtype=dtype)),
        normal(80, heads * head_size, dtype=dtype),
    )
    adjacent, scattered = list(range(8, 392, 64)), [712, 392, 584, 456, 648, 520]
    store.keys.normal_()
    store.values.normal_()
    for source, target in zip(adjacent, scattered, strict=True):
        store.copy(source, target, 64)
    limits = block and (integers(range(250, 330)) // block + 1) * block
    layouts = [AttentionLayout.of([Span(0, 80, 0, 330, pages)], DEVICE, limits) for pages in (adjacent, scattered)]
    assert torch.equal(*(fused.attend(queries, layout, store, 1) for layout in layouts))


@every_dtype
@pytest.mark.parametrize("shape", ["sdar"] if INTERPRETED else ["llada", "sdar"])
@pytest.mark.parametrize("keys", [170] if INTERPRETED else [100, 590])
def test_attention_gives_the_same_bits_in_a_small_pass_and_a_large_one(fused, dtype, shape, keys):
    heads, key_heads, head_size, _, _, block = ATTENTION_SHAPES[shape]
    store = KVCache(640, 0, 1, key_heads, head_size, normal(1, dtype=dtype))
    store.keys.normal_(), store.values.normal_()
    queries, limits = normal(90, heads * head_size, dtype=dtype), block and integers(range(keys - 89, keys + 1))

    def attend(kernels, rows):
        spans = [Span(0, rows, 0, keys, list(range(0, keys, 64)))]
        return kernels.attend(queries[:rows], AttentionLayout.of(spans, DEVICE, block and limits[:rows]), store, 0)

    among_many = attend(fused, 90)
    assert_rows_close(among_many, attend(PLAIN, 90))
    assert all(torch.equal(attend(fused, rows), among_many[:rows]) for rows in (4, 32))


@every_dtype
@pytest.mark.parametrize("shape", [(2, 1, 256)] if INTERPRETED else [(2, 1, 16), (16, 8, 256), (16, 2, 512)])
def test_attention_in_a_sliding_window(fused, dtype, shape):
    heads, key_heads, head_size = shape
    if head_size == 512 and dtype == torch.float32:
        pytest.skip("such heads do not fit shared memory in float32")
    store = KVCache(320, 0, 1, key_heads, head_size, normal(1, dtype=dtype))
    store.keys.normal_(), store.values.normal_()
    queries, limits = normal(70, heads * head_size, dtype=dtype), integers(range(231, 301))
    layout = AttentionLayout.of([Span(0, 70, 0, 300, list(range(0, 300, 64)))], DEVICE, limits)
    layout = replace(layout, key_starts=limits - 150)
    assert_rows_close(*(kernels.attend(queries, layout, store, 0) for kernels in (fused, PLAIN)))


@pytest.mark.parametrize("method", [None, *[IntegerLinear(4), Fp8Linear()] * (not INTERPRETED)])
@torch.no_grad()
def test_experts_routed_by_softmax(fused, method):
    if isinstance(method, Fp8Linear) and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    dtype, (count, inner, width, tokens) = (
        (torch.float32, (8, 32, 64, 8)) if INTERPRETED else (torch.bfloat16, (128, 704, 2816, 2100))
    )
    with DEVICE:
        experts = ExpertMatrices(ExpertsConfig(count, 4, inner, inner), width).to(dtype)
    both = [type(kernels)(method) for kernels in (fused, PLAIN)]
    both[0].prepare(experts)
    rows, router, scales = (normal(*shape, dtype=dtype) for shape in ((tokens, width), (count, width), (count,)))
    rows[-1] = torch.nan

    def mix(kernels, rows):
        routing = kernels.route_by_softmax(rows, router, scales, 4, lambda logits: logits / width**0.5)
        return kernels.mix_experts(rows, experts, routing, gelu=True)

    got = mix(both[0], rows)
    assert_rows_close(got[:7], mix(both[1], rows[:7]), 5e-2 if method else None)
    assert torch.equal(mix(both[0], rows[:3]), got[:3])


@every_dtype
@pytest.mark.parametrize("tokens", [1, 45 if INTERPRETED else 700])
@torch.no_grad()
def test_experts(fused, dtype, tokens):
    """One expert is everyone's choice, so it has several tiles. A row of NaN, as padding may hold, harms no other."""
    sizes, width = ((8, 3, 32, 32, 4, 2), 96) if INTERPRETED else ((256, 8, 512, 512, 8, 4), 2048)
    with DEVICE:
        experts = Experts(ExpertsConfig(*sizes, scale=2.5, dense_layers=0), width).to(dtype)
    experts.bias.data = normal(sizes[0]) / 10 - 1
    experts.bias[5] = 1
    rows, shared = normal(tokens + 1, width, dtype=dtype), normal(tokens + 1, width, dtype=dtype) / 8
    rows[-1] = torch.nan
    got = fused.add_experts(rows, experts, shared)
    assert_rows_close(got[:-1], PLAIN.add_experts(rows[:-1], experts, shared[:-1]))
    assert torch.equal(fused.add_experts(rows[:1], experts, shared[:1]), got[:1])


@pytest.fixture(params=[8, 4])
def integer_kernels(request, fused):
    return [type(kernels)(IntegerLinear(request.param)) for kernels in (fused, PLAIN)]


@every_dtype
@pytest.mark.parametrize(("width", "out_width"), [(200, 40), (512, 32) if INTERPRETED else (12288, 4096)])
@torch.no_grad()
def test_integer_products_are_the_plain_ones_and_the_same_under_every_tile(integer_kernels, dtype, width, out_width):
    fused, plain = integer_kernels
    layer = torch.nn.Linear(width, out_width, bias=width == 200, device=DEVICE, dtype=dtype)
    plain.prepare(layer)
    rows = normal(270 if INTERPRETED else 1100, width, dtype=dtype)
    rows[-1, 3] = torch.nan
    got = fused.linear(rows, layer)
    assert_rows_close(got[:-1], plain.linear(rows[:-1], layer), 1e-2)
    assert got[-1].isnan().all()
    for count in (1, 33) if INTERPRETED else (1, 32, 33, 100, 200, 500):
        assert torch.equal(fused.linear(rows[:count], layer), got[:count])


@pytest.mark.parametrize("dtype", [torch.float32 if INTERPRETED else torch.bfloat16])
@torch.no_grad()
def test_integer_experts(integer_kernels, dtype):
    fused, plain = integer_kernels
    sizes, width, tokens = ((8, 3, 32, 32, 4, 2), 96, 40) if INTERPRETED else ((256, 8, 512, 512, 8, 4), 2048, 300)
    with DEVICE:
        experts = Experts(ExpertsConfig(*sizes, scale=2.5, dense_layers=0), width).to(dtype)
    experts.bias.data = normal(sizes[0]) / 10 - 1
    experts.bias[5] = 1
    plain.prepare(experts)
    rows, shared = normal(tokens, width, dtype=dtype), normal(tokens, width, dtype=dtype) / 8
    got = fused.add_experts(rows, experts, shared)
    assert_rows_close(got, plain.add_experts(rows, experts, shared), 2e-2)
    assert torch.equal(fused.add_experts(rows[:1], experts, shared[:1]), got[:1])


@every_dtype
@pytest.mark.parametrize(
    ("vocabulary", "end_ids"),
    [(641, ()), (641, (5, 5)), (641, (2, 3, 9, 5)), (9000 if INTERPRETED else 126464, (5, 9))],
)
def test_choose(fused, dtype, vocabulary, end_ids):
    rows = 24
    logits = normal(rows, vocabulary, dtype=dtype) * 3
    logits[:4, 7] = 30  # The mask.
    logits[4:8, 5] = 30  # An end token.
    logits[8:10, 5] = -torch.inf
    logits[10, [300, 20, 600]] = 25  # A tie.
    logits[-1, 33] = logits[-2, 5] = torch.nan
    index = torch.arange(rows, device=DEVICE)
    draw = Draw(
        temperature=(index >= 12) * 1.5,
        key=torch.randint(-(2**31), 2**31, (rows,), dtype=torch.int32, device=DEVICE),
        floor=torch.where(index >= 18, 6.0, -torch.inf),
        ends_last=(index % 2).int(),
        current=index.int(),
        mask_id=7,
        end_ids=end_ids,
        sampled=True,
    )
    got, expected = fused.choose(logits, draw), PLAIN.choose(logits, draw)
    torch.testing.assert_close(got[:-2], expected[:-2], rtol=1e-4, atol=1e-5)
    assert torch.equal(got[:-2, 0], expected[:-2, 0])
    assert got[10, 0] == 20
    assert not got[-2:, 2].isfinite().any()
    chosen = expected[:, 0].int()
    got, expected = fused.distribution(logits, draw, chosen), PLAIN.distribution(logits, draw, chosen)
    torch.testing.assert_close(got[:-2], expected[:-2], rtol=1e-4, atol=1e-4)
    assert torch.equal(got[:-2, 3], expected[:-2, 3])
    assert got[10, 3] == 300


@every_dtype
@pytest.mark.parametrize("vocabulary", [641, 5000 if INTERPRETED else 262144])
def test_a_denoising_steps_logits(fused, dtype, vocabulary):
    raw = normal(6, vocabulary, dtype=dtype) * 12
    logits = PLAIN.cap_logits(raw, 30.0)
    torch.testing.assert_close(fused.cap_logits(raw, 30.0), logits, rtol=1e-5, atol=1e-5)
    logits[0, :300], logits[-1] = -torch.inf, torch.nan
    temperature = torch.tensor([0.8, 0.4, 1e-6, 5, 1, 1], device=DEVICE)
    got, expected = (kernels.draw_tempered(logits, temperature, integers(range(6))) for kernels in (fused, PLAIN))
    torch.testing.assert_close(got[:-1], expected[:-1], rtol=1e-4, atol=1e-4)
    assert torch.equal(got[:-1, 0], expected[:-1, 0]) and 0 <= got[-1, 0] < vocabulary
    softmax = (logits[:-1] / temperature[:-1, None]).softmax(-1).to(dtype)
    assert_rows_close(fused.tempered_softmax(logits, temperature, got, dtype)[:-1], softmax)


@every_dtype
@pytest.mark.parametrize("vocabulary", [641, 5000 if INTERPRETED else 126464])
def test_sampling_floor(fused, dtype, vocabulary):
    limits = [(0, 5, 0.5), (1, 0, 1), (1, 1, 1), (1, 40, 1), (1, 2**31 - 1, 1), (1, 0, 0), (0.7, 0, 0.9), (2, 50, 0.6)]
    temperature, top_k, top_p = torch.tensor(limits * 2, dtype=torch.float64, device=DEVICE).unbind(1)
    logits = normal(len(top_k), vocabulary, dtype=dtype) * 5
    logits[len(limits) :] -= 40
    logits[:, 7], logits[:, 9] = 50, -torch.inf
    given = (logits, temperature.float(), top_k.int(), top_p.float(), 7)
    assert torch.equal(fused.sampling_floor(*given), PLAIN.sampling_floor(*given))


@every_dtype
@pytest.mark.parametrize("vocabulary", [641, 5000 if INTERPRETED else 126464])
def test_restrict(fused, dtype, vocabulary):
    allowed = torch.randint(-(2**31), 2**31, (3, -(-vocabulary // 32)), dtype=torch.int32, device=DEVICE)
    logits, places = normal(4, vocabulary, dtype=dtype), integers([2, 0, 1, 2])
    expected = logits.clone()
    fused.restrict(logits, places, allowed)
    PLAIN.restrict(expected, places, allowed)
    assert torch.equal(logits, expected)
    assert logits.isinf().float().mean(1).tolist() == pytest.approx([0.5, 0, 0.5, 0.5], abs=0.1)


@pytest.mark.parametrize(("tokens", "width", "heads"), [(32, 128, 4), (96, 24, 3)])
def test_critic(fused, tokens, width, heads, sequences=3):
    from acdir_server.networks.kernels.triton_critic import fused_verdict

    config = CriticConfig({"width": 64, "hidden_layers": [0, 1]}, width=width, heads=heads, time_embed_dim=12)
    critic, shape = Critic(config).eval().to(DEVICE).requires_grad_(False), (sequences, tokens)
    critic.summary.normal_()
    present = torch.arange(tokens, device=DEVICE) < integers([[tokens], [1], [20]])
    probabilities = ((normal(*shape) * 9).sigmoid() for _ in range(2))
    age, distance = (torch.randint(low, 3, shape, device=DEVICE).float() for low in (1, 0))
    seen = VisibleSet(
        present, normal(*shape, 2, 64), *probabilities, normal(*shape) > 0, age, distance, normal(3).abs()
    )
    allowed = present & (normal(*shape) > -0.5)
    torch.testing.assert_close(fused_verdict(critic, seen, allowed), critic(seen, allowed), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("width", "outputs"), [(5, 64), (96, 7), (1536 + 40, 48)])
def test_a_critics_product_does_not_depend_on_the_other_rows(fused, width, outputs):
    layer, rows = torch.nn.Linear(width, outputs, device=DEVICE).requires_grad_(False), normal(3, 23, width)
    expected = layer(rows)
    fused.prepare_critic(layer)
    assert_rows_close(layer(rows), expected, 5e-3)
    assert torch.equal(layer(rows)[2, 20:], layer(rows[2, 20:]))


@pytest.mark.parametrize("width", [32, 96])
def test_remask_answer(fused, width, sequences=40):
    from acdir_server.decoding.fused_remask import fused_answer

    def below(limit, *shape):
        return torch.randint(limit, (sequences, *shape), device=DEVICE)

    verdict = Verdict(normal(sequences, width) * 8, normal(sequences, 3) * 3, normal(sequences, 3))
    verdict.count_logits[-1] = verdict.token_scores[-1] = torch.nan
    allowed = below(width, width) < below(4, 1) ** 3  # Often none, one or two.
    noise = (normal(sequences, size) * below(2, 1) for size in (3, 3, 3, width))
    given = (verdict, allowed, below(3, width).float(), Controls(below(4), below(2) + 1, below(2).float(), *noise))
    got, expected = fused_answer(*given), answer(*given)
    torch.testing.assert_close(got[:-1], expected[:-1], rtol=1e-4, atol=1e-5)
    assert set(got[:-1, 0].tolist()) == {0, 1, 2}
    assert got[-1, 2].isnan()
    assert got[-1, 3:5].max() < width


@pytest.mark.parametrize("dtype", [torch.float16] + [torch.bfloat16] * (not INTERPRETED))
@pytest.mark.parametrize("rows", [1, 17, 32])
def test_a_few_rows_through_a_narrowing_layer(fused, dtype, rows):
    layer, inputs = torch.nn.Linear(4096, 100, False, DEVICE, dtype).requires_grad_(False), normal(rows, 4096)
    expected = inputs.to(dtype).float() @ layer.weight.float().T
    assert_rows_close(fused.linear(inputs.to(dtype), layer), expected.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("method", [None, Fp8Linear(), IntegerLinear(8), IntegerLinear(4)])
@pytest.mark.parametrize(("width", "inner"), [(4096, 12288), (2112, 2816)])
@torch.no_grad()
def test_an_mlp_gives_a_row_the_same_bits_under_every_tile(fused, method, width, inner):
    if isinstance(method, Fp8Linear) and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    kernels, rows = type(fused)(method), normal(1024, width, dtype=torch.bfloat16)
    sizes = ((width, 2 * inner), (inner, width))
    layers = torch.nn.ModuleList(torch.nn.Linear(*each, False, DEVICE, torch.bfloat16) for each in sizes)

    def mlp(kernels, rows):
        return kernels.linear(kernels.swiglu_linear(kernels.as_input(rows), layers[0], None), layers[1])

    exact = mlp(PLAIN, rows)
    kernels.prepare(layers)
    among_many = mlp(kernels, rows)
    assert_rows_close(among_many, exact, {"": 0.01, "fp8": 0.08, "int8": 0.03, "int4": 0.2}[kernels.linear_method.name])
    for count in (1, 16, 32, 33, 128, 256):
        assert torch.equal(mlp(kernels, rows[:count]), among_many[:count]), count


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "out_width"), [(12288, 4096), (18944, 3584), (9728, 2560), (5120, 2048)])
def test_a_row_of_a_narrowing_layer_is_the_same_among_few_and_many(fused, width, out_width):
    layer = torch.nn.Linear(width, out_width, False, DEVICE, torch.bfloat16).requires_grad_(False)
    inputs = normal(1024, width, dtype=torch.bfloat16)
    among_many = fused.linear(inputs, layer)
    assert all(torch.equal(fused.linear(inputs[:rows], layer), among_many[:rows]) for rows in (1, 16, 32, 33, 128))


@pytest.mark.gpu
@pytest.mark.parametrize("in_triton", [True, False])
def test_fp8_products_are_close_and_rows_do_not_affect_each_other(fused, in_triton):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    fp8 = (type(fused) if in_triton else PlainKernels)(Fp8Linear())

    def block(kernels, residual):
        torch.manual_seed(1)
        layers = torch.nn.ModuleList(
            [torch.nn.Linear(512, 1536, bias=False), torch.nn.Linear(768, 512, bias=False), torch.nn.Linear(512, 512)]
        )
        kernels.prepare(layers.to(DEVICE, torch.bfloat16).requires_grad_(False))
        _, normed = kernels.add_norm(residual, residual, torch.ones_like(residual[0]), 1e-5)
        update = kernels.linear(kernels.swiglu(kernels.linear(normed, layers[0])), layers[1])
        return kernels.linear(kernels.as_input(update), layers[2])

    residual = normal(37, 512, dtype=torch.bfloat16)
    quantized = block(fp8, residual)
    assert_rows_close(quantized, block(PLAIN, residual), tolerance=0.12)
    residual[0, :3] = 1e4
    assert torch.equal(block(fp8, residual)[1:], quantized[1:])


@every_dtype
@pytest.mark.parametrize(("slots", "rank"), [(1, 16), (3, 24), (1, 128)])
@pytest.mark.parametrize("fp8_inputs", [False, True])
def test_lora_by_mode(fused, dtype, slots, rank, fp8_inputs):
    """The width has a short last piece, and only the first tile of rows has tokens of the last slot."""
    width, parts = 640, [range(128), range(128, 192), range(192, 256)]
    adapter = LoraByMode(parts, width, DEVICE, dtype)
    for selector in (Selector.of(slot + 1) for slot in range(slots)):
        updates = {rows.start: LoraUpdate(normal(rank, width) / 25, normal(len(rows), rank) / 4) for rows in parts[::2]}
        adapter.add(selector, updates)
    modes = integers([2 * slots, 2, 1, 0] + [0, 3] * 18)
    rows, outputs = normal(40, width, dtype=dtype), normal(40, 256, dtype=dtype)
    inputs = Fp8Linear().as_input(rows) if fp8_inputs else rows
    got = fused.lora(inputs, outputs.clone(), adapter, modes)
    assert_rows_close(got, PLAIN.lora(inputs, outputs, adapter, modes))
    assert torch.equal(got[modes < 2], outputs[modes < 2]) and not torch.equal(got[0], outputs[0])
    if not fp8_inputs:
        assert torch.equal(fused.lora(rows[1:2], outputs[1:2].clone(), adapter, modes[1:2].clone()), got[1:2])
