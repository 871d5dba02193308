"""The flags of a training run that can be resumed."""

import argparse
from pathlib import Path


def add_run_flags(parser: argparse.ArgumentParser, output_help: str) -> None:
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help=f"{output_help} The same command resumes there."
    )
    parser.add_argument(
        "--save_seconds",
        "--save-seconds",
        type=float,
        default=60,
        metavar="X",
        help="Seconds between checkpoints. Default: 60.",
    )
