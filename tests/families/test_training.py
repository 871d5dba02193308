"""`acdir train-critic` on each family, and its critic served."""

import json

import pytest
import torch

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.decoding.schedule import schedule_of
from acdir_server.training.probe import Probe
from acdir_server.training.trajectories import padded_prompts
from tests.tiny import FAMILIES

RECIPE = (
    "--gen_length 10 --rollouts 4 --supervised_steps 2 --supervised_batch 4 "
    "--validation_size 1 --calibration_offsets 0 --answer_rollouts 4 --answer_steps 1 "
    "--answer_batch 2 --critic_width 16 --thresholds 0.9 --sweep_thresholds 0.9 --device cpu"
)
IN_FULL = {"remask_method": "count_set", "unmask_policy": "critic", "max_tries": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("dream", ""),
        ("sdar", "--labels rejection"),
        ("llada2", "--block_length 8 --block_steps 4 --edit_threshold 0.5"),
    ],
)
def test_a_critic_is_trained_and_served(family_checkpoint, tmp_path, family, flags):
    actor, data, critic = family_checkpoint(family), tmp_path / "sums.jsonl", tmp_path / "critic"
    data.write_text("".join(json.dumps({"question": f"{7**n} + 1?", "answer": 7**n + 1}) + "\n" for n in range(12)))
    paths = ["--ckpt_path", actor, "--data", data, "--output", critic]
    assert main(["train-critic", *map(str, paths), *RECIPE.split(), *flags.split()]) == 0
    with Engine(actor, critic_ckpt_path=critic, device="cpu") as engine:
        stats = engine.generate("2 + 1?", gen_length=10, ignore_eos=True, **IN_FULL).stats
    assert (stats["remask_method"], stats["completion_tokens"]) == ("count_set", 10)
    assert 0 <= stats["answer_score"] <= 1


@pytest.mark.parametrize("family", ["llada", *FAMILIES])
def test_training_cuts_a_canvas_into_the_blocks_that_serving_does(family_checkpoint, family):
    with Engine(family_checkpoint(family), gen_length=70, device="cpu") as engine:
        probe, jobs = Probe(engine), [engine.generate(text, steps=3).job for text in ("a", "abcdef")]
    blocks = probe.blocks(padded_prompts([job.prompt.ids for job in jobs]), 70, probe.block_length)
    for job, own in zip(jobs, blocks, strict=True):
        schedule = schedule_of(job.settings, engine.config.card, len(job.prompt.ids))
        assert own.tolist() == schedule.block_of(torch.arange(70).numpy()).tolist()
