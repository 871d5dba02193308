"""The commands that wrote stored/, in that folder."""

import argparse
import importlib

_MODEL = ["--ckpt_path", "actor", "--device", "cpu", "--gen_length", "12", "--block_length", "4"]
_DATA = ["--data", "sums.jsonl", "--scorer", "number"]
_RECIPE = """--rollouts 6 --supervised_steps 12 --supervised_batch 4 --reward_steps 2 --reward_batch 3 --reward_group 2
--calibration_offsets 0 1 --critic_width 8 --critic_heads 2 --critic_layers 1 --save_seconds 0"""

TRAIN = ["train-critic", *_MODEL, *_DATA, *_RECIPE.split()]
EVALUATE = ["eval", *_MODEL, *_DATA, "--critic_ckpt_path", "critic", "--count_logit_bias", "0,3,3", "--limit", "5"]
PROMPT = "1 + 1?"
REQUEST = {"gen_length": 16, "block_length": 8, "count_logit_bias": "0,9,9", "ignore_eos": True, "seed": 1}


def answer_of(engine):
    result = engine.generate(PROMPT, **REQUEST, trace=True)
    remasks = [remask for step in result.trace for remask in step["remasks"]]
    positions, scores = ([each[key] for each in remasks] for key in ("position", "score"))
    return {"canvas_ids": result.canvas_ids, "remasked": positions, "scores": scores}


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"acdir_server.commands.{command.replace('-', '_')}").add_arguments(parser)
    return sorted(parser._option_string_actions)
