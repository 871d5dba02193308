"""Evaluating with a critic whose stored settings use its gate and its judge under `remask_method` actor_only."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from acdir_server import Engine
from acdir_server.config.identity import row_identity
from acdir_server.errors import UsageError
from acdir_server.evaluation.html_report import _replay
from acdir_server.evaluation.same_run import check_served
from acdir_server.harnesses.remote import RemoteModel
from acdir_server.settings import RequestSettings
from tests.api.harness import Server
from tests.evaluation.harness import predictions_of, summary_of, write_lines, write_sums
from tests.playground.gated import STORED, canvases, gated_flags, goes_back_to_an_earlier_try

ALONE = {"remask_method": "actor_only", "unmask_policy": "confidence", "max_tries": 1}


@pytest.fixture
def flags(tmp_path):
    data = write_sums(tmp_path / "sums.jsonl", 1)
    return [*gated_flags(tmp_path), "--device", "cpu", "--gen_length", 4, "--data", data]


def settings_of(folder):
    return json.loads(Path(folder, "run.json").read_text())["settings"]


def store(**settings):
    file = Path("critic/config.json")
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"settings": config["settings"] | settings}))


def test_a_run_records_the_stored_settings_and_the_critic_and_a_baseline_neither(acdir, flags):
    baseline = ["eval", *flags, "--remask_method", "actor_only", "--output", "actor"]
    acdir("eval", *flags, "--output", "gated")
    acdir(*baseline)
    rows = [predictions_of(name)[0]["stats"] for name in ("gated", "actor")]
    for wanted, name, row in zip((STORED, ALONE), ("gated", "actor"), rows, strict=True):
        assert wanted.items() <= settings_of(name).items() and wanted.items() <= row.items()
    assert settings_of("gated")["critic_hash"] == rows[0]["critic_hash"] is not None
    assert settings_of("actor")["critic_hash"] is None and "plugins" not in settings_of("gated")
    assert "are the same reply" in acdir("eval", *flags, "--n", 2, "--output", "samples", status=2).err

    store(max_edit_passes=16)  # Only the hash changes.
    assert "critic_hash was" in acdir("eval", *flags, "--output", "gated", status=2).err
    run = json.loads(Path("actor/run.json").read_text())
    del run["settings"]["retry"]  # As an earlier release wrote it.
    Path("actor/run.json").write_text(json.dumps(run))
    acdir(*baseline)


@pytest.mark.parametrize(
    ("settings", "shown"),
    [({"max_tries": 6, "retry": "backtrack"}, "max_tries=6 retry=backtrack"), ({"best_of": 4}, "best_of=4")],
)
def test_stats_name_the_judges_settings_beside_actor_only(acdir, settings, shown):
    alone = {"request_id": "a", "timestamp": 1.0, "elapsed_s": 1.0, **ALONE, "retry": "restart", "best_of": 0}
    assert shown in acdir("stats", write_lines("judged.jsonl", [alone | settings])).out
    assert "max_tries" not in acdir("stats", write_lines("alone.jsonl", [alone])).out
    both = write_lines("both.jsonl", [alone, alone | settings])
    assert len(json.loads(acdir("stats", both, "--json").out)["groups"]) == 2


def test_the_gate_beside_a_plugins_critic_is_recorded_and_checked():
    def row(fingerprint, policy):
        settings = RequestSettings(remask_method="own", unmask_policy=policy)
        facts = {"critic_fingerprint": fingerprint, "plugin_weights": {"own": "c"}}
        identity = row_identity(facts, SimpleNamespace(settings=settings, needs_judge=False))
        return identity | settings.named() | {"plugins": {"own": "d"}}

    check_served(row("a", "threshold"), row("b", "threshold"))
    with pytest.raises(UsageError, match="critic_fingerprint was 'a', now 'b'"):
        check_served(row("a", "critic"), row("b", "critic"))


def test_the_page_lists_the_bans_and_remasks_that_led_to_the_kept_try():
    def step(number, index, tokens, **more):
        commits = [{"position": at, "token": token} for at, token in tokens.items()]
        return {"pass": number, "try": index, "commits": commits, "remasks": [], **more}

    def ban(index, position, token):
        return {"try": index, "position": position, "token": token}

    trace = [
        step(0, 0, {0: "a"}, remasks=[{"position": 0, "token": "a", "score": 1.0}]),
        step(1, 0, {0: "b", 1: "c", 2: "d"}, reopened=[0, 1, 2], banned=ban(0, 0, "b")),
        step(2, 1, {0: "e", 1: "f", 2: "g"}, reopened=[0, 1, 2], banned=ban(0, 1, "c")),
        step(3, 2, {0: "b", 1: "h"}, reopened=[1], banned=ban(2, 1, "h")),
        step(4, 3, {1: "i"}, kept_try=3),
    ]
    trace[3]["commits"][0]["restored_from_pass"] = 1
    tokens, rewrites = _replay({"stats": {"kept_try": 3}, "trace": trace})
    assert tokens == {0: "b", 1: "i"}
    told = [(each.was, each.became, each.score) for each in rewrites]
    assert told == [("a", "b", 1.0), ("c", "h", "ban"), ("h", "i", "ban")]


@pytest.mark.slow
def test_a_matrix_compares_the_stored_settings_with_the_true_actor(acdir, flags):
    model, question = {"critic_ckpt_path": "critic", "random_weights": True, "device": "cpu"}, "Why?"
    Path("m.toml").write_text(
        'baseline = "actor"\n[tasks.file]\n[settings.actor]\nremask_method = "actor_only"\n[settings.critic]\n'
    )
    with Engine("actor", **model) as engine:
        results = engine.generate_many([f"{question} {at}" for at in range(12)], gen_length=4, trace=True)
        index, result = next((at, each) for at, each in enumerate(results) if each.stats["kept_try"])
        alone = engine.generate(f"{question} {index}", gen_length=4, remask_method="actor_only")
    assert any(goes_back_to_an_earlier_try(each.trace) for each in results)
    for each in results:
        ends = [tokens for step, tokens in zip(each.trace, canvases(each.trace), strict=True) if "answer_score" in step]
        assert _replay({"stats": each.stats, "trace": each.trace})[0] == ends[each.stats["kept_try"]]
    write_lines("sums.jsonl", [{"question": f"{question} {index}", "answer": result.text}])
    acdir("matrix", "m.toml", *flags, "--scorer", "contains", "--trace", "--output", "out")
    assert [predictions_of(f"out/file/{name}")[0]["text"] for name in ("actor", "critic")] == [alone.text, result.text]
    assert ALONE.items() <= settings_of("out/file/actor").items()
    page = Path("out/report.html").read_text()
    assert page.count("Gated by the critic.") == page.count("Remasks and bans") == 1 and "<td>ban</td>" in page


@pytest.mark.slow
def test_a_servers_stored_settings_reach_evaluations_and_harnesses(acdir, flags, tmp_path):
    with Server(tmp_path / "server", *flags[:-2]) as server:
        served = ["eval", *flags[-2:], "--url", server.url]
        acdir(*served, "--output", "gated")
        acdir(*served, "--remask_method", "actor_only", "--output", "actor")
        samples = [*served, "--remask_method", "actor_only", "--retry", "restart", "--n", 2, "--output", "samples"]
        assert "are the same reply" in acdir(*samples, status=2).err
        list(RemoteModel(server.url, None, 1).generate([("Why?", {"max_tokens": 4, "temperature": 0, "seed": 55})]))
        [row] = server.rows(seed=55)
    assert STORED.items() <= row.items() and STORED.items() <= summary_of("gated")["settings"].items()
    assert summary_of("gated")["settings"]["critic_hash"] == row["critic_hash"]
    assert ALONE.items() <= summary_of("actor")["settings"].items()
