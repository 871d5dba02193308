"""Self-speculation writes what autoregressive decoding does, whatever the request and the drafter."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.decoding.algorithms.draft_verify import DraftVerify
from acdir_server.errors import CheckpointError, RequestError, UsageError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.golden.checkpoints import read_cases

PROMPTS = [case["prompt_ids"] for case in read_cases("nemotron") if len(case["prompt_ids"]) < 100]
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 6}}, "required": ["name"]}
DRAFTS = [{}, {"block_length": 1}, {"block_length": 2}, {"block_length": 7, "block_steps": 3}, {"block_length": 70}]
DRAFTS += [{"block_length": 6, "unmask_policy": "threshold", "confidence_threshold": 0.5}]
REQUESTS = [
    *({}, {"ignore_eos": True}, {"min_tokens": 12}, {"stop": ["]["]}, {"stop_token_ids": [400, 500, 600]}),
    *({"top_logprobs": 2}, {"logit_bias": {11: 6.0, 400: 4.0}}, {"allowed_token_ids": list(range(300, 700))}),
    *({"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.1}, {"thinking_token_budget": 3}),
    *({"guided_json": SCHEMA}, {"guided_regex": r"(\[[3-7]\d\d\])+"}, {"guided_regex": r"(\[\d+\]){3}abc[\[\]\d]+"}),
    *({"guided_regex": r"[\[\]\d]+", "top_k": 2}, {"guided_regex": r"[\[\]\d]+", "top_logprobs": 1}),
    *({"repetition_penalty": 1.5}, {"frequency_penalty": 1.0}, {"bad_words": ["][4"]}),
]


def job(engine, prompt, algorithm, **fields):
    return engine.planner.jobs([Raw(prompt)], RequestSettings(algorithm=algorithm, **fields))[0]


def check_lossless(engine, requests, prompts):
    draw, jobs = random.Random(0), []
    for seed, given in enumerate(requests):
        prompt, fields = draw.choice(prompts), {"max_tokens": draw.randint(12, 24), "seed": seed, **given}
        jobs += [job(engine, prompt, "autoregressive", **fields)]
        jobs += [job(engine, prompt, "self_speculation", **fields, **draw.choice(DRAFTS))]
    results = engine.run(jobs)
    for plain, drafted, given in zip(results[::2], results[1::2], requests, strict=True):
        assert (drafted.status, drafted.token_ids, drafted.text) == ("ok", plain.token_ids, plain.text), given
        assert drafted.finish_reason == plain.finish_reason
        for ours, theirs in zip(drafted.logprobs, plain.logprobs, strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
            assert [token for token, _ in ours.top] == [token for token, _ in theirs.top]
    return results[1::2]


@pytest.mark.parametrize("temperature", [0, pytest.param(0.8, marks=pytest.mark.slow)])
def test_a_seed_gives_the_autoregressive_reply(engine, temperature):
    results = check_lossless(engine, [each | {"temperature": temperature} for each in REQUESTS], PROMPTS)
    assert any((result.stats["tokens_per_cycle"] or 0) > 2 for result in results)
    assert any((result.stats["tokens_per_cycle"] or 0) > 1 for result in results if result.job.grammar)
    assert not any(result.stats["cycles"] for result in results[-3:])


@pytest.mark.slow
def test_sampling_has_the_autoregressive_distribution(engine):
    """The two sides have different seeds. The third token is either drafted and accepted, or a correction."""
    fields, counts = {"n": 400, "max_tokens": 3, "temperature": 2.5, "top_k": 3, "ignore_eos": True}, []
    for seed, own in ((0, {"algorithm": "autoregressive"}), (10_000, {"block_length": 4})):
        results = engine.run(engine.planner.jobs([Raw(PROMPTS[0])], RequestSettings(**fields, **own, seed=seed)))
        counts.append(Counter(tuple(result.token_ids) for result in results))
    assert {result.stats["cycles"] for result in results} == {1, 2}
    pairs = [(counts[0][reply], counts[1][reply]) for reply in counts[0] | counts[1]]
    chi_square, degrees = sum((a - b) ** 2 / (a + b) for a, b in pairs), len(pairs) - 1
    assert degrees > 5 and chi_square < degrees + 3 * (2 * degrees) ** 0.5


def test_a_stream_holds_only_verified_text(engine):
    events = list(engine.stream(Raw(PROMPTS[0]), block_length=8))
    deltas = [event.text for event in events if isinstance(event, Delta)]
    assert "".join(deltas) == events[-1].text and 1 < len(deltas) <= events[-1].stats["cycles"] + 1


def test_all_algorithms_share_a_cached_prompt(engine):
    names = ("self_speculation", "diffusion", "autoregressive")
    results = [engine.run([job(engine, PROMPTS[4], name, max_tokens=3, cache_salt="a")])[0] for name in names]
    assert [result.stats["cached_tokens"] for result in results] == [0, *[len(PROMPTS[4]) - 1] * 2]


def test_a_reply_may_fill_the_context(engine):
    prompt = (PROMPTS[0] * 32)[:750]
    plain, drafted = engine.run([job(engine, prompt, name, ignore_eos=True) for name in ("autoregressive", None)])
    assert drafted.token_ids == plain.token_ids and len(drafted.token_ids) == 18


@pytest.mark.parametrize(
    "fields",
    [
        {"remask_method": "low_confidence"},
        {"speculate": 2},
        {"causal_context": False},
        {"algorithm": "autoregressive", "block_length": 4},
        {"algorithm": "diffusion", "cfg_scale": 1},
        {"algorithm": "diffusion", "speculate": 1},
        {"algorithm": "diffusion", "force_remask_window": 2},
        {"guided_regex": "a", "thinking_token_budget": 2},
    ],
    ids=str,
)
def test_a_setting_that_the_algorithm_lacks_is_refused(engine, fields):
    with pytest.raises(RequestError, match=list(fields)[-1]):
        engine.generate("Hi", **fields)


@pytest.mark.parametrize(
    ("config", "change", "problem"),
    [
        ({"r": 4}, None, "wrong shapes"),
        ({"use_dora": True}, None, "use_dora"),
        ({}, lambda tensors: tensors.popitem(), "lacks"),
        ({}, lambda tensors: tensors.update(stray=torch.ones(1)), "unknown tensors"),
        ({}, lambda tensors: next(iter(tensors.values())).fill_(torch.nan), "NaN"),
    ],
)
def test_a_damaged_drafter_is_refused(nemotron, tmp_path, config, change, problem):
    folder = shutil.copytree(nemotron / "linear_spec_lora", tmp_path / "drafter")
    file, tensors = folder / "adapter_config.json", load_file(nemotron / "linear_spec_lora/adapter_model.safetensors")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    if change:
        change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(CheckpointError, match=problem):
        Engine(nemotron, drafter_path=folder, device="cpu")


def test_a_model_that_cannot_verify_refuses_a_drafter(nemotron):
    with pytest.raises(UsageError, match="--drafter_path"):
        Engine(drafter_path=nemotron / "linear_spec_lora", device="cpu")


@pytest.mark.slow
def test_an_ordinary_model_drafts_with_an_adapter_as_peft_does(tmp_path, monkeypatch):
    import peft

    from tests.engine.test_autoregressive import PROMPTS, greedy, write_model

    model, mask, length, prompt = write_model(tmp_path, "qwen2"), 257, 5, PROMPTS[1]
    expected = greedy(model, prompt, 12)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(drafter := tmp_path / "drafter")
    (drafter / "drafter_config.json").write_text(json.dumps({"mask_token_id": mask, "block_size": length}))
    drafts, take = {}, DraftVerify._take

    def recording(self, output):
        drafts[self.final_tokens] = self.canvas.sequence[self.offset + self.final_tokens :][:length].tolist()
        take(self, output)

    with Engine(tmp_path, drafter_path=drafter, device="cpu") as engine:
        check_lossless(engine, [{}, {"temperature": 1.0}, {"guided_json": SCHEMA}] * 2, PROMPTS)
        monkeypatch.setattr(DraftVerify, "_take", recording)
        result = engine.generate(Raw(prompt), max_tokens=12)
    assert (result.stats["algorithm"], result.token_ids) == ("self_speculation", expected) and len(drafts) > 3
    for written in drafts.keys() - {0}:
        *context, seed = prompt + expected[:written]
        with model.disable_adapter():
            cache = model(torch.tensor([context]), use_cache=True).past_key_values
        block, sees_all = (
            torch.tensor([[seed] + [mask] * (length - 1)]),
            torch.zeros(1, 1, length, len(context) + length),
        )
        assert model(block, sees_all, past_key_values=cache).logits[0].argmax(-1).tolist() == drafts[written]
