"""The commands that wrote stored/ and evaluations/, in a copy of the first."""

import argparse
import importlib
import json
from pathlib import Path

_MODEL = ["--ckpt_path", "actor", "--device", "cpu", "--gen_length", "12", "--block_length", "4"]
_DATA = ["--data", "sums.jsonl", "--scorer", "number"]
_RECIPE = """--rollouts 6 --supervised_steps 12 --supervised_batch 4 --calibration_offsets 0 1 --critic_width 8
--critic_heads 2 --critic_layers 1 --save_seconds 0"""
# The stored runs were begun with these too. The changelog says to leave them out now.
REWARD = ["--reward_steps", "2", "--reward_batch", "3", "--reward_group", "2"]

TRAIN = ["train-critic", *_MODEL, *_DATA, *_RECIPE.split()]
EVALUATE = ["eval", *_MODEL, *_DATA, "--critic_ckpt_path", "critic", "--count_logit_bias", "0,3,3", "--limit", "5"]
PROMPT = "1 + 1?"
REQUEST = {"gen_length": 16, "block_length": 8, "steps": 8, "count_logit_bias": "0,9,9", "ignore_eos": True, "seed": 1}

_SUMS = ["eval", *_DATA, "--limit", "2"]
_CHOICES = ["eval", "--task", "mmlu", "--data", "choices.jsonl", "--num_fewshot", "0"]
# Behind their example, the prompts of long.jsonl leave a whole canvas, a stub, and none. The context is 512.
_LONG = ["eval", "--data", "long.jsonl", "--fewshot_data", "sums.jsonl", "--num_fewshot", "1", "--max_tokens", "8"]
_ACTOR = ["--ckpt_path", "actor", "--device", "cpu"]
_WITH_A_WRONG_NAME = [*_SUMS, "--gen_length", "4", "--model", "any-name"]
_FAMILY = ["--device", "cpu", "--ckpt_path"]
# The folders in actors/, with flags under which a default of the release decides.
FAMILIES = {"dream": ["--max_tokens", "64"], "sdar": [], "LLaDA2.1": ["--max_tokens", "64", "--steps", "8"]}
EVALUATIONS = {
    "0ecc396": {"served": [*_SUMS, "--gen_length", "4"], "named": _WITH_A_WRONG_NAME},
    "238a251": {
        "choices": [*_CHOICES, *_ACTOR],
        "served_choices": _CHOICES,
        "long": [*_LONG, *_ACTOR, "--block_length", "8"],
        "samples": [*_SUMS, *_MODEL, "--n", "2"],
        "named": _WITH_A_WRONG_NAME,
        **{family: [*_SUMS, *_FAMILY, family, *more] for family, more in FAMILIES.items()},
        **{f"served_{family}": [*_SUMS, *more] for family, more in FAMILIES.items()},
        "dream_choices": [*_CHOICES, *_FAMILY, "dream"],
        "matrix": ["matrix", "matrix.toml", "--only", "first"],
    },
}
# These get the --url of a server with that actor.
SERVED = dict.fromkeys(("served", "named", "served_choices"), "actor") | {f"served_{name}": name for name in FAMILIES}
_MATRIX = """
baseline = "first"
[defaults]
ckpt_path = "actor"
device = "cpu"
[tasks.mmlu]
data = "choices.jsonl"
num_fewshot = 0
[settings.first]
[settings.second]
cfg_scale = 1
"""


def write_inputs():
    choices = [{"question": "?" * size, "choices": ["w", "x"], "answer": "B"} for size in (1, 2, 600)]
    long = [{"question": "x" * size, "answer": 1} for size in (1, 475, 503)]
    for name, rows in (("choices.jsonl", choices), ("long.jsonl", long)):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("matrix.toml").write_text(_MATRIX)


def answer_of(engine):
    result = engine.generate(PROMPT, **REQUEST, trace=True)
    remasks = [remask for step in result.trace for remask in step["remasks"]]
    positions, scores = ([each[key] for each in remasks] for key in ("position", "score"))
    return {"canvas_ids": result.canvas_ids, "remasked": positions, "scores": scores}


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"acdir_server.commands.{command.replace('-', '_')}").add_arguments(parser)
    return sorted(parser._option_string_actions)
