"""`acdir bench` on a tiny model. What it measures is checked; how fast this machine is, is not."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from acdir_server.networks.families import read_family_config

from acdir_server import Engine
from acdir_server.bench.baselines import Baselines, passes_of
from acdir_server.bench.child import Child, serving
from acdir_server.bench.load import send
from acdir_server.bench.options import SHAPES, BenchOptions
from acdir_server.bench.suite import Suite
from acdir_server.bench.workloads import FIXED, multiple_choice, random_prompts
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings


@pytest.fixture
def bench(checkpoint):
    small = ["--ckpt_path", checkpoint, "--device", "cpu", "--gen_length", 16, "--prompt_tokens", 8]
    return lambda *flags: main(["bench", *map(str, [*small, *flags])])


@pytest.mark.slow
def test_cases_give_a_table_json_and_a_plot(bench, tmp_path, capsys):
    output, plot = tmp_path / "bench.json", tmp_path / "bench.png"
    assert bench("--cases", "plain_loop", "dual_cache_?", "full_window", "--output", output, "--plot", plot) == 0
    rows = {row["case"]: row for row in json.loads(output.read_text())["cases"]}
    assert {name: row["tokens"] for name, row in rows.items()} == {
        "plain_loop": 16,
        "full_window": 32,
        "dual_cache_4": 64,
    }
    assert rows["full_window"]["passes"] == 16
    assert 0 < rows["dual_cache_4"]["first_text_p50_s"] <= rows["dual_cache_4"]["latency_p99_s"]
    assert "| dual_cache_4 " in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_plain_loop_and_the_server_score_the_same_options(checkpoint):
    example = Path(__file__).parents[1] / "examples" / "plugins" / "leaning_left.py"
    options = EngineOptions(ckpt_path=checkpoint, device="cpu", plugins=[example], plugin_options={"slope": 1})
    calls, baselines = multiple_choice(2, mean_tokens=40), Baselines(options)
    with Engine(**options.named()) as engine:
        expected = [each.loglikelihood for each in engine.loglikelihood(calls[1].items)]
    assert baselines.score(calls[1]) == pytest.approx(expected, abs=1e-3)
    with serving(options) as server:
        assert send(server.url, calls, 2).tokens == baselines.plain_loop(calls).tokens == 8


@pytest.mark.slow
def test_a_server_that_cannot_start_costs_no_other_case(bench, tmp_path, capsys):
    assert bench("--cases", "fp8_full_window", "within_20_gib", "--output", tmp_path / "bench.json") != 0
    printed = capsys.readouterr()
    assert "Not measured: fp8_full_window." in printed.err
    assert "| within_20_gib " in printed.out


@pytest.mark.slow
def test_ab_finds_that_more_steps_are_slower_also_against_a_url(bench, checkpoint, tmp_path, monkeypatch):
    def send_with_passes_as_seconds(url, calls, clients):
        before = Child(url, 0).health()["passes"]
        return replace(send(url, calls, clients), seconds=Child(url, 0).health()["passes"] - before)

    monkeypatch.setattr("acdir_server.bench.ab.send", send_with_passes_as_seconds)
    with serving(EngineOptions(ckpt_path=checkpoint, device="cpu", block_steps=1)) as server:
        flags = ["--gen_length", 64, "--pairs", 3, "--clients", 1, "--output", tmp_path / "ab.json"]
        assert bench("--ab", server.url, "steps=64", *flags) == 0
    report = json.loads((tmp_path / "ab.json").read_text())
    assert report["tokens_per_s"] == [[32] * 3, [1] * 3] and report["b_over_a"]["estimate"] == pytest.approx(1 / 32)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cases", "dual"], "No case is called dual"),
        (["--cases", "dual_cache_critic"], "needs a critic"),
        (["--preset", "fast"], "The cases set confidence_threshold themselves"),
        (["--shape", "sdar-8b"], "both name the model"),
        (["--pairs", 3], "does nothing without --ab"),
        (["--ab", "fast", "steps=1"], "neither a URL nor settings"),
        (["--output", "no/such/folder.json"], "cannot be written"),
    ],
)
def test_mistakes_are_named_before_anything_runs(bench, flags, message, capsys):
    assert bench(*flags) != 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *(("llada", mode) for mode in ("full_window", "block_cache", "dual_cache", "truncate_future")),
        *(("dream", mode) for mode in ("full_window", "dual_cache")),
        ("sdar", "full_window"),
    ],
)
def test_the_floor_counts_the_passes_that_the_engine_runs(family_checkpoint, family, mode, monkeypatch):
    with Engine(family_checkpoint(family), device="cpu") as engine:
        encode, spans = engine.models.actor.forward, []
        monkeypatch.setattr(
            engine.models.actor, "forward", lambda batch: spans.extend(batch.layout.spans) or encode(batch)
        )
        schedule = {"gen_length": 19, "block_length": 8, "block_steps": 4, "llada_fast_mode": mode}
        schedule |= {"cache_refresh_blocks": 2}
        job = engine.generate(Raw([*range(11)]), **FIXED, **schedule).job
    passes = passes_of(job, engine.config.card)
    assert [(each.queries, each.keys) for each in passes] == [(span.rows, span.keys) for span in spans]


@pytest.mark.parametrize("family", ["llada", "dream", "sdar", "llada2"])
def test_the_plain_loop_decodes_what_the_engine_does(family_checkpoint, family):
    call = random_prompts(1, 19, {**FIXED, "gen_length": 20, "block_length": 8, "block_steps": 4})[0]
    with Engine(family_checkpoint(family), device="cpu") as engine:
        job = engine.planner.jobs([Raw(call.prompt)], RequestSettings(**call.settings))[0]
        assert Baselines(engine.config.options).sample(job) == engine.run([job])[0].canvas_ids


@pytest.mark.parametrize(
    ("shape", "schedule", "case"),
    [
        ("dream-7b", (32, 16), "few_shot_32"),
        ("sdar-8b", (4, 4), "lmdeploy_engine_128"),
        ("llada2-mini", (32, 16), "exact_cache"),
    ],
)
def test_a_shape_gets_the_standard_schedule_and_its_own_cases(shape, schedule, case):
    suite = Suite(EngineOptions(device="cpu"), BenchOptions(shape=shape, cases=[case]))
    (job,) = Planner(EngineConfig(suite.options)).jobs([Raw([0])], RequestSettings(gen_length=128))
    assert (job.settings.block_length, job.settings.block_steps) == schedule
    assert suite.report["weights"] == "random"


@pytest.mark.parametrize(
    ("shape", "real"),
    [
        ("llada-8b", "llada/llada-8b-instruct"),
        ("dream-7b", "dream/dream-v0-instruct-7b"),
        ("sdar-8b", "sdar/sdar-8b-chat"),
        ("llada2-mini", "llada2/llada2.1-mini"),
    ],
)
def test_a_shape_has_the_real_models_tensors(shared, shape, real):
    assert read_family_config(SHAPES / shape).tensor_shapes() == read_family_config(shared / real).tensor_shapes()
