"""`acdir train-actor`: a diffusion actor from questions and answers, or a drafter from questions alone."""

import argparse

from acdir_server.commands.flags import add_model_flags, read_flags
from acdir_server.commands.train_flags import add_run_flags
from acdir_server.options import EngineOptions
from acdir_server.training.recipes import ActorData, ActorRecipe

_MODEL_FLAGS = {
    *("ckpt_path", "revision", "device", "max_memory_gib", "max_model_len", "seed"),
    *("chat_template", "use_chat_template", "chat_template_kwargs", "prompt_style"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "The folder of the new checkpoint or drafter.")
    add_model_flags(parser, ActorRecipe, "recipe")
    add_model_flags(parser, ActorData, "data")
    add_model_flags(parser, EngineOptions, "the model", skip=EngineOptions.model_fields.keys() - _MODEL_FLAGS)


def run(args: argparse.Namespace) -> int:
    recipe, data = read_flags(args, ActorRecipe), read_flags(args, ActorData)
    model_flags = argparse.Namespace(**{name: value for name, value in vars(args).items() if name in _MODEL_FLAGS})
    options = read_flags(model_flags, EngineOptions)

    from acdir_server.training.actor.run import train_actor

    report = train_actor(options, data, recipe, args.output.expanduser(), args.save_seconds)
    served = f"{options.ckpt_path} --drafter_path " if recipe.objective == "drafter" else ""
    print(f"{report}\nWrote {args.output}. Serve it with: acdir serve --ckpt_path {served}{args.output}")
    return 0
