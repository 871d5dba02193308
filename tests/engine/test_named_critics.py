"""Critics that requests choose by name, against engines that have only that critic."""

import pytest
import torch
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.errors import RequestError
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.test_plugins import EXAMPLES
from tests.tiny import CONFIG

PROMPT = Raw(list(range(20, 40)))
SHORT = {"gen_length": 8, "block_length": 4, "seed": 0, "ignore_eos": True, "count_logit_bias": "0,1,1"}
REQUESTS = [{}, {"remask_method": "second_thoughts"}, {"remask_method": "actor_only"}]
GATED = {"unmask_policy": "critic", "confidence_threshold": 0.4, "max_tries": 2}
COMPARED = ("critic_hash", "critic_fingerprint", "answer_score", "remask_count", *GATED)


@pytest.fixture(scope="module")
def critics(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gated")
    config = CriticConfig(actor_fit(CONFIG.card), width=16, layers=1, judge_layers=1, gate_layers=1, settings=GATED)
    save_critic(random_critic(config), folder)
    (file,), generator = folder.glob("*.safetensors"), torch.Generator().manual_seed(5)
    save_file(
        {name: each + torch.randn(each.shape, generator=generator) / 4 for name, each in load_file(file).items()}, file
    )
    return {"plain": checkpoint / "critic", "gated": folder}


def outcomes(engine, names):
    jobs = [
        engine.planner.jobs([PROMPT], RequestSettings(**SHORT, **request, critic=name))[0]
        for name in names
        for request in REQUESTS
    ]
    return [[result.canvas_ids, *(result.stats[key] for key in COMPARED)] for result in engine.run(jobs)]


def assert_same(got, expected):
    for (ids, *row), (wanted_ids, *wanted) in zip(got, expected, strict=True):
        assert ids == wanted_ids and row == pytest.approx(wanted, abs=1e-3)


def test_a_mixed_batch_gets_each_critics_answers_and_defaults(checkpoint, critics):
    expected = {}
    for name, path in critics.items():
        with Engine(checkpoint, critic_ckpt_path=path, device="cpu", plugins=EXAMPLES) as engine:
            expected[name] = outcomes(engine, [None])
            judged = engine.judge(PROMPT, [[3, 4]], gen_length=8) if name == "gated" else None
    assert expected["plain"][0][0] != expected["gated"][0][0]
    with Engine(checkpoint, critics=critics, device="cpu", plugins=EXAMPLES) as engine:
        wanted = expected["gated"] + expected["plain"] * 2
        assert_same(outcomes(engine, ["gated", "plain", None]), wanted)
        assert engine.judge(PROMPT, [[3, 4]], gen_length=8, critic="gated") == judged
        assert engine.generate(PROMPT, **SHORT, critic="gated").stats["critic"] == "gated"
        for fields in ({"max_tries": 2}, {"unmask_policy": "critic"}):
            with pytest.raises(RequestError, match="Set critic to gated"):
                engine.generate(PROMPT, **SHORT, **fields)
        with pytest.raises(RequestError, match=r"No critic is called 'other'. Use plain, gated"):
            engine.generate(PROMPT, critic="other")
        for field, value in {"max_tries": 2, "unmask_policy": "critic"}.items():
            with pytest.raises(RequestError, match=r"needs? a critic"):
                engine.generate(PROMPT, critic="plain", **{field: value})


def test_without_a_default_critic_only_requests_that_name_one_get_it(checkpoint, critics):
    with Engine(checkpoint, critics=critics, critic_ckpt_path="", device="cpu") as engine:
        rows = [engine.generate(PROMPT, **SHORT, critic=name).stats for name in (None, "plain")]
    assert [(row["remask_method"], row["critic"]) for row in rows] == [("actor_only", None), ("count_set", "plain")]


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_answers_and_compiles_nothing(checkpoint, critics, monkeypatch):
    import triton

    options, compiled = {"critics": critics, "plugins": EXAMPLES, "max_batch_tokens": 96}, []
    with Engine(checkpoint, device="cpu", **options) as engine:
        expected = outcomes(engine, critics)
    with Engine(checkpoint, actor_forward_dtype="float32", kernels="triton", **options) as engine:
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
        assert_same(outcomes(engine, critics), expected)
    assert not compiled
