"""`acdir bench` on a model with canvases."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.loader.transformer_store import random_transformer

from acdir_server.bench.options import SHAPES
from acdir_server.bench.passes import job_of, passes_of
from acdir_server.bench.workloads import FIXED, random_prompts
from acdir_server.commands import main
from tests.golden.gemma import CANVAS


def test_the_limit_counts_the_passes_and_tokens_that_run(engine, monkeypatch):
    settings = FIXED | {"gen_length": 2 * CANVAS, "max_denoising_steps": 3, "stability_threshold": 3}
    job, sizes, forward = job_of(random_prompts(1, 9, settings)[0], engine.planner), [], engine.models.actor.forward
    monkeypatch.setattr(engine.models.actor, "forward", lambda batch: sizes.append(len(batch.ids)) or forward(batch))
    engine.run([job])
    assert sizes == [each.queries for each in passes_of(job, engine.config.card)]


def test_a_shapes_random_router_takes_only_the_experts_in_use():
    config = read_family_config(SHAPES / "diffusiongemma-26b").one_layer_of_each_kind()
    config = replace(config, d_model=64, embedding_size=8, experts=replace(config.experts, width=2))
    router = random_transformer(config, torch.device("cpu"), torch.float32).blocks[0].router
    chosen, _ = router(torch.randn(256, 64), torch.ones(256, dtype=torch.int32), PlainKernels())
    assert chosen.unique().tolist() == list(range(84))


@pytest.mark.slow
def test_transformers_generate_writes_as_many_tokens_as_the_server(gemma, tmp_path):
    folder, output = shutil.copytree(gemma, tmp_path / "model"), tmp_path / "bench.json"
    flags = ["--ckpt_path", folder, "--random_weights", "--device", "cpu", "--gen_length", CANVAS, "--prompt_tokens", 8]
    assert main(["bench", *map(str, flags), "--cases", "transformers_generate", "canvas", "--output", str(output)]) == 0
    generate, served = json.loads(output.read_text())["cases"]
    assert (generate["tokens"], served["tokens"], served["passes"]) == (CANVAS, 2 * CANVAS, 32)
