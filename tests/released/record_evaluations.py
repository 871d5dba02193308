"""Writes evaluations/RELEASE/ with that release's code. Its content is never edited by hand.

In an empty folder: PYTHONPATH=CHECKOUT_OF_THE_RELEASE python PATH/tests/released/record_evaluations.py RELEASE
"""

import shutil
import sys
from pathlib import Path

from runs import EVALUATIONS, SERVED, write_inputs

from acdir_server.commands import main
from tests.api.harness import Server

HERE = Path(__file__).parent

if __name__ == "__main__":
    release = sys.argv[1]
    shutil.copytree(HERE / "stored", ".", dirs_exist_ok=True)
    write_inputs()
    # Later rows hold the actor's path, which must be relative. The first release's test server has no `cwd`.
    actor, place = (Path("actor").resolve(), {}) if release == "0ecc396" else ("actor", {"cwd": "."})
    with Server(Path("server").resolve(), "--ckpt_path", actor, **place) as server:
        for name, arguments in EVALUATIONS[release].items():
            url = ["--url", server.url] if name in SERVED else []
            assert main([*arguments, *url, "--output", f"out/{name}"]) == 0
    shutil.rmtree(HERE / "evaluations" / release, ignore_errors=True)
    ignored = shutil.ignore_patterns(".locks", "report.*", "*.png")
    shutil.copytree("out", HERE / "evaluations" / release, ignore=ignored)
