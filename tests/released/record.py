"""Writes surface.txt, flags.json and stored/ with the released code. Their content is never edited by hand.

In an empty folder: PYTHONPATH=CHECKOUT_OF_THE_RELEASE python PATH/tests/released/record.py
"""

import dataclasses
import importlib
import inspect
import json
import shutil
from pathlib import Path
from unittest import mock

from runs import EVALUATE, PROMPT, REQUEST, TRAIN, answer_of
from surface import flags, parameters

import acdir_server
from acdir_server import Engine
from acdir_server.commands import COMMANDS, main
from acdir_server.training.critic_stages import Stages
from tests import tiny
from tests.api.harness import Server

HERE, RELEASE = Path(__file__).parent, Path(acdir_server.__file__).parents[1]
_NOT_IMPORTABLE = ("acdir_server.__main__", "networks.lmdeploy_actor")  # The second needs an extra.


def surface():
    for file in sorted(
        each for top in ("acdir_server", "metrics", "networks") for each in RELEASE.glob(f"{top}/**/*.py")
    ):
        module = ".".join(file.relative_to(RELEASE).with_suffix("").parts).removesuffix(".__init__")
        if module in _NOT_IMPORTABLE:
            continue
        found = vars(importlib.import_module(module))
        for name, value in found.items():
            is_own = getattr(value, "__module__", None) == module and getattr(value, "__name__", None) == name
            is_code = isinstance(value, type) or inspect.isfunction(inspect.unwrap(value)) if is_own else False
            if (is_code and name[0] != "_") or name in found.get("__all__", ()):
                yield line(f"{module}:{name}", value)
                members = vars(value) if is_code and isinstance(value, type) else {}
                for member, held in members.items():
                    is_public = member[0] != "_" or member == "__call__"
                    if is_public and isinstance(held, property):
                        yield f"{module}:{name}.{member}"
                    elif is_public and inspect.isroutine(held) and not member.startswith("model_"):
                        yield line(f"{module}:{name}.{member}", getattr(value, member))


def line(path, value):
    spelt = parameters(value) if callable(value) else None
    return path if spelt is None else f"{path}({', '.join(spelt)})"


def interrupted(method, at, output):
    original = getattr(Stages, method)

    def step(self, number, *more):
        if number == at:
            raise KeyboardInterrupt
        return original(self, number, *more)

    with mock.patch.object(Stages, method, step):
        assert main([*TRAIN, "--output", output]) == 130


def store():
    tiny.CONFIG = dataclasses.replace(tiny.CONFIG, d_model=32, n_heads=1, mlp_hidden_size=32)
    Path("actor").mkdir()
    tiny.write_checkpoint(Path("actor"))
    shutil.rmtree("actor/critic")
    rows = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(30)]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main([*TRAIN, "--output", "critic"]) == 0
    interrupted("supervised_step", 5, "training")

    with Engine("actor", critic_ckpt_path="critic", device="cpu") as engine:
        Path("answer.json").write_text(json.dumps(answer_of(engine)) + "\n")

    actor, critic = Path("actor").resolve(), Path("critic").resolve()
    with Server(Path("server").resolve(), "--ckpt_path", actor, "--critic_ckpt_path", critic) as server:
        for method in ("count_set", "actor_only"):
            server.chat(PROMPT, **REQUEST, remask_method=method, n=2)
    server.stats_path.rename("stats.jsonl")
    shutil.rmtree("server")

    assert main([*EVALUATE, "--output", "evaluation"]) == 0
    lines = Path("evaluation/predictions.jsonl").read_text().splitlines(keepends=True)
    Path("evaluation/predictions.jsonl").rename("whole_predictions.jsonl")
    Path("evaluation/predictions.jsonl").write_text("".join(lines[:2]) + lines[2][:90])  # As a kill leaves it.
    Path("evaluation/summary.json").unlink()


if __name__ == "__main__":
    (HERE / "surface.txt").write_text("\n".join(surface()) + "\n")
    (HERE / "flags.json").write_text(json.dumps({each: " ".join(flags(each)) for each in COMMANDS}, indent=1) + "\n")
    store()
    shutil.rmtree(HERE / "stored", ignore_errors=True)
    shutil.copytree(".", HERE / "stored", ignore=shutil.ignore_patterns(".locks", "lock"))
