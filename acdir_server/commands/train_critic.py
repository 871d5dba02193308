"""`acdir train-critic`: a critic for a frozen actor, from questions with or without reference answers."""

import argparse

from acdir_server.commands.flags import add_model_flags, read_flags
from acdir_server.commands.train_flags import add_run_flags
from acdir_server.options import CHOICE_OPTIONS, EngineOptions
from acdir_server.training.recipes import CriticData, CriticRecipe

# Training sets these itself, or has no use for them.
_UNUSED = (
    *("remask_method", "count_logit_bias", "remask_threshold", "remask_rate", "model_id", "max_gen_length"),
    *("respect_request_temperature", "respect_request_max_tokens", "critic_ckpt_path", "max_tries", "retry"),
    *("reasoning_parser", *CHOICE_OPTIONS),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, "The critic's folder.")
    parser.add_argument(
        "--critic_ckpt_path", "--critic-ckpt-path", metavar="PATH", help="Train this critic further, not a new one."
    )
    add_model_flags(parser, CriticData, "data")
    add_model_flags(parser, CriticRecipe, "recipe")
    add_model_flags(parser, EngineOptions, "the actor, and the decoding that it will be served with", skip=_UNUSED)


def run(args: argparse.Namespace) -> int:
    options, data, recipe = (
        read_flags(args, EngineOptions),
        read_flags(args, CriticData),
        read_flags(args, CriticRecipe),
    )

    from acdir_server.training.critic_training import train_critic

    if report := train_critic(options, data, recipe, args.output.expanduser(), args.save_seconds):
        print(f"Wrote {args.output}. Serve the same actor with --critic_ckpt_path {args.output}.\n\n{report}")
    return 0
