"""The integer formats: their error, their size, and that a model is converted while it loads."""

import copy
import shutil

import pytest
import torch
from acdir_server.networks.layers.integer import IntegerLinear, quantize_to_digits
from acdir_server.networks.loader.footprint import layer_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.bench.baselines import Baselines, logit_error
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.devices import LINEAR_METHODS
from acdir_server.engine.loading.models import load_models
from acdir_server.evaluation.former_defaults import restore_former_defaults
from acdir_server.options import EngineOptions

FORMATS = pytest.mark.parametrize("quantization", ["int8", "int4"])
PRODUCT_ERROR = {"int8": 0.015, "int4": 0.11}


def format_error(options, quantization):
    return logit_error(*(Baselines(options, each).probe_logits() for each in ("none", quantization)))["relative_l2"]


def relative_error(bits, layer, rows):
    expected, method = layer(rows), IntegerLinear(bits)
    method.prepare(layer)
    return (method.multiply(rows, layer) - expected).norm() / expected.norm()


@settings(max_examples=20)
@given(width=st.integers(40, 700), bias=st.booleans(), size=st.sampled_from([1e-3, 1, 1e4]), seed=st.integers(0, 99))
@torch.no_grad()
def test_a_product_is_close_at_any_width_and_size(width, bias, size, seed):
    for bits, bound in zip((8, 4), PRODUCT_ERROR.values(), strict=True):
        torch.manual_seed(seed)
        assert relative_error(bits, torch.nn.Linear(width, 50, bias=bias), size * torch.randn(30, width)) < bound


@torch.no_grad()
def test_a_huge_activation_does_not_erase_the_others():
    """With one scale for the row as it is, the error here is over 40%."""
    torch.manual_seed(0)
    layer, rows = torch.nn.Linear(512, 64, bias=False), torch.randn(30, 512)
    rows[:, 7], layer.weight[:, 7] = 200, 0
    assert relative_error(8, layer, rows) < 0.1


@pytest.mark.parametrize("width", [40, 256, 700])
@torch.no_grad()
def test_calibration_shrinks_the_error_on_other_inputs_of_the_same_kind(width):
    torch.manual_seed(0)
    directions, layer, method = torch.randn(6, width), torch.nn.Linear(width, 50, bias=False), IntegerLinear(4)
    sample, rows = (torch.randn(2, 400, 6) @ directions + 0.1 * torch.randn(2, 400, width)).unbind()
    expected, to_nearest = layer(rows), relative_error(4, copy.deepcopy(layer), rows)
    method.prepare_calibrated(layer, sample)
    assert (method.multiply(rows, layer) - expected).norm() / expected.norm() < to_nearest / 2


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
@torch.no_grad()
def test_a_sample_that_says_nothing_leaves_rounding_to_nearest(value):
    layer, method = torch.nn.Linear(300, 5), IntegerLinear(4)
    method.prepare(plain := copy.deepcopy(layer))
    method.prepare_calibrated(layer, torch.full((9, 300), value, dtype=torch.float32))
    assert torch.equal(layer.weight, plain.weight)


def test_the_loader_calibrates_away_the_errors_that_large_activations_cause(checkpoint, tmp_path, monkeypatch):
    """As in trained models, a few channels of every norm are large, and the weights that read them are small."""
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if name.endswith(("attn_norm.weight", "ff_norm.weight")):
            tensor[:3] *= 30
        elif name.endswith("_proj.weight"):
            tensor[:, :3] /= 30
    save_file(tensors, folder / "model.safetensors")
    options = EngineOptions(ckpt_path=folder, device="cpu")
    calibrated = format_error(options, "int4")
    monkeypatch.setattr(LINEAR_METHODS["int4"], "calibrates", False)
    assert calibrated < 0.5 * format_error(options, "int4")


def test_an_evaluation_of_the_first_release_goes_on_with_weights_rounded_to_nearest(checkpoint):
    config = EngineConfig(EngineOptions(ckpt_path=checkpoint, device="cpu", quantization="int4"))
    restore_former_defaults(config)
    full = load_models(EngineConfig(EngineOptions(ckpt_path=checkpoint, device="cpu"))).actor.blocks[0].qkv
    assert torch.equal(load_models(config).actor.blocks[0].qkv.weight, quantize_to_digits(full.weight)[0])


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_zeros_stay_zeros_and_nan_stays_nan(bits):
    layer, method, rows = torch.nn.Linear(64, 3, bias=False), IntegerLinear(bits), torch.ones(3, 64)
    layer.weight[0], layer.weight[1, 5], rows[0], rows[1, 9] = 0, torch.nan, 0, torch.nan
    method.prepare(layer)
    out = method.multiply(rows, layer)
    assert out[0, 2] == out[2, 0] == 0 and out[1].isnan().all() and out[:, 1].isnan().all()


@FORMATS
@pytest.mark.parametrize("family", ["llada", "dream", "llada2"])
def test_the_layers_take_what_their_config_says(family_checkpoint, family, quantization):
    config = EngineConfig(EngineOptions(ckpt_path=family_checkpoint(family), device="cpu", quantization=quantization))
    models = load_models(config)
    held = [sum(each.nbytes for each in block.state_dict().values()) for block in models.actor.blocks]
    assert held == layer_bytes(config.actor_config, models.kernels.linear_method, torch.float32)


def test_fp8_experts_are_small_and_close(family_checkpoint):
    loaded = [
        load_models(EngineConfig(EngineOptions(ckpt_path=family_checkpoint("llada2"), device="cpu", quantization=name)))
        for name in ("none", "fp8")
    ]
    rows, actor = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)), loaded[1].actor
    whole, in_fp8 = (each.kernels.add_experts(rows, each.actor.blocks[1].experts, 0 * rows) for each in loaded)
    assert 0 < (in_fp8 - whole).norm() < 0.07 * whole.norm()
    held = [sum(each.nbytes for each in block.state_dict().values()) for block in actor.blocks]
    assert held == layer_bytes(actor.config, actor.kernels.linear_method, torch.float32)


def test_only_one_layer_at_a_time_has_its_full_weights(checkpoint, monkeypatch):
    to_empty, blocks, most = torch.nn.Module.to_empty, [], []

    def noting(module, **arguments):
        blocks.extend([module] * hasattr(module, "qkv"))
        most.append(sum(block.qkv.weight.is_floating_point() for block in blocks))
        return to_empty(module, **arguments)

    monkeypatch.setattr(torch.nn.Module, "to_empty", noting)
    load_models(EngineConfig(EngineOptions(ckpt_path=checkpoint, device="cpu", quantization="int8")))
    assert most == [0, 1, 1, 1]


@FORMATS
@pytest.mark.parametrize("family", ["dream", "sdar", pytest.param("llada2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_family_serves_close_to_its_full_weights(family_checkpoint, family, quantization, device, monkeypatch):
    monkeypatch.setattr(
        "acdir_server.networks.loader.transformer_store._SHARP_ATTENTION", 1
    )  # It magnifies any rounding.
    options = {"ckpt_path": family_checkpoint(family), "max_batch_tokens": 64, "max_batch_size": 4, "device": device}
    error = format_error(EngineOptions(**options, random_weights=True), quantization)
    assert 0 < error < 2 * PRODUCT_ERROR[quantization]
    with Engine(**options, quantization=quantization) as engine:
        result = engine.generate("hello", gen_length=8, ignore_eos=True)
    assert (len(result.token_ids), result.stats["quantization"]) == (8, quantization)


@FORMATS
def test_the_demo_still_answers(quantization):
    with Engine(device="cpu", quantization=quantization) as engine:
        question = "Tom has 12 apples. He buys 30 more. How many apples does he have now?"
        assert engine.generate(question, fast_mode="dual_cache").text.endswith("The answer is 42.")
