"""Judging whole answers, tries, `best_of`, and steps that remask more than two tokens."""

import pytest
import torch
from acdir_server.networks.critic.inputs import AnswerVerdict

from acdir_server import Engine
from acdir_server.decoding.retry import Retry
from acdir_server.errors import RequestError
from acdir_server.jobs import Delta, Step
from acdir_server.planner import Raw
from tests.engine.naive import canvases, uncached_logits
from tests.engine.scripted import TWO, Say, Scripted, remask
from tests.engine.strategies import job_of
from tests.tiny import EOT, MASK

PROMPT = [10, 20, 30, 40, 50]
CANVAS = {"gen_length": 12, "block_length": 4, "block_steps": 2, "ignore_eos": True, "trace": True, "seed": 1}
CANVAS |= {"unmask_policy": "confidence"}


class Judge(Scripted):
    """`scores` are those of the answers in the order in which it meets them. Without any, the tokens decide."""

    judges_answers = True

    def begin(self, *scores, script=lambda seen: None, retry=None):
        self.play(script)
        self.scores, self.answers, self.retry = list(scores), [], retry or Retry()

    def judge_answer(self, window):
        visible, scores = window.visible, []
        for index, count in enumerate(visible.present.sum(-1).tolist()):
            tokens = window.tokens[index, :count].tolist()
            self.answers.append((tokens, visible.probability[index, :count].tolist()))
            scores.append(self.scores.pop(0) if self.scores else (sum(tokens) % 97 + 1) / 200)
        return AnswerVerdict(torch.tensor(scores).logit(), 50.0 * torch.from_numpy(window.positions))


@pytest.fixture(scope="module", params=["llada", "sdar"])
def judged(request, family_checkpoint):
    with Engine(family_checkpoint(request.param), rules={"judge": Judge()}, device="cpu") as engine:
        yield engine


@pytest.fixture
def judge(judged):
    judged.models.rules["judge"].begin()
    return judged.models.rules["judge"]


def run(engine, **settings):
    return engine.generate(Raw(PROMPT), **CANVAS | {"remask_method": "judge"} | settings)


def test_judging_changes_no_token_and_sees_the_exact_probabilities(judged, judge):
    for mode in judged.config.card.fast_modes:
        judge.begin(0.25)
        result, plain = run(judged, fast_mode=mode), run(judged, fast_mode=mode, remask_method="actor_only")
        assert result.canvas_ids == plain.canvas_ids
        assert (result.stats["answer_score"], plain.stats["answer_score"]) == (pytest.approx(0.25), None)
        # The closing check, and under an approximation a pass for the judge.
        assert result.stats["forward_passes"] - plain.stats["forward_passes"] == (1 if mode == "full_window" else 2)
        ((tokens, probabilities),) = judge.answers
        exact = uncached_logits(judged, PROMPT + result.canvas_ids, 4)[len(PROMPT) :].softmax(-1)
        assert tokens == result.token_ids
        assert probabilities == pytest.approx(exact[range(12), tokens].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("scores", "tries", "kept"), [((0.9,), 1, 0), ((0.1, 0.3, 0.8), 3, 2), ((0.1, 0.4, 0.2, 0.3), 4, 1)]
)
def test_tries_go_on_until_one_is_accepted_and_the_best_is_returned(judged, judge, scores, tries, kept):
    judge.begin(*scores)
    events = list(judged.stream(Raw(PROMPT), **CANVAS, remask_method="judge", max_tries=4, top_logprobs=0))
    result, answers = events[-1], [tuple(tokens) for tokens, _ in judge.answers]
    assert (result.stats["tries"], result.stats["kept_try"], result.trace[-1]["kept_try"]) == (tries, kept, kept)
    assert result.stats["answer_score"] == pytest.approx(scores[kept])
    assert len(set(answers)) == tries
    assert result.token_ids == result.canvas_ids[:12] == [each.token_id for each in result.logprobs] == [*answers[kept]]
    assert result.stats["forward_passes"] == len(result.trace)
    assert [type(event) for event in events[:-1]] == [Step] * len(result.trace) + [Delta]
    assert events[-2].text == result.text
    assert [tuple(canvas[:12]) for record, canvas in canvases(result) if "answer_score" in record] == answers


@pytest.mark.parametrize("masked_share", [0.01, 0.5])
def test_a_partial_retry_keeps_what_the_judge_trusts(judged, judge, masked_share):
    for mode in judged.config.card.fast_modes:
        judge.begin(0.1, 0.9, retry=Retry(masked_share=masked_share))
        result, kept = run(judged, max_tries=2, fast_mode=mode), 11 if masked_share < 0.1 else 6
        (first, _), (second, probabilities) = judge.answers
        assert first[:kept] == second[:kept] and MASK not in result.canvas_ids
        assert min(each["position"] for step in result.trace if step["try"] for each in step["commits"]) == kept
        exact = uncached_logits(judged, PROMPT + result.canvas_ids, 4)[len(PROMPT) :].softmax(-1)
        assert probabilities == pytest.approx(exact[range(12), second].tolist(), abs=1e-3)


def test_an_answer_is_judged_only_once_its_closing_check_has_let_it_stand(judged, judge):
    passes = run(judged).stats["forward_passes"]
    judge.begin(0.1, 0.7, script=lambda seen: remask(11) if seen.number == passes - 1 else None)
    stats = run(judged, max_tries=3).stats
    assert (stats["remask_count"], stats["tries"], stats["answer_score"]) == (1, 1, pytest.approx(0.7))


def test_tries_repeat_from_their_seed_in_any_batch(judged, judge):
    settings = CANVAS | {"remask_method": "judge", "max_tries": 3, "ignore_eos": False, "logit_bias": {EOT: 7}}
    jobs = [job_of(judged, PROMPT, settings | {"seed": seed, "unmask_policy": "threshold"}) for seed in range(4)]
    together = [(result.canvas_ids, result.stats["forward_passes"]) for result in judged.run(jobs)]
    assert together == [(each.canvas_ids, each.stats["forward_passes"]) for job in jobs for each in judged.run([job])]
    assert len({passes for _, passes in together}) > 1


def test_best_of_returns_the_best_judged_candidates_even_when_greedy(judged, judge):
    results = judged.generate_many([Raw(PROMPT)], **CANVAS, remask_method="judge", best_of=5, n=2)
    scores = sorted(
        ((sum(tokens) % 97 + 1) / 200 for tokens in {tuple(each) for each, _ in judge.answers}), reverse=True
    )
    assert len(scores) == 5
    assert [result.stats["answer_score"] for result in results] == pytest.approx(scores[:2])
    assert run(judged, best_of=5).text == results[0].text


@pytest.mark.parametrize("request_", [{"max_tries": 2}, {"best_of": 2}])
def test_without_a_judge_both_are_refused(engine, request_):
    with pytest.raises(RequestError, match="need a critic that judges whole answers"):
        engine.generate("hi", remask_method="count_set", **request_)


@pytest.mark.parametrize(("most", "budget", "expected"), [(1, 0, 1), (2, 0, 2), (4, 0, 4), (9, 0, 5), (9, 3, 3)])
def test_a_count_of_two_takes_further_doubted_tokens_of_the_chosen_window(engine, mode, most, budget, expected):
    scores = dict.fromkeys(range(12), -1.0) | {1: 30, 5: 9, 4: 8, 9: 7, 7: 6, 11: 5}
    engine.models.rules["scripted"].play(lambda seen: Say(TWO, scores, (0.0, 9.0, 0.0)) if seen.number == 6 else None)
    request = {"max_remasks_per_step": most, "max_total_remask_per_sample": budget, "force_remask_window": 0}
    result = run(engine, remask_method="scripted", fast_mode=mode, trace_scores=True, **request)
    assert [each["position"] for each in result.trace[6]["remasks"]] == [5, 4, 9, 7, 11][:expected]
    assert {each["position"]: each["score"] for each in result.trace[6]["scores"]} == scores
    assert (result.stats["remask_count"], result.stats["count2_decisions"]) == (expected, expected > 1)
    assert MASK not in result.canvas_ids


def test_a_rule_without_heads_remasks_as_many_as_it_counts(engine):
    request = {"remask_method": "low_confidence", "remask_threshold": 1, "block_length": 12, "block_steps": 2}
    assert len(run(engine, **request, max_remasks_per_step=5).trace[1]["remasks"]) == 5
    assert len(run(engine, **request, max_remasks_per_step=9).trace[1]["remasks"]) == 6
