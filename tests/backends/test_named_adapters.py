"""Adapters that requests choose by name, against the same adapters as PEFT merges them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from acdir_server.networks.layers.lora import LoraUpdate
from acdir_server.networks.layers.lora_by_mode import LoraByMode, Selector
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.functional import linear

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.fit import fit
from acdir_server.errors import CheckpointError, GenerationError, RequestError, UsageError
from acdir_server.options import EngineOptions
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.backends.adapters import OfficialLLaDA, edit_json, edit_tensors, write_adapter
from tests.backends.named_adapters import write_lora
from tests.golden import gemma, nemotron

PROMPT = Raw(list(range(110, 200)))
SHORT = {"max_tokens": 8, "ignore_eos": True, "seed": 0, "top_logprobs": 0}
QUERY = "base_model.model.model.transformer.blocks.0.q_proj"
slow = pytest.mark.slow
CACHED = {"llada_fast_mode": "dual_cache", "block_length": 4, "speculate": 2}
REQUESTS = {
    "llada": [{}, {"cfg_scale": 1.5}, CACHED],
    "dream": [{}, CACHED],
    "sdar": [{}],
    "llada2": [{"block_length": 4}],
    "nemotron": [{"algorithm": name} for name in ("self_speculation", "autoregressive", "diffusion")],
    "gemma": [{"max_denoising_steps": 3}],
}


def answers(engine, models, requests=({},)):
    """Return one batch's results, by model."""
    jobs = [
        engine.planner.jobs([PROMPT], RequestSettings(**SHORT | request, model=model))[0]
        for model in models
        for request in requests
    ]
    results = iter(engine.run(jobs))
    return {model: [next(results) for _ in requests] for model in models}


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.token_ids == wanted.token_ids
        assert [each.logprob for each in result.logprobs] == pytest.approx(
            [each.logprob for each in wanted.logprobs], abs=2e-3
        )


def likelihood_of(engine, model=None):
    if engine.config.card.canvas_length:  # DiffusionGemma defines none.
        return 0.0
    return engine.loglikelihood([([5, 6], [7, 8])], model=model)[0].loglikelihood


def text(engine, model=None):
    return engine.generate(PROMPT, model=model, **SHORT).token_ids


@pytest.fixture
def folder(family, family_checkpoint, tmp_path_factory):
    golden = {"gemma": gemma, "nemotron": nemotron}.get(family)
    return golden.write_checkpoint(tmp_path_factory.mktemp(family)) if golden else family_checkpoint(family)


def two_adapters(folder, tmp_path):
    return {
        "all": write_lora(folder, tmp_path / "all", 1),
        "some": write_lora(folder, tmp_path / "some", 2, 20, ("v_proj", "up_proj"), use_rslora=True),
    }


@slow
@pytest.mark.parametrize("family", list(REQUESTS))
def test_a_mixed_batch_gets_each_merged_models_answers(family, folder, tmp_path):
    adapters, requests = two_adapters(folder, tmp_path), REQUESTS[family]
    with Engine(folder, device="cpu", lora_modules=adapters) as engine:
        answers(engine, [None], requests)  # The adapters must not find this prompt in the cache.
        mixed = answers(engine, ["all", None, "some"], requests)
        likelihoods = {name: likelihood_of(engine, name) for name in mixed}
        again = answers(engine, ["all"], requests[:1])["all"]
        assert_same(again, mixed["all"][:1])
        assert bool(again[0].stats["cached_tokens"]) == engine.config.card.block_causal
    assert len({tuple(own[0].token_ids) for own in mixed.values()}) == 3
    for name in ("all", None, "some") if family == "llada" else ("all", None):
        results = mixed[name]
        with Engine(folder, device="cpu", adapter_path=adapters.get(name)) as merged:
            expected = answers(merged, [None], requests)[None]
            likelihood = likelihood_of(merged)
        assert_same(results, expected)
        assert likelihoods[name] == pytest.approx(likelihood, abs=2e-3)
        row, wanted = results[0].stats, expected[0].stats
        assert row["model"] == (name or wanted["model"]) and row.keys() == wanted.keys()
        assert all(row[key] == wanted[key] for key in ("adapter", "adapter_hash", "adapter_fingerprint"))


def test_pefts_own_files_with_patterns_and_a_head(checkpoint, tmp_path):
    patterns = {"rank_pattern": {"blocks.1.q_proj": 2, "ff_out": 8}, "alpha_pattern": {"transformer.ff_out": 1}}
    write_adapter(OfficialLLaDA(checkpoint), tmp_path, **patterns)
    with Engine(checkpoint, lora_modules=[f"a={tmp_path}"], device="cpu") as engine:
        unmerged = answers(engine, ["a"])["a"]
    with Engine(checkpoint, adapter_path=tmp_path, device="cpu") as merged:
        assert_same(unmerged, answers(merged, [None])[None])


@slow
@pytest.mark.parametrize(
    "options",
    [{"quantization": "int8"}, {"quantization": "int4"}, {"actor_forward_dtype": "bfloat16"}, {"offload": "weights"}],
    ids=str,
)
def test_other_weight_formats_add_the_update_to_their_own_products(checkpoint, tmp_path, options, monkeypatch):
    tensors = load_file(write_lora(checkpoint, tmp_path, 1, 16, ("attn_out",)) / "adapter_model.safetensors")
    with Engine(checkpoint, lora_modules={"a": tmp_path}, device="cpu", **options) as engine:
        base, adapted = (answers(engine, [name])[name] for name in (None, "a"))
    assert base[0].token_ids != adapted[0].token_ids
    with Engine(checkpoint, device="cpu", **options) as engine:
        assert_same(base, answers(engine, [None])[None])
        kernels, layers = engine.models.kernels, {each.attn_out: each.layer for each in engine.models.actor.blocks}

        def with_update(inputs, layer, plain=kernels.linear):
            if layer not in layers:
                return plain(inputs, layer)
            name = f"base_model.model.model.transformer.blocks.{layers[layer]}.attn_out"
            down, up = tensors[f"{name}.lora_A.weight"], 6 / 16 * tensors[f"{name}.lora_B.weight"]
            return plain(inputs, layer) + linear(linear(inputs, down.to(inputs)), up.to(inputs))

        monkeypatch.setattr(kernels, "linear", with_update)
        assert_same(adapted, answers(engine, [None])[None])


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 20))
def test_a_token_gets_its_slots_update_and_its_phases(modes, rank):
    torch.manual_seed(0)
    layer = LoraByMode([range(5), range(5, 8)], 7, torch.device("cpu"), torch.float32)
    acts_in = {Selector.of(phase=1): (1, 3, 5), Selector.of(1): (2, 3), Selector.of(2, 0): (4,)}
    inputs, expected = torch.randn(len(modes), 7), torch.zeros(len(modes), 8)
    for selector, own_modes in acts_in.items():
        layer.add(selector, {0: LoraUpdate(torch.randn(20, 7), torch.randn(5, 20))})
        update = LoraUpdate(torch.randn(rank, 7), torch.randn(3, rank))
        layer.write(selector, {5: update})
        expected[:, 5:] += torch.tensor([[mode in own_modes] for mode in modes]) * inputs @ update.down.T @ update.up.T
    got = layer(inputs, torch.zeros(len(modes), 8), torch.tensor(modes))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_adapters_are_loaded_replaced_and_unloaded_in_fixed_slots(family_checkpoint, tmp_path):
    folder = family_checkpoint("sdar")
    first, second = write_lora(folder, tmp_path / "1", 1, 16), write_lora(folder, tmp_path / "2", 2, 3, ("o_proj",))
    with Engine(folder, device="cpu", max_loras=2) as engine:
        addresses, base = [each.data_ptr() for each in engine.models.actor.buffers()], text(engine)
        engine.load_lora_adapter("a", first)
        engine.load_lora_adapter("b", second)
        texts = [text(engine, name) for name in "ab"]
        assert base not in texts and texts[0] != texts[1]
        with pytest.raises(RequestError, match="set load_inplace"):
            engine.load_lora_adapter("a", second)
        with pytest.raises(RequestError, match="All 2 slots"):
            engine.load_lora_adapter("c", second)

        stream = engine.stream(PROMPT, model="a", **SHORT | {"max_tokens": 32})
        next(stream)
        engine.load_lora_adapter("a", second, load_inplace=True)
        *_, earlier = stream
        later = engine.generate(PROMPT, model="a", **SHORT)
        assert (earlier.token_ids[:4], earlier.stats["adapter"]) == (texts[0][:4], str(first))
        assert (later.token_ids, later.stats["adapter"], later.stats["cached_tokens"]) == (texts[1], str(second), 0)

        name = "base_model.model.lm_head.lora_B.weight"
        edit_tensors(first / "adapter_model.safetensors", {name: torch.full((264, 16), torch.nan)})
        with pytest.raises(CheckpointError, match=r"NaN or infinite values in .*lm_head"):
            engine.load_lora_adapter("a", first, load_inplace=True)
        assert text(engine, "a") == texts[1]

        engine.sleep(2)
        with pytest.raises(RequestError, match="asleep"):
            engine.load_lora_adapter("a", second, load_inplace=True)
        engine.wake_up()
        assert (text(engine), text(engine, "a")) == (base, texts[1])

        planned = engine.planner.jobs([PROMPT], RequestSettings(model="a", **SHORT))
        engine.unload_lora_adapter("a")
        with pytest.raises(GenerationError, match="a was unloaded"):
            engine.run(planned)
        with pytest.raises(RequestError, match=r"'a' is not served. Use acdir:\S+, b"):
            text(engine, "a")
        with pytest.raises(RequestError, match="No adapter is called 'a'"):
            engine.unload_lora_adapter("a")
        assert (text(engine), text(engine, "b")) == (base, texts[1])
        assert addresses == [each.data_ptr() for each in engine.models.actor.buffers()]


def test_requests_that_join_a_look_ahead_keep_their_adapters(family_checkpoint, tmp_path):
    folder, long = family_checkpoint("sdar"), [{"max_tokens": 16}]
    with Engine(folder, device="cpu", lora_modules=two_adapters(folder, tmp_path)) as engine:
        expected = answers(engine, ["all", None, "some"], long)
        engine.engine_thread.core.runner.looks_ahead = True
        with ThreadPoolExecutor(3) as pool:
            for name, got in zip(expected, pool.map(lambda name: answers(engine, [name], long), expected), strict=True):
                assert_same(got[name], expected[name])


def test_the_memory_plan_counts_the_slots(checkpoint):
    def planned(**options):
        config = EngineConfig(EngineOptions(ckpt_path=checkpoint, device="cpu", **options))
        (footprint,) = fit(config, config.actor_config, [torch.device("cpu")]).footprints.values()
        return footprint.weights

    with Engine(checkpoint, device="cpu", max_loras=3, max_lora_rank=20) as engine:
        layers = [each for each in engine.models.actor.modules() if isinstance(each, LoraByMode)]
    assert planned(max_loras=3, max_lora_rank=20) - planned() == sum(
        each.down.nbytes + each.up.nbytes for each in layers
    )


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "sets use_dora.*--adapter_path"),
        ({"init_lora_weights": "pissa"}, {}, "sets init_lora_weights"),
        ({"r": 5}, {}, "has wrong shapes"),
        ({"rank_pattern": {"(": 2}}, {}, "no regular expression"),
        ({"alpha_pattern": {"q_proj": "x"}}, {}, "object of positive numbers"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "lacks"),
        ({}, {f"{QUERY}.lora_B.bias": torch.ones(64)}, "unknown tensors"),
        ({}, {"base_model.model.model.transformer.wte.weight": torch.ones(264, 64)}, "changes .*wte.*--adapter_path"),
    ],
)
def test_an_adapter_that_no_slot_can_hold_is_refused(checkpoint, tmp_path, config, tensors, message):
    write_lora(checkpoint, tmp_path, 0)
    edit_json(tmp_path / "adapter_config.json", **config)
    edit_tensors(tmp_path / "adapter_model.safetensors", tensors)
    with pytest.raises(CheckpointError, match=message):
        EngineConfig(EngineOptions(ckpt_path=checkpoint, lora_modules={"a": tmp_path}))


def test_flags_that_do_not_fit_together_are_refused(checkpoint, tmp_path):
    path = str(write_lora(checkpoint, tmp_path, 0))
    one = {"lora_modules": [json.dumps({"name": "a", "path": path})]}
    for options, message in [
        ({"lora_modules": [path]}, "has no path|is no name"),
        ({"lora_modules": [f"a={path}"] * 2}, "given twice"),
        ({"lora_modules": {"a b": path}}, "is no name"),
        ({"lora_modules": {"a": path, "b": path}, "max_loras": 1}, "Raise --max_loras"),
        (one | {"max_lora_rank": 2}, "--max_lora_rank 4"),
        (one | {"adapter_path": path}, "acdir merge"),
        (one | {"model_id": "a"}, "the base model's name"),
        (one | {"enable_lora": False}, "--no-enable_lora"),
        (one | {"actor_forward_backend": "lmdeploy"}, "no slots"),
        ({"max_lora_rank": 8}, "--enable_lora"),
    ]:
        with pytest.raises(ValueError, match=message):
            EngineConfig(EngineOptions(ckpt_path=checkpoint, **options))
    with pytest.raises(UsageError, match="no slot"):
        EngineConfig(EngineOptions(ckpt_path=checkpoint)).adapters.read("a", path)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llada", "sdar", "llada2", "nemotron", "gemma"])
def test_a_gpu_gives_the_cpus_answers_and_compiles_nothing(family, folder, tmp_path, monkeypatch):
    import triton

    adapters, requests, compiled = two_adapters(folder, tmp_path), REQUESTS[family], []
    with Engine(folder, device="cpu", lora_modules=adapters) as engine:
        expected = answers(engine, ["all", None, "some"], requests)
    options = {"actor_forward_dtype": "float32", "max_batch_tokens": 256, "max_batch_size": 16, "max_lora_rank": 32}
    with Engine(folder, max_loras=2, **options, **{} if family == "gemma" else {"kernels": "triton"}) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        for name, path in adapters.items():
            engine.load_lora_adapter(name, path)
        for name, results in answers(engine, expected, requests).items():
            assert_same(results, expected[name])
    assert not compiled
