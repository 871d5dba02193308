"""DiffusionGemma's network and loader, against golden logits, transformers and PEFT."""

import copy
import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.layers.fp8 import Fp8Weights
from acdir_server.networks.loader.footprint import layer_bytes
from acdir_server.networks.loader.transformer_store import load_transformer
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.bench.options import SHAPES
from acdir_server.commands import main
from acdir_server.decoding.algorithms.base import DecodingContext, Method
from acdir_server.decoding.cache import Segment
from acdir_server.engine.loading.methods import build_algorithm
from acdir_server.errors import CheckpointError
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from acdir_server.training.probe import Canvases
from tests.golden.gemma import CONFIG, TEXT_CONFIG, write_checkpoint, write_tokenizer


@torch.inference_mode()
def logits_of(engine, context, canvas, conditioning=None):
    """Return the logits of one uncached pass that encodes `context` and denoises `canvas`."""
    config, tokens, offset = engine.config, np.array([*context, *canvas], np.int32), len(context)
    segments = [
        Segment(0, offset, offset, tokens, block_length=1),
        Segment(offset, len(tokens), len(tokens), tokens, None, len(canvas), denoising=True, conditioning=conditioning),
    ]
    (job,) = engine.planner.jobs([Raw([0])], RequestSettings())
    job = replace(job, prompt=replace(job.prompt, ids=()))
    asked = np.array([(1, position, 0) for position in range(offset, len(tokens))])
    work = Canvases(job, DecodingContext(config.card, config.special, config.tokenizer, Method("")), segments, asked)
    return engine.models.actor.compute_logits(engine.engine_thread.core.runner.read([work], False).features)


def test_golden_logits(engine, full_golden):
    for entry in full_golden["logits"]:
        conditioning = None
        if previous := entry["previous"]:
            first = logits_of(engine, entry["context_ids"], previous["canvas_ids"])
            conditioning = engine.models.actor.expected_embedding((first / previous["temperature"]).softmax(-1))
        logits = logits_of(engine, entry["context_ids"], entry["canvas_ids"], conditioning)[entry["positions"]]
        torch.testing.assert_close(logits, torch.tensor(entry["logits"]), atol=2e-3, rtol=0)


def test_the_real_tensors_fill_the_model(full_data):
    folder = full_data / "diffusiongemma-26b-a4b-it"
    config, listed = read_family_config(folder), json.loads((folder / "tensors.json").read_text())
    text = {name: tuple(shape) for name, shape in listed.items() if not name.startswith(config.skipped_tensors)}
    with torch.device("meta"):
        model = config.model_class()(config)
    places = model.disk_tensors()
    assert config.tensor_shapes() == text == {name: tuple(place.shape) for name, place in places.items()}
    assert sum(map(torch.numel, places.values())) == sum(map(torch.numel, model.parameters()))
    assert read_family_config(SHAPES / "diffusiongemma-26b").tensor_shapes() == text

    # The published FP8 checkpoint's count of tensors, and of bytes.
    in_fp8 = replace(config, stored_in_fp8=True).tensor_shapes()
    in_fp8 |= {name: shape for name, shape in listed.items() if name not in text}
    assert len(in_fp8) == 24232
    assert sum(math.prod(shape) * (2 - (f"{name}_scale" in in_fp8)) for name, shape in in_fp8.items()) == 27197665496


def test_fp8_values_and_scales_load_unchanged(full_data, tmp_path):
    """Real scales are no powers of two, so in bfloat16 a value times its scale is rounded."""
    folder = shutil.copytree(full_data / "tiny-diffusion-gemma-fp8", tmp_path / "fp8", copy_function=shutil.copyfile)
    stored = load_file(folder / "model.safetensors")
    stored = {
        name: each * (1.37 if name.endswith("weight_scale") else 1) if each.itemsize == 2 else each.clone()
        for name, each in stored.items()
    }
    save_file(stored, folder / "model.safetensors")
    model = load_transformer(folder, torch.device("cpu"), torch.bfloat16)
    PlainKernels(Fp8Weights()).prepare(model.blocks)
    experts, name = model.blocks[1].experts, "model.decoder.layers.1.experts.5.down_proj.weight"
    assert torch.equal(experts.down[5].float(), stored[name].float())
    assert torch.equal(experts.down_scales[5], stored[f"{name}_scale"].float())
    held = sum(each.nbytes for each in (*model.blocks.parameters(), *model.blocks.buffers()))
    assert held == pytest.approx(sum(layer_bytes(model.config, Fp8Weights(), torch.bfloat16)), rel=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "sets use_bidirectional_attention to 'all'"),
        ({"layer_types": ["full_attention"]}, "layer_types must name"),
        ({"num_global_key_value_heads": 3}, "key heads must divide"),
        ({"per_layer_config": {"02": {"head_dim": 64}}}, "must have the same heads"),
        ({"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "rope_type 'yarn'"),
        ({"top_k_experts": 9}, "at most num_experts"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        read_family_config(write_checkpoint(tmp_path, **changes))


def test_the_samplers_defaults_and_the_end_tokens_are_the_checkpoints(tmp_path):
    own = {"t_min": 0, "max_denoising_steps": 2, "sampler_config": {"entropy_bound": 0.7}, "eos_token_id": [1, 33]}
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(own))
    with Engine(tmp_path, device="cpu", t_max=1.5) as engine:
        stats = engine.generate("Hi", max_tokens=4).stats
        assert 33 in engine.config.special.ends
    assert [stats[name] for name in ("t_max", "t_min", "entropy_bound", "forward_passes")] == [1.5, 0, 0.7, 2]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """transformers' model in another shape, whose window spans pages, and the folder that it saved itself in."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    sizes = {"hidden_size": 40, "num_hidden_layers": 3, "sliding_window": 70, "num_experts": 5, "top_k_experts": 2}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 3, "num_global_key_value_heads": 2, "head_dim": 8}
    sizes |= {"global_head_dim": 24, "layer_types": ["full_attention", "sliding_attention", "full_attention"]}
    vision = {"model_type": "gemma4_vision", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
    text = TEXT_CONFIG | sizes | {"use_bidirectional_attention": "vision"}
    config = DiffusionGemmaConfig(text_config=text, vision_config=vision, **CONFIG | {"canvas_length": 12})
    torch.manual_seed(0)
    model, folder = DiffusionGemmaForBlockDiffusion(config).eval(), tmp_path_factory.mktemp("reference")
    for name, tensor in model.state_dict().items():
        tensor.uniform_(0.5, 1.2) if tensor.dim() == 1 else tensor.normal_(std=0.05 if "embed" in name else 0.2)
    model.save_pretrained(folder)
    (folder / "generation_config.json").write_text("{}")
    write_tokenizer(folder)
    return model, folder


@torch.no_grad()
def check_first_step(model, folder, **options):
    """The engine's cached first step has the log-probabilities of transformers' forward pass."""
    prompt = torch.randint(20, 600, (1, 200), generator=torch.Generator().manual_seed(0))
    with Engine(folder, device="cpu", max_batch_tokens=96, **options) as engine:
        request = RequestSettings(max_denoising_steps=1, max_tokens=12, ignore_eos=True, top_logprobs=0, seed=3)
        (job,) = engine.planner.jobs([Raw(prompt[0].tolist())], request)
        noise = engine_noise(engine, job)
        expected = model(input_ids=prompt, decoder_input_ids=noise[None]).logits[0].log_softmax(-1).max(-1)
        for cached in (0, 200):
            (result,) = engine.run([job])
            assert (result.token_ids, result.stats["cached_tokens"]) == (expected.indices.tolist(), cached)
            assert [each.logprob for each in result.logprobs] == pytest.approx(expected.values.tolist(), abs=1e-3)
    return result.token_ids


def engine_noise(engine, job):
    return torch.tensor(build_algorithm(engine.config, {}, job, 64, 1024).canvas.tokens).long()


@pytest.mark.slow
@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
def test_another_shape_matches_transformers_and_with_an_adapter_peft(reference, tmp_path, use_dora):
    """PEFT gives the encoder and the decoder updates of their own, and adapts the vision tower too."""
    import peft

    model, folder = reference
    plain = check_first_step(model, folder)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", use_dora=use_dora)
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    for name, tensor in adapted.state_dict().items():
        if "lora_B" in name:
            tensor.normal_(std=0.2)
    adapted.save_pretrained(tmp_path)
    assert check_first_step(adapted, folder, adapter_path=tmp_path) != plain


def test_adapters_that_cannot_stay_unmerged_are_refused(gemma, tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    name = "base_model.model.model.decoder.layers.0.experts"
    save_file({f"{name}.lora_A.weight": torch.ones(2, 96)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=r"changes .*layers\.0\.experts\. DiffusionGemma takes only"):
        Engine(gemma, adapter_path=tmp_path, device="cpu")
    assert main(["merge", "--ckpt_path", str(gemma), "--adapter_path", str(tmp_path), "--output", str(tmp_path / "m")])
    assert "none can be merged" in capsys.readouterr().err
