"""`acdir train-demo`: the bundled demo's actor, from nothing."""

import argparse
from pathlib import Path

from acdir_server.commands.flags import add_model_flags, read_flags
from acdir_server.training.files import new_folder
from acdir_server.training.recipes import DemoRecipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="A new folder for the checkpoint.")
    parser.add_argument("--device", help="Such as `cpu` or `cuda:1`. Default: the best available.")
    add_model_flags(parser, DemoRecipe, "recipe")


def run(args: argparse.Namespace) -> int:
    recipe = read_flags(args, DemoRecipe)

    from acdir_server.engine.loading.devices import choose_device
    from acdir_server.training.demo_actor import train_demo_actor

    device = choose_device(args.device)
    with new_folder(args.output) as folder:
        train_demo_actor(recipe, device, folder)
    print(f"Wrote {args.output}. Serve it with: acdir serve --ckpt_path {args.output}")
    return 0
