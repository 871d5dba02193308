"""`acdir eval --url`: against a real `acdir serve`, and against a scripted server of another make."""

import shutil
import subprocess
import threading
from collections import Counter

import pytest

from tests.api.harness import Server, wait_for
from tests.evaluation.harness import (
    HANG_UP,
    ROOT,
    Endpoint,
    add_up,
    command,
    predictions_of,
    question_of,
    refusal,
    reply,
    results_of,
    summary_of,
    write_sums,
)


@pytest.fixture(scope="module")
def server(whole_run, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), *whole_run.model, "--api_key", "sesame", key="sesame") as running:
        yield running


@pytest.fixture
def sums(acdir, endpoint, tmp_path):
    """Evaluate a file of sums at the scripted server."""

    def run(*flags, count=6, status=0):
        data = write_sums(tmp_path / "sums.jsonl", count)
        return acdir("eval", "--data", data, "--url", endpoint.url, "--output", "run", *flags, status=status)

    return run


@pytest.mark.slow
def test_a_server_gives_the_results_of_the_engine_in_process(acdir, whole_run, server, tmp_path):
    flags = ["eval", *whole_run.task, *whole_run.decoding, "--url", server.url, "--output", "run"]
    assert "Give --api_key" in acdir(*flags, status=2).err
    acdir(*flags, "--api_key", "sesame")
    assert results_of("run") == results_of(whole_run.folder)
    assert summary_of("run")["settings"]["remask_method"] == "count_set"
    assert not any("sesame" in file.read_text() for file in tmp_path.glob("run/*.json*"))


@pytest.mark.slow
def test_needles_are_sized_by_the_server_and_refused_beyond_its_context(acdir, server, checkpoint, monkeypatch):
    monkeypatch.setenv("ACDIR_API_KEY", "sesame")
    task = ["eval", "--task", "niah", "--lengths", "512,700", "--depths", 50, "--repeats", 1, "--block_steps", 1]
    task += ["--remask_method", "actor_only"]
    acdir(*task, "--url", server.url, "--output", "served")
    acdir(*task, "--ckpt_path", checkpoint, "--device", "cpu", "--output", "local")
    assert [cell["refused"] for cell in summary_of("served")["map"]] == [0, 1]
    served, local = (
        [(each["question"], each["text"]) for each in predictions_of(name)] for name in ("served", "local")
    )
    assert served == local


@pytest.mark.slow
def test_a_setting_that_the_server_refuses_is_named(acdir, whole_run, server):
    flags = [*whole_run.task, "--url", server.url, "--api_key", "sesame", "--remask_method", "magic"]
    assert "'magic' is unknown" in acdir("eval", *flags, "--output", "run", status=1).err


@pytest.mark.slow
def test_a_server_restarted_with_other_flags_cannot_finish_the_run(acdir, whole_run, server, tmp_path):
    flags = ["eval", *whole_run.task, "--gen_length", 8, "--url", server.url, "--api_key", "sesame", "--output", "run"]
    acdir(*flags, "--shard", "0/12")
    (file,) = tmp_path.glob("run/*.jsonl")
    file.write_text(file.read_text().replace("full_window", "dual_cache"))
    assert "llada_fast_mode was 'dual_cache', now 'full_window'" in acdir(*flags, status=2).err
    assert summary_of("run")["count"] == 1


@pytest.mark.slow
def test_a_finished_run_asks_once_whether_the_weights_are_the_same(acdir, whole_run, server, tmp_path):
    flags = ["eval", *whole_run.task, "--gen_length", 8, "--url", server.url, "--api_key", "sesame", "--output", "run"]
    acdir(*flags)
    known, file = len(server.rows()), tmp_path / "run" / "predictions.jsonl"
    stored = file.read_text()
    acdir(*flags)
    assert len(server.rows()) == known + 1 and file.read_text() == stored
    file.write_text(stored.replace(predictions_of("run")[0]["stats"]["actor_hash"], "other"))
    assert "actor_hash was 'other'" in acdir(*flags, status=2).err


def test_another_server_gets_plain_requests_and_no_invented_figures(sums, endpoint):
    endpoint.answer = lambda body: "No idea." if "2 +" in question_of(body) else add_up(body)
    sums("--max_tokens", 20)
    assert {tuple(sorted(body)) for body in endpoint.bodies} == {
        ("max_tokens", "messages", "model", "seed", "temperature")
    }
    summary = summary_of("run")
    assert (summary["accuracy"], summary["settings"]["model"]) == (5 / 6, "other")
    assert summary["forward_passes_mean"] is summary["tokens_per_forward"] is None and summary["tokens_per_second"] > 0


def test_fields_can_be_added_and_removed(sums, endpoint, caplog):
    endpoint.cards.append({"id": "mine"})
    sums("--model", "mine", "--extra_body", '{"seed": null, "min_p": 0.1}', "--block_length", 8, count=1)
    (body,) = endpoint.bodies
    assert (body["model"], body["min_p"], "seed" in body) == ("mine", 0.1, False)
    assert "may be ignoring block_length" in caplog.text


def test_passing_faults_are_tried_again(sums, endpoint):
    faults = [HANG_UP, refusal(429, "Busy.", retry_after=0), (502, b"<html>Bad gateway</html>", {})]
    tries = Counter()

    def answer(body):
        tries[question_of(body)] += 1
        return [*faults, add_up(body)][tries[question_of(body)] - 1]

    endpoint.answer = answer
    sums()
    assert summary_of("run")["accuracy"] == 1 and set(tries.values()) == {4}


@pytest.mark.parametrize(
    "fault",
    [
        *(refusal(500, "Broken."), (200, {"choices": []}, {}), (200, b"<html>", {})),
        *(reply(None, "error"), reply("It is", "abort"), reply(None, None)),
    ],
)
def test_a_failed_problem_is_not_scored_and_is_the_only_one_asked_again(sums, endpoint, fault):
    endpoint.answer = lambda body: fault if "2 +" in question_of(body) else add_up(body)
    assert "1 problems failed" in sums("--retries", 1, status=1).err
    assert [summary_of("run")[name] for name in ("complete", "count", "accuracy")] == [False, 5, 1]
    endpoint.answer, endpoint.bodies = add_up, []
    sums()
    assert list(map(question_of, endpoint.bodies)) == ["What is 2 + 1?"] and summary_of("run")["complete"]


def test_empty_replies_are_wrong_and_counted(sums, endpoint):
    empty = {"0": reply("", "stop"), "1": reply(" \n", "stop"), "2": reply(None, "length")}
    endpoint.answer = lambda body: empty.get(question_of(body).split()[2]) or add_up(body)
    assert "3 replies were empty" in sums().out
    assert (summary_of("run")["empty"], summary_of("run")["accuracy"]) == (3, 0.5)


@pytest.mark.parametrize("flags", [("--model", "a/b"), ("--model_id", "a/b"), ("--extra_body", '{"model": "a/b"}')])
def test_a_model_that_the_server_does_not_know_is_refused(sums, endpoint, flags):
    assert "has no model 'a/b'. It serves 'other'" in sums(*flags, status=2).err and not endpoint.bodies
    endpoint.aliases, endpoint.answer = {"a/b": {"id": "other"}}, lambda body: reply("1", "stop")
    sums(*flags)
    assert summary_of("run")["settings"]["model"] == "other"


def test_a_finished_run_notices_another_model_at_its_url(sums, endpoint):
    sums()
    sums()
    assert len(endpoint.bodies) == 6
    endpoint.cards = [{"id": "newer"}]
    assert "model was 'other', now 'newer'" in sums(status=2).err
    endpoint.answer = lambda body: refusal(400, "context_length_exceeded")
    assert "no longer takes a problem" in sums(status=2).err
    assert summary_of("run")["accuracy"] == 1


def test_a_finished_run_can_be_read_when_its_server_has_gone(acdir, caplog):
    with Endpoint() as endpoint:
        line = ["eval", "--data", write_sums("sums.jsonl", 2), "--url", endpoint.url, "--output", "run"]
        printed = acdir(*line).out
    assert acdir(*line).out == printed and "stored results" in caplog.text


def test_a_dead_server_ends_the_run_early(sums, endpoint):
    endpoint.answer = lambda body: HANG_UP
    assert "run the same command again" in sums("--retries", 0, "--concurrency", 2, count=500, status=1).err
    assert len(endpoint.bodies) < 30


def test_a_prompt_beyond_the_context_is_left_out_of_the_accuracy(sums, endpoint):
    too_long = refusal(400, "This model's maximum context length is 8 tokens.")
    endpoint.answer = lambda body: too_long if "2 +" in question_of(body) else add_up(body)
    assert "1 problems did not fit the context" in sums().out
    assert [summary_of("run")[name] for name in ("complete", "refused", "scored", "accuracy")] == [True, 1, 5, 1]
    shutil.rmtree("run")
    endpoint.answer = lambda body: too_long
    assert "No problem fits" in sums(status=1).err


def test_a_second_process_cannot_write_the_same_run(sums, endpoint, tmp_path):
    go = threading.Event()
    endpoint.answer = lambda body: go.wait(60) and add_up(body)
    data = write_sums(tmp_path / "sums.jsonl", 6)
    line = command("eval", "--data", data, "--url", endpoint.url, "--output", tmp_path / "run")
    with subprocess.Popen(line, cwd=ROOT) as first:
        try:
            wait_for(lambda: endpoint.bodies)
            assert "Another process is writing" in sums(status=2).err
        finally:
            go.set()
    assert first.returncode == 0 and len(endpoint.bodies) == len(predictions_of("run")) == 6


@pytest.mark.parametrize("path", ["", "/v1/", "/v1/chat/completions"])
def test_the_url_may_be_spelled_loosely(sums, endpoint, path):
    sums("--url", endpoint.root.removeprefix("http://") + path, count=1)
    assert summary_of("run")["settings"]["url"] == endpoint.url


def test_secrets_in_the_url_are_not_stored(sums, endpoint):
    sums("--url", endpoint.url.replace("//", "//me:sesame@"), count=1)
    assert summary_of("run")["settings"]["url"] == endpoint.url


def test_mistakes_about_the_server_are_named(sums, endpoint):
    assert "--ckpt_path cannot be sent" in sums("--ckpt_path", "x", status=2).err
    assert "no HTTP address" in sums("--url", endpoint.url.replace("http", "ftp"), status=2).err
    assert "lists no model (status 404)" in sums("--url", f"{endpoint.root}/v2", status=2).err
    sums(count=1)  # A start that failed has not claimed the folder.
