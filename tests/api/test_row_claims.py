"""A stats row claims no more than what decided and judged its reply, and no accepted field is idle."""

import pytest
import torch

from acdir_server import Engine
from acdir_server.api.official_fields import translate_official_fields
from acdir_server.commands import main
from acdir_server.config.identity import fingerprint
from tests.evaluation.harness import predictions_of, summary_of, write_lines, write_sums

PLUGIN = """
import pathlib, torch
from acdir_server.decoding.remask import Rule, certain_verdict

class Own(Rule):
    def judge(self, window):
        return certain_verdict(window.visible.probability, window.allowed.sum(-1) * 0)

def build(critic):
    rule, file = Own(), pathlib.Path(__file__).with_suffix(".pt")
    rule.given = critic
    if file.exists():
        rule.network = torch.nn.Linear(1, 1, bias=False)
        rule.network.weight.data = torch.load(file)
    return rule
"""


@pytest.mark.slow
def test_a_plugins_own_weights_are_the_rows_critic(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("own", "borrowed"):
        (tmp_path / f"{name}.py").write_text(PLUGIN)
    torch.save(torch.ones(1, 1), "own.pt")
    critic = checkpoint / "critic"
    with Engine(checkpoint, critic_ckpt_path=critic, plugins=["own.py", "borrowed.py"], device="cpu") as engine:
        own, *others = (
            engine.generate("a", gen_length=4, remask_method=name).stats for name in ("own", "borrowed", "count_set")
        )
    assert (own["critic"], own["critic_fingerprint"]) == ("plugin:own", None) and "plugin_weights" not in own
    assert all(row["critic"] == str(critic) and row["critic_hash"] != own["critic_hash"] for row in others)

    flags = ["--ckpt_path", checkpoint, "--critic_ckpt_path", critic, "--device", "cpu", "--gen_length", 4]
    flags += ["--plugins", "own.py", "--remask_method", "own", "--data", write_sums("sums.jsonl", 2), "--output", "run"]
    command = ["eval", *map(str, flags)]
    assert main(command) == 0 and summary_of("run")["settings"]["critic_hash"] == own["critic_hash"]
    first = predictions_of("run")[0]
    released = {name: each for name, each in first["stats"].items() if not name.endswith("_hash")}
    released |= {"critic": str(critic), "critic_fingerprint": fingerprint(critic)}
    for stats in (released, first["stats"]):
        write_lines("run/predictions.jsonl", [first | {"stats": stats}])
        assert main(command) == 0
    write_lines("run/predictions.jsonl", [first])
    torch.save(torch.zeros(1, 1), "own.pt")
    assert main(command) == 2 and "critic_hash was" in capsys.readouterr().err


def test_a_prefilled_answer_gets_no_score():
    question = {"role": "user", "content": "What is 12 + 30?"}
    with Engine(device="cpu") as engine:
        for given, is_scored in (("12 + 30 = 97. The answer is 97.", False), ("12 + 30 = 97", False), ("", True)):
            result = engine.generate([question, {"role": "assistant", "content": given}], gen_length=32, trace=True)
            scores = [result.stats["answer_score"], *(step.get("answer_score") for step in result.trace)]
            assert any(score is not None for score in scores) == is_scored, given


@pytest.mark.parametrize(
    ("fields", "policy"),
    [
        ({"dynamic_threshold": 0.9}, "threshold"),
        ({"eb_threshold": 0.3}, "entropy_bounded"),
        ({"dynamic_threshold": 0.9, "eb_threshold": 0.3, "remasking_strategy": "sequential"}, "sequential"),
    ],
)
def test_a_threshold_selects_its_policy_unless_the_request_names_one(fields, policy):
    assert translate_official_fields(fields)["unmask_policy"] == policy
