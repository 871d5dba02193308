import gc
import json
import os
import re
import signal
import subprocess
import tracemalloc

import pytest
from acdir_server.metrics.stats_log import MAX_GROUPS, RowReader, StatsSummary

from tests.api.harness import wait_for
from tests.evaluation.harness import ROOT, command, predictions_of, write_lines

# A row of the original server: no version, status or token counts.
ORIGINAL = {
    **{"request_id": "a", "item_index": 0, "n": 1, "prompt_chars": 50, "output_chars": 200},
    **{"elapsed_s": 2.0, "generation_elapsed_s": 1.9, "timestamp": 1000.0},
    **{"remask_method": "count_set", "reforward_after_remask": True, "llada_fast_mode": "full_window"},
    **{"steps": 256, "gen_length": 512, "block_length": 32, "block_steps": 16},
    **{"count_logit_bias": "0,0.6,0.9", "deterministic_joint_argmax": True, "force_remask_window": -1},
    **{"remask_candidate_disagree_only": False, "remask_candidate_max_confidence": 0.0},
    **{"policy_decisions": 10, "count0_decisions": 7, "count1_decisions": 2, "count2_decisions": 1},
    **{"candidate_count_mean": 9.5, "selected_score_mean": float("nan"), "action_score_mean": -0.2},
    **{"remask_count": 4, "same_step_refill_count": 4, "deferred_refill_count": 0, "deferred_pending_count": 0},
    **{"unique_remask_count": 4, "remask_ratio": 0.05, "same_token_refill_count": 3, "effective_change_count": 1},
    **{"same_token_refill_rate": 0.75, "effective_change_rate": 0.25},
}
LINE = json.dumps(ORIGINAL) + "\n"


def test_the_originals_rows_are_summarised_by_setting(acdir):
    rows = [ORIGINAL | {"elapsed_s": n, "timestamp": 1000 * n} for n in range(1, 101)]
    write_lines("rows.jsonl", [*rows, ORIGINAL | {"count_logit_bias": ""}, ORIGINAL | {"steps": 128}])
    group, *others = json.loads(acdir("stats", "rows.jsonl", "--json").out)["groups"]
    assert (group["count"], len(others), group["settings"]["force_remask_window"]) == (100, 2, -1)
    assert group["latency_s"] == pytest.approx({"p50": 50, "p90": 90, "p99": 99}, rel=0.005)
    assert (group["requests_per_second"], group["chars_per_second"]) == pytest.approx((100 / 5050, 20_000 / 5050))
    assert group["tokens_per_second"] is group["forward_passes_mean"] is None
    assert (group["remask_count_mean"], group["effective_change_rate"]) == (4, 0.25)
    text = acdir("stats", "rows.jsonl").out
    assert "70.0 / 20.0 / 10.0" in text and "count_logit_bias=0,0.6,0.9" in text and "tokens/s" not in text


def test_the_engines_rows_are_summarised_beside_the_originals(acdir, whole_run):
    rows = [each["stats"] for each in predictions_of(whole_run.folder)]
    lost = [rows[0] | {"status": status, "elapsed_s": 1e6} for status in ("cancelled", "failed")]
    write_lines("rows.jsonl", [*rows, *lost, ORIGINAL])
    figures = json.loads(acdir("stats", "rows.jsonl", "--json").out)
    ours, _ = figures["groups"]
    tokens, passes = (sum(row[name] for row in rows) for name in ("completion_tokens", "forward_passes"))
    seconds = max(row["timestamp"] for row in rows) - min(row["timestamp"] - row["elapsed_s"] for row in rows)
    assert [ours[name] for name in ("count", "ok", "cancelled", "failed")] == [14, 12, 1, 1]
    assert ours["latency_s"]["p99"] == max(row["elapsed_s"] for row in rows)
    assert ours["tokens_per_second"] == figures["all"]["tokens_per_second"] == pytest.approx(tokens / seconds)
    assert ours["tokens_per_forward"] == tokens / passes


def test_the_docs_name_every_key_of_a_row(whole_run):
    documented = re.findall(
        r"`(?:--)?(\w+)`", "".join((ROOT / "docs" / "reference" / n).read_text() for n in ("stats.md", "settings.md"))
    )
    assert set(predictions_of(whole_run.folder)[0]["stats"]) - set(documented) == set()
    assert set(ORIGINAL) - set(documented) == set()


def test_torn_lines_are_named_and_cost_no_other_row(acdir, tmp_path):
    content = "\ufeff" + LINE + LINE[:40] + LINE + "\r\n[1]\n" + LINE.replace("\n", "\r\n") + LINE[:-9]
    (tmp_path / "rows.jsonl").write_bytes(content.encode())
    output = acdir("stats", "rows.jsonl")
    assert re.findall(r"line (\d+) is (torn|no stats row)", output.err) == [
        ("2", "torn"),
        ("4", "no stats row"),
        ("6", "torn"),
    ]
    assert "3 rows; lines skipped: 3" in output.out


@pytest.mark.parametrize(
    "value", [None, "text", [], {"a": 1}, True, -1, 0, 10**400, float("inf"), "\x1b[2J\ud800"], ids=ascii
)
def test_no_value_in_any_key_breaks_the_report(acdir, value):
    keys = [*ORIGINAL, "status", "queue_s", "completion_tokens", "forward_passes"]
    write_lines("rows.jsonl", [ORIGINAL | {key: value} for key in keys])
    assert "\x1b" not in acdir("stats", "rows.jsonl").out
    figures = json.loads(acdir("stats", "rows.jsonl", "--json").out, parse_constant=pytest.fail)
    assert figures["all"]["count"] + figures["skipped"] == len(keys)


def test_rows_can_be_grouped_by_any_key(acdir):
    write_lines("rows.jsonl", [ORIGINAL | {"n": n % 2, "steps": n} for n in range(6)])
    groups = json.loads(acdir("stats", "rows.jsonl", "--by", "n", "--json").out)["groups"]
    assert [(group["settings"], group["count"]) for group in groups] == [({"n": 0}, 3), ({"n": 1}, 3)]
    assert "No row has the key 'colour'" in acdir("stats", "rows.jsonl", "--by", "colour", status=2).err


def test_a_wrong_file_is_refused_and_an_empty_one_is_not(acdir, tmp_path):
    assert "cannot be read" in acdir("stats", "nowhere.jsonl", status=2).err
    (tmp_path / "rows.jsonl").write_text("Some\nprose\n")
    assert "holds no stats row" in acdir("stats", "rows.jsonl", status=2).err
    (tmp_path / "rows.jsonl").write_text("")
    assert "0 rows" in acdir("stats", "rows.jsonl").out


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(tmp_path, request):
    def peak(count):
        rows = ({"elapsed_s": 1 + n % 7, "timestamp": 10 * n, "gen_length": n} for n in range(count))
        with write_lines(tmp_path / "rows.jsonl", rows).open("rb") as stream:
            tracemalloc.start()
            summary = StatsSummary(["gen_length"])
            for row in RowReader(stream, pytest.fail).rows():
                summary.add(row)
            _, most = tracemalloc.get_traced_memory()
            tracemalloc.stop()
        figures = summary.figures()
        assert len(figures["groups"]) == MAX_GROUPS + 1
        assert figures["all"]["busy_s"] == sum(1 + n % 7 for n in range(count))
        return most

    gc.disable()  # A full collection would empty the interpreter's free lists, and refilling them looks like growth.
    request.addfinalizer(gc.enable)
    peak(3000)  # Fills those lists.
    assert peak(5000) < peak(1000) + 20_000


def test_a_pipe_and_an_ascii_terminal_work():
    row = json.dumps(ORIGINAL | {"model": "Zoë"}) + "\n"
    line, environment = command("stats", "-", "--by", "model"), os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(line, input=row, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and r"model=Zo\xeb" in done.stdout, done.stderr


def test_follow_waits_for_the_file_and_for_half_written_lines_and_survives_rotation(tmp_path):
    log, printed, complaints = (tmp_path / name for name in ("rows.jsonl", "out", "err"))
    line = command("stats", log, "--follow", "--json")
    with printed.open("w") as out, complaints.open("w") as err:
        process = subprocess.Popen(line, cwd=ROOT, stdout=out, stderr=err)

    def append(text):
        with log.open("a") as stream:
            stream.write(text)

    def wait_for_rows(count):
        wait_for(lambda: f'"all": {{"count": {count},' in printed.read_text(), what=f"{count} rows")

    try:
        wait_for(lambda: "Waiting for" in complaints.read_text())
        append(LINE + LINE[:50])
        wait_for_rows(1)
        append(LINE[50:] + LINE)
        log.rename(tmp_path / "rows.1")
        append(LINE * 2)
        wait_for_rows(5)
        log.write_text(LINE)
        wait_for_rows(6)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    finally:
        process.kill()
    assert json.loads(printed.read_text().splitlines()[-1])["skipped"] == 0


@pytest.mark.parametrize("work", ["loglikelihood", "judge"])
def test_rows_that_scored_given_text_stand_apart_and_lower_no_mean(acdir, whole_run, work):
    row = predictions_of(whole_run.folder)[0]["stats"]
    write_lines("rows.jsonl", [row, row | {"work": work, "samples": 8, "max_tries": 2, "completion_tokens": 0}])
    figures = json.loads(acdir("stats", "rows.jsonl", "--json").out)
    assert len(figures["groups"]) == 2 and figures["all"]["tokens_per_forward"] == row["tokens_per_forward"]
    assert "max_tries" not in acdir("stats", "rows.jsonl").out


def test_rows_are_grouped_and_described_by_what_was_in_force(acdir, whole_run):
    row = predictions_of(whole_run.folder)[0]["stats"] | {"unmask_policy": "threshold", "confidence_threshold": 0.6}
    same = [{"block_steps": 99}, {"critic": "moved/final"}, {"plugins": {"unused": "1"}}]
    others = [{"critic": "b/final", "critic_fingerprint": "b"}, {"adapter": "lora", "adapter_fingerprint": "c"}]
    others += [{"rope_scaling": 4}, *({"remask_method": "mine", "plugins": {"mine": digest}} for digest in "12")]
    write_lines("rows.jsonl", [row | change for change in ({}, *same, *others)])
    groups = json.loads(acdir("stats", "rows.jsonl", "--json").out)["groups"]
    assert [group["count"] for group in groups] == [4, 1, 1, 1, 1, 1]
    text = acdir("stats", "rows.jsonl").out
    assert all(
        part in text for part in ("confidence_threshold=0.6", "critic=b/final", "adapter=lora", "rope_scaling=4")
    )
    assert "block_steps" not in text and "remask_threshold=0.5 " not in text.splitlines()[-6]
