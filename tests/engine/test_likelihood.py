"""The likelihood bound: the official values, a plain sum over all masks, and the estimator's honesty."""

import math
from itertools import combinations, groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.decoding.likelihood_masks import draw_strata, estimate
from acdir_server.errors import RequestError
from acdir_server.settings import ScoringSettings
from tests.engine.naive import uncached_logits
from tests.engine.strategies import job_of
from tests.golden import checkpoints, extract
from tests.tiny import EOS, MASK

CONTEXT = list(range(10, 32))
FAMILIES = ["llada", "dream", "sdar", "llada2"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def blocks_of(engine, continuation):
    size = engine.planner.defaults.block_length if engine.config.card.block_causal else 10**6
    return [list(own) for _, own in groupby(range(len(continuation)), lambda at: (len(CONTEXT) + at) // size)]


def logprobs(engine, continuation, block, masked, cfg_scale=0):
    shown = [MASK if at in masked else token for at, token in enumerate(continuation[: block[-1] + 1])]
    shown += [EOS] * engine.config.card.eos_after_continuation
    size = engine.planner.defaults.block_length
    own, unguided = (uncached_logits(engine, each + shown, size) for each in (CONTEXT, [MASK] * len(CONTEXT)))
    return (own + cfg_scale * (own - unguided))[len(CONTEXT) :].log_softmax(-1)


def plain_bound(engine, continuation, cfg_scale=0):
    return sum(
        logprobs(engine, continuation, block, masked, cfg_scale)[at, continuation[at]].item()
        / (count * math.comb(len(block), count))
        for block in blocks_of(engine, continuation)
        for count in range(1, len(block) + 1)
        for masked in combinations(block, count)
        for at in masked
    )


def official_request(case):
    request = {"samples": 255, "cfg_scale": case.get("cfg_scale", 0)}
    return request if case.get("add_bos", True) else request | {"add_special_tokens": False}


def bound_of_official_ids(engine, case, mask):
    """Return the bound by a plain sum over all masks, in the frame that the official estimator fed to the model."""
    context, continuation, total = case["context_ids"], case["continuation_ids"], 0
    for count in range(1, len(continuation) + 1):
        weight = 1 / (count * math.comb(len(continuation), count))
        for masked in combinations(range(len(continuation)), count):
            shown = [mask if at in masked else token for at, token in enumerate(continuation)]
            shown += case.get("suffix_ids", [])
            logits = uncached_logits(engine, context + shown, None)
            if cfg_scale := case.get("cfg_scale"):
                logits = logits + cfg_scale * (logits - uncached_logits(engine, [mask] * len(context) + shown, None))
            rows = logits[len(context) :].log_softmax(-1)
            total += weight * sum(rows[at, continuation[at]].item() for at in masked)
    return total


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_the_official_cases_follow_the_bound_in_the_official_frame(tmp_path, family):
    cases = [case for case in checkpoints.read_cases(f"{family}-likelihood") if len(case["continuation_ids"]) <= 3]
    assert len(cases) >= 3
    with Engine(checkpoints.write_checkpoint(tmp_path, family), device="cpu") as engine:
        for case in cases:
            (found,) = engine.loglikelihood([(case["context_ids"], case["continuation_ids"])], **official_request(case))
            expected = bound_of_official_ids(engine, case, checkpoints.FAMILIES[family].mask)
            assert (found.loglikelihood, found.std_error) == (pytest.approx(expected, abs=2e-3), 0), case["name"]


@pytest.mark.parametrize("device", DEVICES)
def test_is_greedy_holds_for_the_ids_that_the_official_check_wrote(tmp_path, device):
    cases = [case for case in checkpoints.read_cases("llada-likelihood") if case["greedy_ids"]]
    assert {case["greedy_ids"] == case["continuation_ids"] for case in cases} == {True, False}
    folder = checkpoints.write_checkpoint(tmp_path, "llada")
    with Engine(folder, device=device, actor_forward_dtype="float32") as engine:
        for case in cases:
            written, other = case["greedy_ids"], case["continuation_ids"]
            items = [(case["context_ids"], written), (case["context_ids"], other)]
            found = engine.loglikelihood(items, samples=1, cfg_scale=case["cfg_scale"], is_greedy=True)
            assert [each.is_greedy for each in found] == [True, other == written], case["name"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_the_official_values(shared, family, device):
    with Engine(shared / family / f"tiny-{family}", device=device, actor_forward_dtype="float32") as engine:
        for case in extract.full_likelihood_cases(shared, family):
            item = (case["context"], case["continuation"])
            request = official_request(case) | {"is_greedy": "is_greedy" in case}
            (job,) = engine.planner.scoring_jobs([item], ScoringSettings(**request))
            assert (list(job.prompt.ids), *map(list, job.scoring.continuations)) == (
                case["context_ids"],
                case["continuation_ids"],
            )
            (found,) = engine.loglikelihood([item], **request)
            assert found.loglikelihood == pytest.approx(case["bound"], abs=2e-3), case["name"]
            assert (found.std_error, found.is_greedy) == (0, case.get("is_greedy")), case["name"]


@pytest.mark.parametrize("cfg_scale", [0, 0.5])
@pytest.mark.parametrize("family", FAMILIES)
def test_short_continuations_are_exact_in_every_family(family_engine, family, cfg_scale):
    engine, continuations = family_engine(family), [[5], [5, 6, 7, 8], [5, 6, 9], [5]]
    found = engine.loglikelihood([(CONTEXT, each) for each in continuations], cfg_scale=cfg_scale)
    assert [(each.index, each.tokens, each.std_error) for each in found] == [(0, 1, 0), (1, 4, 0), (2, 3, 0), (3, 1, 0)]
    expected = [plain_bound(engine, each, cfg_scale) for each in continuations]
    assert [each.loglikelihood for each in found] == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_is_greedy_holds_for_what_a_greedy_run_writes_and_nothing_else(family_engine, family):
    engine, written = family_engine(family), [MASK] * 5
    for block in blocks_of(engine, written):
        while masks := [at for at in block if written[at] == MASK]:
            rows = logprobs(engine, written, block, masks)[masks]
            rows[:, MASK] = -math.inf
            best = rows.max(-1).values.argmax()
            written[masks[best]] = rows[best].argmax().item()
    found = engine.loglikelihood([(CONTEXT, written), (CONTEXT, [*written[:4], written[4] ^ 1])], is_greedy=True)
    assert [each.is_greedy for each in found] == [True, False]


@pytest.mark.parametrize("family", FAMILIES)
def test_four_options_of_one_token_take_one_pass(family_engine, family):
    engine = family_engine(family)
    jobs = engine.planner.scoring_jobs([("Answer:", each) for each in "ABCD"], ScoringSettings(is_greedy=True))
    (result,) = engine.run(jobs)
    assert [result.stats[key] for key in ("work", "forward_passes", "masked_views")] == ["loglikelihood", 1, 1]
    assert len({each.loglikelihood for each in result.likelihoods}) == 4


def test_an_estimate_repeats_from_its_seed_beside_any_other_work(engine):
    item, request = (CONTEXT, list(range(40, 52))), {"samples": 24, "seed": 3}
    (alone,) = engine.loglikelihood([item], **request)
    others = [job_of(engine, CONTEXT, {"gen_length": 8, "llada_fast_mode": "dual_cache"})]
    results = engine.run(others + engine.planner.scoring_jobs([(CONTEXT, [1, 2]), item], ScoringSettings(**request)))
    assert results[1].likelihoods[1].loglikelihood == pytest.approx(alone.loglikelihood, abs=1e-3)
    assert results[0].text == engine.run(others)[0].text
    assert alone.std_error > 0
    assert engine.loglikelihood([item], samples=24, seed=4)[0].loglikelihood != alone.loglikelihood


def made_up_sums(strata):
    """A token's log-probability depends on its place, and falls with the number of masks."""
    return [
        -(each.masks * (1 + np.arange(each.masks.shape[1]) % 3)).sum(1) * each.masks.sum(1) ** 0.5 for each in strata
    ]


@pytest.mark.parametrize(("blocks", "samples"), [([range(8)], 5), ([range(8)], 40), ([range(3), range(3, 9)], 12)])
def test_estimates_are_unbiased_and_know_their_error(blocks, samples):
    exact, no_error = estimate(every := draw_strata(blocks, 255, 0), made_up_sums(every))
    drawn = [draw_strata(blocks, samples, seed) for seed in range(400)]
    values, errors = np.array([estimate(strata, made_up_sums(strata)) for strata in drawn]).T
    assert no_error == 0 and abs(values.mean() - exact) < 3 * values.std() / 20
    assert np.sqrt((errors**2).mean()) == pytest.approx(values.std(), rel=0.15)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=3), st.integers(1, 300))
def test_masks_keep_to_the_samples_and_are_all_there_where_those_allow(sizes, samples):
    blocks = [range(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]
    strata, possible = draw_strata(blocks, samples, 1), sum(2**size - 1 for size in sizes)
    assert sum(len(each.masks) for each in strata) <= max(samples, 2 * len(sizes) * (len(sizes) > 1))
    assert sum(each.weight for each in strata) == pytest.approx(len(sizes))
    assert possible > samples or not any(each.unseen for each in strata)


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        ([], "Give a list"),
        ([("a", "")], "empty continuation"),
        ([("a", "b"), ("a",)], "Item 1 is no context"),
        ([{"context": [1], "continuation": [999]}], "ids from 0 to 263"),
        ([("a", [MASK])], "mask token"),
        ([("a" * 512, "b")], "maximum context length"),
    ],
)
def test_bad_items_are_refused_with_the_reason(engine, items, reason):
    with pytest.raises(RequestError, match=reason):
        engine.loglikelihood(items)
