"""Judging answers that were written elsewhere, by replaying them."""

import numpy as np
import pytest
import torch
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.inputs import AnswerVerdict
from acdir_server.networks.critic.store import random_critic, save_critic

from acdir_server import Engine
from acdir_server.decoding.algorithms.base import StepOutput
from acdir_server.decoding.remask import Rule
from acdir_server.engine.loading.methods import build_algorithm
from acdir_server.errors import RequestError
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.naive import canvases, uncached_logits
from tests.tiny import CONFIG, EOS, EOT, MASK

PROMPT = Raw([10, 20, 30, 40, 50])
ANSWER = list(range(60, 69))
CANVAS = {"gen_length": 12, "block_length": 4}


class Recording(Rule):
    """Scores every answer 0.25, and gives token i the log-odds i of being wrong."""

    judges_answers = True

    def judge(self, window):
        raise AssertionError("A replay has no checks.")

    def judge_answer(self, window):
        self.window = window
        scores = torch.full((len(window.jobs),), 0.25)
        return AnswerVerdict(scores.logit(), torch.from_numpy(window.positions).float())


@pytest.fixture(scope="module", params=["llada", "dream", "sdar", "llada2"])
def judged(request, family_checkpoint):
    options = {"remask_method": "recording", "device": "cpu", "max_batch_tokens": 32, "max_batch_size": 8}
    with Engine(family_checkpoint(request.param), rules={"recording": Recording()}, **options) as engine:
        yield engine


@pytest.fixture(scope="module")
def critic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("critic")
    save_critic(random_critic(CriticConfig(actor_fit(CONFIG.card), width=16, heads=2, answer_layers=1)), folder)
    return folder


@pytest.fixture(scope="module")
def engine(checkpoint, critic):
    with Engine(checkpoint, critic_ckpt_path=critic, remask_method="actor_only", device="cpu") as engine:
        yield engine


def jobs_of(engine, answers, prompt=PROMPT, **settings):
    return engine.planner.judging_jobs(prompt, answers, RequestSettings(**settings))


def replayed(engine, answer, prompt=PROMPT, **settings):
    return engine.run(jobs_of(engine, [answer], prompt, trace=True, **settings))[0]


def test_a_replay_commits_the_likeliest_given_token_with_its_plain_probability(judged):
    prompt = list(range(10, 51))  # A block-causal model prefills it in chunks.
    result = replayed(judged, ANSWER, Raw(prompt), **CANVAS)
    given, lead = [*ANSWER, EOT, EOS, EOS, EOS, EOS, EOS], result.trace[0]["canvas"].get("block_offset", 0)
    at_commit = {}
    for record, canvas in list(canvases(result))[:-1]:
        logprobs = uncached_logits(judged, prompt + canvas, 4)[len(prompt) :].log_softmax(-1)
        masks = [at for at, token in enumerate(canvas) if token == MASK and (at + lead) // 4 == record["block"]]
        likeliest = max(masks, key=lambda at: logprobs[at, given[at]])
        (commit,) = record["commits"]
        assert (commit["position"], commit["token_id"]) == (likeliest, given[likeliest])
        assert np.log(commit["confidence"]) == pytest.approx(logprobs[likeliest, given[likeliest]].item(), abs=1e-2)
        at_commit[likeliest] = commit["confidence"]
    window = judged.models.rules["recording"].window
    assert window.tokens[0].tolist() == [*ANSWER, EOT]
    assert window.visible.commit_probability[0].tolist() == pytest.approx([at_commit[at] for at in range(10)], 1e-5, 0)
    assert result.trace[-1]["answer_score"] == result.stats["answer_score"] == pytest.approx(0.25)


def test_the_judge_reads_exact_probabilities_in_every_cache_mode(judged):
    for mode in judged.config.card.fast_modes:
        result = replayed(judged, ANSWER, fast_mode=mode, **CANVAS)
        exact = uncached_logits(judged, PROMPT.prompt + result.canvas_ids, 4)[5:].softmax(-1)
        shown = judged.models.rules["recording"].window.visible.probability[0]
        assert result.token_ids == ANSWER
        assert shown.log().tolist() == pytest.approx(exact[range(10), [*ANSWER, EOT]].log().tolist(), abs=1e-2)


def test_scores_are_probabilities_of_being_right_and_an_empty_answer_has_one(judged):
    text, empty = judged.judge("Hi", ["a b", ""], **CANVAS)
    assert [each.token for each in text.tokens] == ["a", " ", "b"]
    assert [each.score for each in text.tokens] == pytest.approx([0.5, 0.2689, 0.1192], abs=1e-4)
    assert (text.answer_score, empty.answer_score, empty.tokens) == (pytest.approx(0.25), pytest.approx(0.25), ())


def test_the_canvas_is_a_generations_or_grows_by_whole_blocks(judged):
    is_causal = judged.config.card.block_causal
    lengths = [job.settings.gen_length for job in jobs_of(judged, ["", "a" * 11, "a" * 12], **CANVAS)]
    assert lengths == [12, 12, 15 if is_causal else 16]
    (generation,) = judged.planner.jobs([PROMPT], RequestSettings(block_length=4))
    (job,) = jobs_of(judged, ["abc"], block_length=4)
    assert job.prompt == generation.prompt
    assert job.settings.gen_length == (7 if is_causal else generation.settings.gen_length)
    assert jobs_of(judged, ["a" * 506], **CANVAS)[0].settings.gen_length == 507
    with pytest.raises(RequestError, match="room for 507, and answer 1 takes 508"):
        jobs_of(judged, ["a", "a" * 507], **CANVAS)


def test_one_block_over_the_canvas_grows_with_it_and_takes_few_passes(engine):
    result = replayed(engine, list(range(100)), gen_length=8, block_length=0)
    assert (result.job.settings.gen_length, result.job.settings.block_length) == (128, 128)
    assert result.token_ids == list(range(100))
    assert [len(record["commits"]) for record in result.trace[:10]] == [1] * 8 + [16] * 2
    assert result.stats["forward_passes"] <= 17


def test_confident_tokens_share_a_pass_and_no_probability_is_0(engine):
    (job,) = jobs_of(engine, [ANSWER], **CANVAS)
    replay = build_algorithm(engine.config, engine.models.rules, job, 256, 512)
    steps = ([-0.001, -np.inf, -0.005, -900.0], [-np.inf, -900.0], [-np.inf])
    changes = [replay.update(StepOutput(asked_logprobs=logprobs)) for logprobs in steps]
    assert [[commit.position for commit in change.commits] for change in changes] == [[0, 2], [3], [1]]
    assert replay.canvas.commit_probability[:4].min() > 0


def test_the_servers_decoding_defaults_do_not_apply(engine, checkpoint, critic):
    defaults = {"max_tries": 6, "temperature": 1.5, "cfg_scale": 1.0, "unmask_policy": "random", "speculate": 2}
    defaults |= {"logits_eos_inf": True, "remask_method": "random", "remask_rate": 1.0, "tokens_per_step": 4}
    defaults |= {"summary_truncate_repetition": True, "confidence_threshold": 0.0}
    with Engine(checkpoint, critic_ckpt_path=critic, device="cpu", **defaults, **CANVAS) as other:
        result = replayed(other, ANSWER)
    assert result.trace == replayed(engine, ANSWER, **CANVAS).trace
    assert (result.stats["remask_method"], result.stats["tries"], result.stats["remask_count"]) == ("count_set", 1, 0)


def test_the_spelling_of_a_special_token_stays_text(engine):
    text = "a<|mdm_mask|><|eot_id|><|endoftext|>b"
    (answer,) = engine.judge("Hi", [text], gen_length=40, block_length=0)
    assert [each.token for each in answer.tokens] == list(text)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"answers": "abc"}, "list of one or more answers"),
        ({"answers": []}, "list of one or more answers"),
        ({"answers": ["a", [264]]}, "Answer 1 is neither text nor token ids from 0 to 263"),
        ({"answers": [None]}, "Answer 0 is neither"),
        ({"answers": [[1, MASK]]}, "holds the mask or end token 257"),
        ({"answers": [[1, EOS]]}, "holds the mask or end token 256"),
        ({"temperature": 0.5}, "temperature does not apply"),
        ({"n": 2}, "n does not apply"),
        ({"trace": True}, "returns no trace"),
        ({"remask_method": "other"}, "'other' is unknown"),
        ({"prompt": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}, "whole answers"),
    ],
)
def test_bad_input_is_refused(engine, arguments, problem):
    with pytest.raises(RequestError, match=problem):
        engine.judge(**{"prompt": "Hi", "answers": ["a"]} | arguments)


def test_judging_needs_a_judge(checkpoint):
    with Engine(checkpoint, device="cpu") as plain, pytest.raises(RequestError, match="train-critic"):
        plain.judge("Hi", ["a"])
