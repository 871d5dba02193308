"""Writes evaluations/RELEASE/ with that release's code. Its content is never edited by hand.

In an empty folder: PYTHONPATH=CHECKOUT_OF_THE_RELEASE python PATH/tests/released/record_evaluations.py RELEASE
"""

import contextlib
import shutil
import sys
from pathlib import Path

from runs import EVALUATIONS, FAMILIES, SERVED, write_inputs
from tokenizers import Tokenizer

from acdir_server.commands import main
from tests.api.harness import Server

HERE = Path(__file__).parent


def write_actors():
    from tests.tiny import write_family

    for name in FAMILIES:
        sizes = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 640}
        folder = write_family(HERE / "actors" / name, name.lower().removesuffix(".1"), **sizes)
        shutil.rmtree(folder / "critic")
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["<|beginoftext|>"])
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


if __name__ == "__main__":
    release = sys.argv[1]
    if not (HERE / "actors").exists():
        (HERE / "actors").mkdir()
        write_actors()
    for inputs in ("stored", "actors"):
        shutil.copytree(HERE / inputs, ".", dirs_exist_ok=True)
    write_inputs()
    for name, arguments in EVALUATIONS[release].items():
        with contextlib.ExitStack() as stack:
            url = []
            if actor := SERVED.get(name):
                # Later rows hold the actor's path, which must be relative. The first release's server has no `cwd`.
                actor, place = (Path(actor).resolve(), {}) if release == "0ecc396" else (actor, {"cwd": "."})
                url = [
                    "--url",
                    stack.enter_context(Server(Path("server").resolve(), "--ckpt_path", actor, **place)).url,
                ]
            assert main([*arguments, *url, "--output", f"out/{name}"]) == 0
    shutil.rmtree(HERE / "evaluations" / release, ignore_errors=True)
    ignored = shutil.ignore_patterns(".locks", "report.*", "*.png")
    shutil.copytree("out", HERE / "evaluations" / release, ignore=ignored)
