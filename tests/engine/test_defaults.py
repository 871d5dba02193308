"""What a request gets where nothing names a setting."""

import json
import logging
import shutil

import pytest
from pydantic import ValidationError

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.kv_cache.manager import KVCacheManager
from acdir_server.errors import RequestError
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings, ScoringSettings
from acdir_server.settings.in_force import in_force
from tests.tiny import EOS, EOT, write_family

NO_END = {"logit_bias": {EOS: -100, EOT: -100}}


def planner_of(path, **flags):
    return Planner(EngineConfig(EngineOptions(ckpt_path=path, **flags)))


def job_of(path, flags=(), prompt="hi", **request):
    return planner_of(path, **dict(flags)).jobs([prompt], RequestSettings(**request))[0]


@pytest.mark.parametrize("family", ["llada", "dream"])
@pytest.mark.parametrize("mode", ["full_window", "dual_cache"])
def test_a_step_commits_one_token_of_a_block_of_32(family_checkpoint, family, mode):
    settings = job_of(family_checkpoint(family), gen_length=128, llada_fast_mode=mode).settings
    assert (settings.block_length, settings.block_steps, settings.steps) == (32, 32, 128)


def test_the_demo_keeps_two_tokens_a_step():
    assert job_of(None).settings.block_steps == 16


def test_dream_commits_no_end_token_beyond_its_open_block_unless_one_block_is_asked_for(family_engine):
    def first_positions(**request):
        result = family_engine("dream").generate("hi", gen_length=128, trace=True, ignore_eos=True, **request)
        return [commit["position"] for step in result.trace for commit in step["commits"]][:32]

    assert sorted(first_positions(steps=16, logit_bias={EOS: 3})) == list(range(32))
    assert max(first_positions(steps=16, logit_bias={EOS: 3}, block_length=0)) >= 32


@pytest.mark.parametrize(("steps", "block_steps"), [(32, 32), (8, 8), (256, 32)])
def test_llada2s_steps_count_in_one_block(family_checkpoint, steps, block_steps):
    folder, official = family_checkpoint("llada2"), {"gen_length": 256, "block_length": 32, "steps": steps}
    assert job_of(folder, **official).settings.block_steps == block_steps
    assert job_of(folder, official).settings.block_steps == block_steps


@pytest.mark.parametrize(
    ("name", "in_config", "thresholds", "asks"),
    [
        ("LLaDA2.1-mini", "", (0.7, 0.5), False),
        ("models--inclusionAI--LLaDA2.1-flash/snapshots/abc", "", (0.7, 0.5), False),
        ("llada2_1-sft/checkpoint-20", "", (0.7, 0.5), False),
        ("tuned", "inclusionAI/LLaDA2.1-mini", (0.7, 0.5), False),
        ("LLaDA2.1-runs/LLaDA2.0-mini", "", (0.95, None), False),
        ("cuda-12.1/tuned", "", (0.95, None), True),
    ],
)
def test_llada2s_version_chooses_its_sampler(family_checkpoint, tmp_path, caplog, name, in_config, thresholds, asks):
    folder = shutil.copytree(family_checkpoint("llada2"), tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"_name_or_path": in_config}))
    with caplog.at_level(logging.WARNING):
        settings = job_of(folder).settings
    assert (settings.confidence_threshold, settings.edit_threshold) == thresholds
    assert ("--edit_threshold 0.5" in caplog.text) == asks
    assert job_of(folder, edit_threshold=1).settings.edit_threshold is None


@pytest.fixture(scope="module")
def long_sdar(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("long"), "sdar", max_position_embeddings=1200, num_hidden_layers=2)
    with Engine(folder, device="cpu", block_length=16, block_steps=2, max_batch_tokens=256) as engine:
        yield engine


@pytest.mark.parametrize("more", [{}, {"cfg_scale": 0.5}, {"speculate": 2}, {"remask_method": "low_confidence"}])
@pytest.mark.slow
def test_a_block_causal_reply_runs_to_the_context_and_a_preemption_changes_no_token(long_sdar, monkeypatch, more):
    more = more | NO_END | {"max_total_remask_per_sample": 200, "remask_threshold": 0.1, "cache_salt": str(more)}
    core, prompts = long_sdar.engine_thread.core, ["hi", "a longer prompt than the first one is"]
    whole = long_sdar.generate_many(prompts, **more)
    small = KVCacheManager(core.capacity.scratch_slots, 1344 * whole[0].job.copies, core._copy_cache)
    monkeypatch.setattr(core, "cache", small)
    monkeypatch.setattr(core.scheduler, "cache", small)
    crowded = long_sdar.generate_many(prompts, **more)
    for result, reference in zip(crowded, whole, strict=True):
        assert result.stats["prompt_tokens"] + result.stats["completion_tokens"] == 1200
        assert (result.finish_reason, result.token_ids) == ("length", reference.token_ids)
    assert crowded[1].stats["prefill_passes"] > whole[1].stats["prefill_passes"]
    assert long_sdar.engine_thread.load().cache_tokens_used == 0
    assert in_force(whole[0].stats).keys().isdisjoint({"gen_length", "steps"})  # So that the rows can be pooled.


def test_an_open_ended_reply_ends_where_a_small_cache_does(long_sdar, monkeypatch):
    core = long_sdar.engine_thread.core
    monkeypatch.setattr(core, "capacity", type(core.capacity)(**vars(core.capacity) | {"cache_slots": 100}))
    result = long_sdar.generate("hi", **NO_END)
    assert (result.finish_reason, result.stats["prompt_tokens"] + len(result.token_ids)) == ("length", 64)


@pytest.mark.parametrize("request_", [{"gen_length": 64}, {"max_tokens": 64}, {"steps": 64}, {"ignore_eos": True}])
def test_a_setting_that_sizes_the_canvas_keeps_it(long_sdar, request_):
    [job] = long_sdar.planner.jobs(["hi"], RequestSettings(**request_))
    assert not job.open_ended and job.settings.gen_length <= 512


def test_a_huge_causal_block_is_refused(long_sdar):
    with pytest.raises(RequestError, match="block_length must be from 1 to 1024") as refusal:
        long_sdar.generate("a", gen_length=1000, block_length=1100)
    assert refusal.value.param == "block_length"


def test_a_long_continuation_is_scored_in_passes_of_the_planned_size(long_sdar, monkeypatch):
    runner, costs = long_sdar.engine_thread.core.runner, []
    item, launch = ([5], [7, 8, 9] * 300), runner.launch
    monkeypatch.setattr(
        runner, "launch", lambda works, *more: costs.append(works[0].algorithm.cost) or launch(works, *more)
    )
    [chunked] = long_sdar.loglikelihood([item], samples=2, seed=1)
    assert max(costs) <= 128
    with Engine(**long_sdar.config.options.named() | {"max_batch_tokens": 4096}) as roomy:
        assert chunked.loglikelihood == pytest.approx(roomy.loglikelihood([item], samples=2, seed=1)[0].loglikelihood)


def test_only_requests_with_the_same_salt_share_a_prefix(long_sdar):
    def cached(**salt):
        return long_sdar.generate(Raw([9] * 70), gen_length=2, **salt).stats["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(), cached(cache_salt="a")] == [0, 0, 0, 64]
    assert "cache_salt" not in long_sdar.generate("hi", gen_length=2, cache_salt="a").stats


def test_dreams_raw_text_begins_with_its_bos(shared):
    planner = planner_of(shared / "dream" / "tiny-dream")
    bos = planner.config.tokenizer.token_id("<|beginoftext|>")

    def count(prompt, **request):
        return planner.jobs([prompt], RequestSettings(**request))[0].prompt.ids.count(bos)

    assert count(Raw("a")) == count(Raw("<|beginoftext|>a")) == count("a", use_chat_template=False) == 1
    assert (
        count("a") == count(Raw("<|im_start|>a")) == count(Raw([5])) == count(Raw("a"), add_special_tokens=False) == 0
    )
    assert planner.scoring_jobs([("a", " b")], ScoringSettings())[0].prompt.ids[0] == bos


def test_seeds_are_fresh_at_each_start_unless_the_flag_is_given(checkpoint):
    assert len({job_of(checkpoint).settings.seed for _ in range(3)}) == 3
    assert len({job_of(checkpoint, {"seed": 113}).settings.seed for _ in range(3)}) == 1


def test_the_model_id_names_the_actor(checkpoint):
    assert EngineConfig(EngineOptions(ckpt_path=f"{checkpoint}/")).model_id == f"acdir:{checkpoint.name}"
    assert EngineConfig(EngineOptions(critic_ckpt_path="")).model_id == "acdir:demo"


@pytest.mark.parametrize("flag", ["ckpt_path", "adapter_path", "tokenizer_path", "url"])
def test_an_empty_path_is_refused(tmp_path, capsys, flag):
    assert main(["eval", "--task", "demo", f"--{flag}", "", "--output", str(tmp_path / "out")]) == 2
    assert "unset variable" in capsys.readouterr().err
    with pytest.raises(ValidationError, match="unset variable"):
        Engine("")


def test_plain_attention_takes_a_long_causal_pass_in_parts(long_sdar, monkeypatch):
    whole = long_sdar.generate("a prompt " * 9, gen_length=20, cache_salt="whole", ignore_eos=True)
    monkeypatch.setattr("acdir_server.networks.kernels.plain._MASK_ELEMENTS", 1000)
    assert long_sdar.generate("a prompt " * 9, gen_length=20, ignore_eos=True).canvas_ids == whole.canvas_ids
