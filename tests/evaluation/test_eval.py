"""`acdir eval` with an engine in its process: results, kills, resuming and shards."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from acdir_server.metrics.demo_task.splits import split_of

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import UsageError
from acdir_server.evaluation.local_source import Engines
from acdir_server.evaluation.options import Shard
from acdir_server.options import EngineOptions
from acdir_server.training.ranks import Ranks
from tests.api.harness import wait_for
from tests.evaluation.harness import ROOT, command, predictions_of, results_of, summary_of


def test_the_summary_adds_up_the_predictions(whole_run):
    summary, predictions = summary_of(whole_run.folder), predictions_of(whole_run.folder)
    passes, tokens = (
        sum(each["stats"][name] for each in predictions) for name in ("forward_passes", "completion_tokens")
    )
    seconds = max(each["finished"] for each in predictions) - min(each["started"] for each in predictions)
    assert [each["index"] for each in predictions if each["correct"]] == [0, 3, 6, 9]
    assert (summary["format_version"], summary["complete"], summary["count"]) == (2, True, 12)
    assert summary["accuracy"] == 1 / 3 and summary["accuracy_interval"] == pytest.approx([0.138, 0.609], abs=1e-3)
    assert summary["forward_passes_mean"] == passes / 12 and summary["tokens_per_forward"] == tokens / passes
    assert summary["tokens_per_second"] == pytest.approx(tokens / seconds) and summary["remask_count_mean"] > 0
    named = {"gen_length": 16, "temperature": 0.7, "remask_method": "count_set", "seed": 7, "dtype": "float32"}
    assert named.items() <= summary["settings"].items()


def test_a_prediction_is_the_engines_answer_at_its_seed(whole_run, checkpoint):
    settings = {"gen_length": 16, "block_length": 8, "temperature": 0.7, "count_logit_bias": "0,30,30"}
    settings["max_total_remask_per_sample"] = 6
    predictions = predictions_of(whole_run.folder)
    assert len({each["stats"]["seed"] for each in predictions}) == 12
    with Engine(checkpoint, critic_ckpt_path=checkpoint / "critic", device="cpu") as engine:
        for each in predictions[:3]:
            assert engine.generate(each["question"], seed=each["stats"]["seed"], **settings).text == each["text"]


def test_the_bundled_demo_needs_no_flags_but_the_task(acdir):
    output = acdir("eval", "--task", "demo", "--limit", 2, "--preset", "fast", "--output", "run")
    assert "demo: 0/2" in output.err and "demo: 2/2" in output.err and "accuracy" in output.out
    assert all(each["extracted"] and split_of(each["question"]) == "test" for each in predictions_of("run"))


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_stopped_run_resumes_with_nothing_lost_or_repeated(acdir, whole_run, tmp_path, ending):
    file = tmp_path / "run" / "predictions.jsonl"
    line = command("eval", *whole_run.flags, "--concurrency", 1, "--output", file.parent)
    with subprocess.Popen(line, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: process.poll() is not None or (file.exists() and file.read_text().count("\n") >= 2))
        process.send_signal(ending)
        assert "Traceback" not in process.communicate()[1]
    kept = file.read_text().split("\n")[:-1]
    assert process.returncode == (130 if ending == signal.SIGINT else -ending) and 2 <= len(kept) < 12
    with file.open("a") as stream:
        stream.write('{"index": 11, "id": "11", "corr')

    output = acdir("eval", *whole_run.flags, "--output", "run")
    assert f"{len(kept)}/12, resuming" in output.err and file.read_text().splitlines()[: len(kept)] == kept
    assert results_of("run") == results_of(whole_run.folder)


def test_a_damaged_prediction_is_made_again(acdir, whole_run, tmp_path, caplog):
    file = shutil.copytree(whole_run.folder, tmp_path / "run") / "predictions.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join([*lines[:4], "\0\0\0\n", *lines[5:]]))
    assert "11/12, resuming" in acdir("eval", *whole_run.flags, "--output", "run").err
    assert "line 5 is damaged" in caplog.text and results_of("run") == results_of(whole_run.folder)


def test_a_finished_run_loads_no_model_and_may_move(acdir, whole_run, checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr("acdir_server.engine.local.LocalService")
    shutil.copytree(whole_run.folder, "run")
    moved = ["--ckpt_path", shutil.copytree(checkpoint, "moved"), "--max_batch_size", 3, "--steps", 16]
    acdir("eval", *whole_run.flags, *moved, "--output", "run")
    assert predictions_of("run") == predictions_of(whole_run.folder)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ("--block_length 4", "block_length was 8, now 4"),
        ("--llada_fast_mode dual_cache", "llada_fast_mode was 'full_window', now 'dual_cache'"),
        ("--seed 8", "seed was 7, now 8"),
        ("--limit 5", "total was 12, now 5"),
        ("--instruction Think.", "the problems differ"),
        ("--scorer exact", "scorer was"),
        ("--rope_scaling 2", "rope_scaling was"),
        ("--remask_method actor_only", "remask_method was"),
        ("--ckpt_path retrained", "actor_fingerprint was"),
        ("--critic_ckpt_path retrained/critic", "critic_fingerprint was"),
    ],
)
def test_resuming_with_other_settings_is_refused(acdir, whole_run, checkpoint, tmp_path, change, told):
    folder = shutil.copytree(whole_run.folder, tmp_path / "run")
    for weights in shutil.copytree(checkpoint, tmp_path / "retrained").rglob("*.safetensors"):
        content = weights.read_bytes()
        weights.write_bytes(content[:-20_000] + bytes(20_000))
    before = {file: file.read_bytes() for file in folder.glob("*.json*")}
    assert told in acdir("eval", *whole_run.flags, *change.split(), "--output", "run", status=2).err
    assert before == {file: file.read_bytes() for file in folder.glob("*.json*")}


def test_one_changed_weight_is_another_model(acdir, whole_run, checkpoint, tmp_path):
    shutil.copytree(whole_run.folder, "run")
    weights = shutil.copytree(checkpoint, tmp_path / "edited") / "model.safetensors"
    content = bytearray(weights.read_bytes())
    content[2**14 + 100] ^= 1  # Between two samples of the fingerprint.
    weights.write_bytes(content)
    told = acdir("eval", *whole_run.flags, "--ckpt_path", "edited", "--output", "run", status=2).err
    assert "actor_hash was" in told


@pytest.mark.slow
def test_shards_in_one_folder_equal_the_whole_run(acdir, whole_run, tmp_path):
    for done, shard in enumerate(("2/3", "0/3", "1/3"), 1):
        acdir("eval", *whole_run.flags, "--shard", shard, "--output", "run")
        assert (summary_of("run")["count"], summary_of("run")["complete"]) == (4 * done, done == 3)
    assert results_of("run") == results_of(whole_run.folder)
    assert [file.name for file in tmp_path.glob("run/*.jsonl")] == ["predictions.jsonl"]


@pytest.mark.slow
def test_merged_folders_equal_the_whole_run(acdir, whole_run):
    for index in range(2):
        acdir("eval", *whole_run.flags, "--shard", f"{index}/2", "--output", f"shard{index}")
    acdir("eval", *whole_run.flags, "--seed", 8, "--shard", "1/12", "--output", "other")
    assert "seed was" in acdir("eval", "--merge", "shard0", "other", "--output", "run", status=2).err
    assert "6 problems are in none" in acdir("eval", "--merge", "shard0", "--output", "run", status=1).err
    acdir("eval", "--merge", "shard1", "shard0", "shard1", "--output", "run")
    assert results_of("run") == results_of(whole_run.folder)


@pytest.mark.slow
def test_torchruns_ranks_share_the_work(whole_run, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    place = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    line = [*launcher, *place, *command("eval", *whole_run.flags, "--output", tmp_path)[1:]]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "shard 0/2: 6/6" in done.stderr and "shard 1/2: 6/6" in done.stderr
    assert results_of(tmp_path) == results_of(whole_run.folder)


@pytest.mark.parametrize(
    ("asked", "rank", "placed"),
    [
        *((asked, 5, "cuda:1") for asked in (None, "auto", "cuda")),
        *((asked, 5, asked) for asked in ("cpu", "cuda:3")),
        ("auto", None, "auto"),
    ],
)
def test_ranks_take_the_gpus_in_turn_unless_one_device_is_named(checkpoint, monkeypatch, asked, rank, placed):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    assert (
        Engines(rank)._placed(EngineConfig(EngineOptions(ckpt_path=checkpoint, device=asked))).options.device == placed
    )


def test_a_job_schedulers_ranks_split_neither_an_evaluation_nor_a_training(acdir, endpoint, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    acdir("eval", "--task", "demo", "--limit", 4, "--url", endpoint.url, "--output", "run")
    ranks = Ranks()
    assert summary_of("run")["count"] == 4 and (ranks.count, ranks.leads) == (1, True)


def test_the_shard_flag_wins_over_the_rank():
    environment = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "TORCHELASTIC_RUN_ID": "none"}
    assert Shard.choose(None, environment) == Shard(5, 8, local_rank=1)
    assert Shard.choose("0/1", environment) == Shard.choose(None, {}) == Shard()
    with pytest.raises(UsageError, match=r"\$RANK"):
        Shard.choose(None, environment | {"RANK": "8"})


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("", "--task is required"),
        ("--task gsm", "'gsm8k'"),
        ("--task file", "needs --data"),
        ("--task nowhere.csv", "nowhere.csv cannot be read"),
        ("--task demo --limit 0", "--limit"),
        ("--task demo --shard 2/2", "from 0 to N - 1"),
        ("--task demo --lengths 100", "--lengths shapes the problems that `niah` generates"),
        ("--task demo --operations 5 2", "fewest, most"),
        ("--task demo --answer_field x", "describes a --data file"),
        ("--task demo --api_key x", "--api_key needs --url"),
        ("--task demo --max_tokens 8 --no-respect_request_max_tokens", "--max_tokens would be ignored"),
        ("--task demo --max_model_len 513", "--rope_scaling"),
        ("--task niah --lengths 20", "cannot hold the question"),
        ("--merge somewhere", "Leave --ckpt_path out"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(acdir, checkpoint, tmp_path, flags, told):
    assert told in acdir("eval", "--ckpt_path", checkpoint, *flags.split(), "--output", "run", status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["run.json", "summary.json", "predictions.jsonl"])
def test_another_programs_files_are_not_replaced(acdir, whole_run, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert "is no run of `acdir eval`" in acdir("eval", *whole_run.flags, "--output", ".", status=2).err
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_a_later_format_is_refused(acdir, whole_run, tmp_path):
    file = shutil.copytree(whole_run.folder, tmp_path / "run") / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 3}))
    assert "Upgrade" in acdir("eval", *whole_run.flags, "--output", "run", status=2).err


def test_a_setting_that_a_stored_run_did_not_know_had_its_default(acdir, whole_run, tmp_path):
    file = shutil.copytree(whole_run.folder, tmp_path / "run") / "run.json"
    run = json.loads(file.read_text())
    del run["settings"]["max_remasks_per_step"]
    file.write_text(json.dumps(run))
    flags = ["eval", *whole_run.flags, "--output", "run"]
    assert "max_remasks_per_step was 2, now 1" in acdir(*flags, "--max_remasks_per_step", 1, status=2).err
    acdir(*flags)
