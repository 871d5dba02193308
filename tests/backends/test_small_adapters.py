"""Adapters whose update is so small that merging it into 16-bit weights would lose it."""

import json
import shutil

import pytest
import torch
from acdir_server.networks.layers.integer import IntegerLinear
from acdir_server.networks.layers.lora import LoraLinear, LoraUpdate
from acdir_server.networks.loader.actor_config import read_actor_config
from acdir_server.networks.lora.merge import AdapterOnWeights
from acdir_server.networks.tensor_names import stored_tensors
from safetensors.torch import load_file, save_file
from torch import nn

from acdir_server import Engine
from acdir_server.bench.options import SHAPES
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading import backends, models
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.options import EngineOptions
from acdir_server.planner import Raw
from tests.backends.adapters import OfficialLLaDA, edit_json, edit_tensors, write_adapter
from tests.backends.test_lora import VARIANTS
from tests.backends.test_masked_lm import write_model
from tests.engine.strategies import job_of
from tests.engine.test_invariance import mixed_requests, random_engine
from tests.padded import padded_forward

WEIGHTS = "model.safetensors"
SMALL, LARGE = 1e-4, 3e-2  # The tiny models' weights have the size 0.2.
BFLOAT16 = {"actor_forward_dtype": "bfloat16"}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def in_bfloat16(source, folder):
    shutil.copytree(source, folder)
    edit_tensors(folder / WEIGHTS, {name: each.bfloat16() for name, each in load_file(folder / WEIGHTS).items()})
    return folder


def dense_matrices(shapes):
    others = ("wte", "embed", "experts.", "mlp.gate.")
    return [
        name
        for name, shape in shapes.items()
        if len(shape) == 2 and ("shared_experts" in name or not any(word in name for word in others))
    ]


def write_lora(folder, shapes, size, names=None):
    """Write an adapter of rank 4 and scaling 2 whose updates have this RMS, and return them by the weights' names."""
    generator, tensors, updates = torch.Generator().manual_seed(0), {}, {}
    for name in names or dense_matrices(shapes):
        (outputs, inputs), prefix = shapes[name], f"base_model.model.{name.removesuffix('.weight')}"
        down = torch.randn(4, inputs, generator=generator) / inputs**0.5
        up = torch.randn(outputs, 4, generator=generator) * size * inputs**0.5 / 4
        keys = ("lora_embedding_A", "lora_embedding_B") if "wte" in name else ("lora_A.weight", "lora_B.weight")
        factors = (up.T.contiguous(), down.T.contiguous()) if "wte" in name else (down, up)
        tensors |= {f"{prefix}.{key}": factor for key, factor in zip(keys, factors, strict=True)}
        updates[name] = 2 * up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return updates


def shapes_of(checkpoint):
    return {name: tuple(tensor.shape) for name, tensor in load_file(checkpoint / WEIGHTS).items()}


def loaded(checkpoint, adapter=None, **options):
    options = {"device": None if "devices" in options else "cpu", **BFLOAT16, **options}
    return models.load_models(EngineConfig(EngineOptions(ckpt_path=checkpoint, adapter_path=adapter, **options)))


def is_unmerged(served):
    return any(isinstance(layer, LoraLinear) for layer in served.actor.modules())


def share_kept(change, expected):
    """The part of `expected` that `change` has. Rounding noise is unrelated to it, and averages out."""
    return ((change.double() * expected).sum() / expected.double().square().sum()).item()


@pytest.fixture(scope="module")
def base(checkpoint, tmp_path_factory):
    return in_bfloat16(checkpoint, tmp_path_factory.mktemp("base") / "model")


@pytest.fixture(scope="module")
def small(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small") / "adapter"
    return folder, write_lora(folder, shapes_of(base), SMALL)


@pytest.mark.parametrize(("size", "error"), [(1e-5, 0.87), (1e-4, 0.32), (1e-3, 0.033), (0, 0)])
def test_the_measured_error_is_that_of_the_merge(tmp_path, size, error):
    weight = (torch.randn(256, 256, generator=torch.Generator().manual_seed(1)) * 0.02).bfloat16()
    (update,) = write_lora(tmp_path / "adapter", {"proj.weight": (256, 256)}, size).values()
    adapter = AdapterOnWeights({"proj.weight": (merged := weight.clone())}, tmp_path / "adapter", {})
    measured = adapter.rounding_error()
    adapter.merge()
    actual = ((merged.float() - weight - update).norm() / update.norm()).nan_to_num().item()
    assert measured == pytest.approx(actual, rel=0.1) and measured == pytest.approx(error, rel=0.15)


def assert_layers_have_the_update(plain, adapted, updates):
    """Each adapted matrix of the checkpoint, through the kernels that serve it."""
    torch.manual_seed(0)
    for stored in (each for each in stored_tensors(plain.actor.config) if each.name in updates):
        inputs = torch.randn(512, stored.shape[1]).to(plain.device, plain.dtype)
        outputs = []
        for served in (plain, adapted):
            layer = served.actor.get_submodule(stored.parameter.removesuffix(".weight"))
            run = served.kernels.head if stored.parameter == "head.weight" else served.kernels.linear
            outputs.append(run(inputs, layer)[(slice(None), *stored.part)].float().cpu())
        expected = inputs.float().cpu() @ updates[stored.name].T
        assert share_kept(outputs[1] - outputs[0], expected) == pytest.approx(1, abs=0.15), stored.name


@pytest.mark.parametrize("family", ["llada", "dream", *slow("sdar", "llada2")])
def test_every_layer_keeps_a_small_update_and_the_head_too(family_checkpoint, tmp_path, family):
    folder = family_checkpoint(family)
    updates = write_lora(tmp_path / "adapter", shapes_of(folder), SMALL)
    assert_layers_have_the_update(loaded(folder), loaded(folder, tmp_path / "adapter"), updates)


@pytest.mark.slow
def test_only_a_large_loss_keeps_an_adapter_unmerged(base, small, tmp_path):
    shapes = shapes_of(base)
    write_lora(tmp_path / "large", shapes, LARGE)
    assert not is_unmerged(loaded(base, tmp_path / "large"))
    assert not is_unmerged(loaded(base, small[0], actor_forward_dtype="float32"))
    assert is_unmerged(loaded(base, small[0], actor_forward_dtype="float16"))
    one_small = {
        name: each for name, each in load_file(small[0] / "adapter_model.safetensors").items() if "0.q_" in name
    }
    edit_tensors(tmp_path / "large" / "adapter_model.safetensors", one_small)
    assert is_unmerged(loaded(base, tmp_path / "large"))


@pytest.mark.parametrize("variant", ["dora", *slow("rslora", "patterns", "modules_to_save", "head-alone", "pissa")])
def test_an_unmerged_variant_computes_what_peft_merges(checkpoint, tmp_path, monkeypatch, variant):
    write_adapter(OfficialLLaDA(checkpoint), tmp_path, **VARIANTS[variant])
    merged = loaded(checkpoint, tmp_path, actor_forward_dtype="float32")
    monkeypatch.setattr(AdapterOnWeights, "rounding_error", lambda _, names=None: float(names is None))
    unmerged = loaded(checkpoint, tmp_path, actor_forward_dtype="float32")
    assert is_unmerged(unmerged)
    actors, ids = (merged.actor, unmerged.actor), torch.arange(40)[None]
    logits = [each.head(padded_forward(each, ids).features) for each in actors]
    torch.testing.assert_close(*logits, atol=2e-3, rtol=1e-3)


def test_dora_leaves_the_bias_unscaled_also_when_merged_for_quantisation():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(8, 6).requires_grad_(False), torch.randn(5, 8)
    update, weight = LoraUpdate(torch.randn(2, 8), torch.randn(3, 2), torch.rand(3)), layer.weight.clone()
    weight[2:5] = update.row_scales[:, None] * (weight[2:5] + update.up @ update.down)
    LoraLinear.attach(layer, {2: update})
    torch.testing.assert_close(layer(inputs), inputs @ weight.T + layer.bias)
    layer.merge_in_float32()
    torch.testing.assert_close(layer(inputs), inputs @ weight.T + layer.bias)


def test_quantisation_rounds_the_exact_sum(base, small):
    served, name = loaded(base, small[0], quantization="int8"), "model.transformer.blocks.1.ff_out.weight"
    weight, values = load_file(base / WEIGHTS)[name], []
    for each in (weight + small[1][name], (weight + small[1][name]).bfloat16()):
        layer = nn.Linear(*each.shape[::-1])
        layer.weight.data = each
        IntegerLinear(8).prepare(layer)
        values.append(layer.weight)
    exact, rounded = ((served.actor.blocks[1].ff_out.weight != each).sum() for each in values)
    assert exact < rounded / 20


@pytest.mark.slow
def test_answers_are_the_same_alone_together_offloaded_and_split(base, small):
    prompts, answers = [Raw(list(range(first, first + 9 + first))) for first in range(4)], []
    request = {"gen_length": 8, "ignore_eos": True, "top_logprobs": 0, "fast_mode": "dual_cache"}
    for place in ({"device": "cpu"}, {"devices": "cpu,cpu", "offload": ["weights", "cache"]}):
        with Engine(base, adapter_path=small[0], **BFLOAT16, **place) as engine:
            assert is_unmerged(engine.models)
            answers.append([each.token_ids for each in engine.generate_many(prompts, **request)])
            answers.append([engine.generate(prompt, **request).token_ids for prompt in prompts])
    assert all(each == answers[0] for each in answers)


@pytest.mark.parametrize(("family", "word"), [("llada", "wte"), ("llada2", "experts.3.up_proj"), ("llada2", "gate.w")])
def test_a_small_update_that_cannot_stay_unmerged_is_refused(family_checkpoint, tmp_path, family, word):
    shapes = shapes_of(folder := family_checkpoint(family))
    write_lora(tmp_path / "adapter", shapes, SMALL / 10, [name for name in shapes if word in name])
    with pytest.raises(CheckpointError, match="--actor_forward_dtype float32"):
        loaded(folder, tmp_path / "adapter")
    assert loaded(folder, tmp_path / "adapter", actor_forward_dtype="float32")


def test_lmdeploy_is_refused_or_passed_over(base, small, monkeypatch):
    monkeypatch.setattr(backends, "_import_lmdeploy", lambda config: lambda actor: actor)
    assert loaded(base, small[0], actor_forward_backend="auto").backend == "hf"
    with pytest.raises(UsageError, match=r"unmerged\. Use --actor_forward_backend hf"):
        loaded(base, small[0], actor_forward_backend="lmdeploy")


def merge(base, adapter, output, *flags):
    return main(["merge", "--ckpt_path", str(base), "--adapter_path", str(adapter), "--output", str(output), *flags])


def test_merge_refuses_to_lose_the_update_and_float32_keeps_it(base, small, tmp_path, capsys, monkeypatch):
    (adapter, updates), output = small, tmp_path / "out"
    assert merge(base, adapter, output) == 2 and not list(tmp_path.iterdir())
    assert "--dtype float32" in capsys.readouterr().err
    assert merge(base, adapter, output, "--dtype", "float32") == 0
    assert "--actor_forward_dtype float32" in capsys.readouterr().out
    expected = {name: each.float() + updates.get(name, 0) for name, each in load_file(base / WEIGHTS).items()}
    torch.testing.assert_close(load_file(output / WEIGHTS), expected, atol=1e-6, rtol=0)
    monkeypatch.setattr(models, "choose_dtype", lambda name, _: getattr(torch, name or "bfloat16"))  # As on a GPU.
    with pytest.raises(UsageError, match="--actor_forward_dtype float32"):
        loaded(output, actor_forward_dtype=None)
    assert loaded(output, actor_forward_dtype="float32")


def test_merge_keeps_16_bits_for_a_large_update_or_on_request(base, small, tmp_path):
    write_lora(tmp_path / "large", shapes_of(base), LARGE)
    assert merge(base, tmp_path / "large", tmp_path / "default") == 0
    assert merge(base, small[0], tmp_path / "asked", "--dtype", "bfloat16") == 0
    for name in ("default", "asked"):
        assert {each.dtype for each in load_file(tmp_path / name / WEIGHTS).values()} == {torch.bfloat16}


@pytest.mark.slow
def test_a_masked_lm_keeps_a_small_update_too(tmp_path):
    folder, adapter, name = tmp_path / "bert", tmp_path / "adapter", "bert.encoder.layer.0.intermediate.dense"
    write_model(folder).bfloat16().save_pretrained(folder)
    (update,) = write_lora(adapter, shapes_of(folder), SMALL, [f"{name}.weight"]).values()
    inputs = torch.randn(1024, 32).bfloat16()
    plain, adapted = (loaded(folder, each).actor.model.get_submodule(name)(inputs).float() for each in (None, adapter))
    assert share_kept(adapted - plain, inputs.float() @ update.T) == pytest.approx(1, abs=0.15)
    assert merge(folder, adapter, tmp_path / "out") == 2
    assert merge(folder, adapter, tmp_path / "out", "--dtype", "float32") == 0
    change = load_file(tmp_path / "out" / WEIGHTS)[f"{name}.weight"] - load_file(folder / WEIGHTS)[f"{name}.weight"]
    torch.testing.assert_close(change, update, atol=1e-6, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_the_fused_kernels_keep_a_small_update(family_checkpoint, tmp_path, family):
    folder, options = family_checkpoint(family), {"device": "cuda", "kernels": "triton"}
    updates = write_lora(tmp_path / "adapter", shapes_of(folder), SMALL)
    assert_layers_have_the_update(loaded(folder, **options), loaded(folder, tmp_path / "adapter", **options), updates)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "out_width"), [(4096, 12288), (4096, 4096), (12288, 4096), (3584, 4608)])
def test_a_row_of_an_unmerged_layer_is_the_same_among_few_and_many(width, out_width):
    from acdir_server.networks.kernels.fused import FusedKernels

    torch.manual_seed(0)
    layer = nn.Linear(width, out_width, width == 3584, "cuda", torch.bfloat16).requires_grad_(False)
    LoraLinear.attach(layer, {0: LoraUpdate(torch.randn(16, width) / 64, torch.randn(out_width, 16) / 64)})
    inputs, linear = torch.randn(1024, width).to("cuda", torch.bfloat16), FusedKernels().linear
    among_many = linear(inputs, layer)
    assert (among_many - layer(inputs)).norm() < 0.01 * among_many.norm()
    assert all(torch.equal(linear(inputs[:rows], layer), among_many[:rows]) for rows in (1, 16, 32, 33, 128))


@pytest.mark.gpu
def test_at_the_8b_widths_an_unmerged_adapter_is_the_same_in_any_batch_under_graphs_and_offloaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("config")
    edit_json(shutil.copyfile(SHAPES / "llada-8b" / "config.json", folder / "config.json"), n_layers=3)
    write_lora(folder / "adapter", read_actor_config(folder).tensor_shapes(), 1e-4)
    requests, answers = list(mixed_requests("llada-8b", 40)), []
    for place in ({}, {"offload": ["weights", "cache"]}, {"quantization": "int8"}):
        options = {"adapter_path": folder / "adapter", "max_memory_gib": 16, **place}
        with random_engine(tmp_path_factory.mktemp("engine"), "llada-8b", 3, **options) as engine:
            assert is_unmerged(engine.models) and engine.models.uses_graphs == ("offload" not in place)
            answers.append([each.canvas_ids for each in engine.run([job_of(engine, *each) for each in requests])])
            assert [engine.run([job_of(engine, *each)])[0].canvas_ids for each in requests] == answers[-1], place
        del engine
    assert answers[0] == answers[1]
