"""`acdir bench` on a tiny model. What it measures is checked; how fast this machine is, is not."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from acdir_server.metrics.physical_limit import CardRates, limit_seconds
from acdir_server.networks.families import read_family_config

from acdir_server import Engine
from acdir_server.bench.baselines import Baselines
from acdir_server.bench.card_rates import measure_card
from acdir_server.bench.child import Child, serving
from acdir_server.bench.load import send
from acdir_server.bench.model_costs import model_costs
from acdir_server.bench.options import SHAPES, BenchOptions
from acdir_server.bench.passes import job_of, passes_of
from acdir_server.bench.suite import Suite
from acdir_server.bench.workloads import FIXED, multiple_choice, random_prompts
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.devices import LINEAR_METHODS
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


@pytest.mark.slow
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
def test_the_limit_counts_the_passes_that_the_engine_runs(family_checkpoint, family, mode, monkeypatch):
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


def limit_on_an_h200(name, shape="llada-8b", quantization="none"):
    suite = Suite(EngineOptions(device="cpu"), BenchOptions(shape=shape, cases=[name]))
    (case,), planner = suite.cases, Planner(EngineConfig(suite.options))
    jobs, model = [job_of(call, planner) for call in case.calls()], read_family_config(SHAPES / shape)
    costs = model_costs(model, LINEAR_METHODS[quantization], torch.bfloat16)
    requests, card = [list(passes_of(job, model.card)) for job in jobs], CardRates(4.35e12, 7.9e14, 1.5e15)
    return sum(job.settings.gen_length for job in jobs) / limit_seconds(requests, case.clients, costs, card)


def test_the_limit_is_the_slower_of_reading_and_arithmetic():
    """LLaDA-8B has 6.98 billion weights in its layers, and a head of 1.04 GB. 768 keys take 0.40 GB."""
    whole_pass = (2 * 6.98e9 * 768 + 4 * 768**2 * 4096 * 32 + 32 * 1.04e9) / 7.9e14
    cached_pass = (2 * 6.98e9 + 1.04e9 + 0.40e9) / 4.35e12
    assert limit_on_an_h200("full_window") == pytest.approx(2 / whole_pass, rel=0.002)
    assert limit_on_an_h200("dual_cache") == pytest.approx(32 / (whole_pass + 15 * cached_pass), rel=0.002)
    # A crowd shares the reading, so only its arithmetic counts: 768 tokens once in a block, and 32 in 15 more passes.
    crowd = 32 / (whole_pass * (768 + 15 * 32) / 768)
    assert limit_on_an_h200("dual_cache_32") == pytest.approx(crowd, rel=0.03)
    assert 2.4 < limit_on_an_h200("dual_cache", quantization="int4") / limit_on_an_h200("dual_cache") < 3


def test_the_limit_reads_only_the_experts_that_a_pass_takes():
    """A block of 32 takes about 163 of 256 experts, and a pass commits two tokens."""
    reading_all_weights = 2 / (30.3 * 2**30 / 4.35e12)
    assert 1.4 < limit_on_an_h200("exact_cache", "llada2-mini") / reading_all_weights < 1.7


@pytest.mark.gpu
def test_a_card_has_plausible_rates():
    rates = measure_card(torch.device("cuda", 0), torch.bfloat16)
    assert 1e10 < rates.bytes_per_s < 1e14 and 1e12 < rates.operations_per_s < 1e17
    assert 1e12 < rates.operations_per_s_8_bits < 1e17
