"""On a GPU, in bfloat16, at the real widths: an answer does not depend on its neighbours."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from acdir_server.networks.critic.config import CriticConfig, actor_fit

from acdir_server import Engine
from acdir_server.bench.options import SHAPES
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.options import EngineOptions
from tests.engine.strategies import job_of

pytestmark = pytest.mark.gpu
MODES = {
    "llada-8b": ["full_window", "dual_cache", "block_cache", "truncate_future"],
    "dream-7b": ["full_window", "dual_cache", "block_cache"],
}


def random_engine(folder, shape, layers, critic_fields=None, **options):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    config["n_layers" if "n_layers" in config else "num_hidden_layers"] = layers
    (folder / "config.json").write_text(json.dumps(config))
    options |= {"ckpt_path": folder, "tokenizer_path": DEMO_ACTOR, "random_weights": True, "max_model_len": 1024}
    fields = critic_fields or {"answer_layers": 1}
    critic = CriticConfig(actor_fit(EngineConfig(EngineOptions(**options)).card), width=256, **fields)
    (folder / "critic").mkdir()
    (folder / "critic" / "config.json").write_text(json.dumps(critic.as_json()))
    return Engine(critic_ckpt_path=folder / "critic", **options)


def mixed_requests(shape, count):
    draw = random.Random(0)
    critic = {"remask_method": "count_set", "count_logit_bias": "0,9,9", "max_total_remask_per_sample": 3}
    for seed in range(count):
        block = draw.choice((4, 8) if shape == "sdar-8b" else (16, 32))
        request = {"gen_length": 2 * block, "block_length": block, "block_steps": 2, "ignore_eos": True, "seed": seed}
        request |= {"unmask_policy": "confidence", "temperature": 0}
        request |= draw.choice(({}, {"temperature": 0.7}, {"temperature": 1, "top_p": 0.9}))
        request |= draw.choice(({"remask_method": "actor_only"}, critic))
        request |= {"fast_mode": draw.choice(MODES[shape])} if shape in MODES else {}
        request |= draw.choice(({}, {}, {}, {"cfg_scale": 0.5}, {"speculate": 3}))
        prompt = draw.choices(range(32, 127), k=draw.choice((3, 20, 70, 300)))
        yield draw.choice(([], [], [40] * 64)) + prompt, request  # A block-causal cache shares that prefix.


def torch_settings():
    matmul = torch.backends.cuda.matmul
    switches = [getattr(matmul, f"allow_bf16_reduced_precision_reduction{end}", None) for end in ("", "_split_k")]
    return switches, torch.backends.cuda.preferred_blas_library(), torch.get_float32_matmul_precision()


@pytest.mark.parametrize(
    ("shape", "layers", "quantization", "gib"),
    [
        ("llada-8b", 32, "none", 22),
        ("llada-8b", 3, "fp8", 9),
        ("llada-8b", 3, "int8", 9),
        ("llada-8b", 3, "int4", 9),
        ("llada2-mini", 3, "int4", 9),
        ("llada2-mini", 3, "fp8", 9),
        ("dream-7b", 3, "none", 9),
        ("sdar-8b", 3, "none", 9),
        ("llada2-mini", 3, "none", 10),
    ],
)
def test_tokens_are_the_same_alone_together_and_in_any_order(tmp_path, shape, layers, quantization, gib):
    requests, settings_before = list(mixed_requests(shape, 200)), torch_settings()
    with random_engine(tmp_path, shape, layers, quantization=quantization, max_memory_gib=gib) as engine:

        def answer(index, delay_s=0):
            time.sleep(delay_s)
            return engine.run([job_of(engine, *requests[index])])[0]

        alone = [answer(index) for index in range(200)]
        together = engine.run([job_of(engine, *request) for request in requests])
        with ThreadPoolExecutor(200) as pool:
            arriving = list(pool.map(answer, range(200), [random.Random(seed).random() for seed in range(200)]))
    assert sum(result.stats["remask_count"] for result in alone)
    differing = [
        (index, requests[index][1])
        for index, results in enumerate(zip(alone, together, arriving, strict=True))
        if len({tuple(result.canvas_ids) for result in results}) > 1
    ]
    assert not differing, f"{len(differing)} differ"
    assert torch_settings() == settings_before


def test_a_canvas_is_the_same_alone_and_together_and_compiles_nothing(tmp_path, monkeypatch):
    import triton

    config, compiled = json.loads((SHAPES / "diffusiongemma-26b" / "config.json").read_text()), []
    config["text_config"] |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"tokenizer_path": DEMO_ACTOR, "random_weights": True, "max_model_len": 2048, "max_memory_gib": 12}
    prompts = [random.Random(length).choices(range(32, 127), k=length) for length in (3, 70, 300, 1300, 20)]
    request = {"gen_length": 512, "max_denoising_steps": 3, "entropy_bound": 99, "ignore_eos": True, "seed": 1}
    with Engine(tmp_path, quantization="fp8", **options) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        alone = [engine.run([job_of(engine, prompt, request)])[0] for prompt in prompts]
        together = engine.run([job_of(engine, prompt, request | {"cache_salt": "other"}) for prompt in prompts])
    assert [each.canvas_ids == other.canvas_ids for each, other in zip(alone, together, strict=True)] == [True] * 5
    assert {each.status for each in alone} == {"ok"} and not compiled


@pytest.mark.parametrize(("shape", "quantization"), [("llada-8b", "none"), ("sdar-8b", "int4")])
def test_offloading_and_splitting_change_no_token(tmp_path_factory, shape, quantization):
    """At the real widths, a copy lasts long enough to show one that is not waited for."""
    answers = []
    for place in ({}, {"offload": ["weights", "cache"]}, {"devices": ["cuda:0", "cuda:0"], "offload": ["cache"]}):
        options = place | {"quantization": quantization, "max_memory_gib": 9}
        with random_engine(tmp_path_factory.mktemp(shape), shape, 5, **options) as engine:
            results = engine.run([job_of(engine, *request) for request in mixed_requests(shape, 40)])
            answers.append([result.canvas_ids for result in results])
        del engine, results
    assert answers[0] == answers[1] == answers[2]
