"""Each unmask policy against its definition, on logits from a plain forward pass."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from acdir_server.decoding.schedule import dream_shares
from acdir_server.decoding.unmask import select_commits
from acdir_server.errors import RequestError
from acdir_server.planner import Raw
from tests.engine.naive import canvases, uncached_logits
from tests.engine.strategies import job_of
from tests.tiny import EOS, EOT, MASK

PROMPT = [10, 20, 30, 40, 50]
CANVAS = {"gen_length": 16, "block_length": 8, "block_steps": 8, "ignore_eos": True, "trace": True}
POLICIES = ["confidence", "entropy", "margin", "sequential", "entropy_bounded"]


def expected_commits(policy, logits, share, bound):
    """Indices among the masks."""
    probabilities = logits.softmax(-1)
    entropy = -(probabilities * probabilities.log()).nansum(-1)
    first, second = probabilities.index_fill(1, torch.tensor([MASK]), 0).topk(2).values.T
    priority = {"confidence": first, "margin": first - second, "sequential": -torch.arange(len(first))}
    order = priority.get(policy, -entropy).argsort(descending=True, stable=True)
    if policy == "entropy_bounded":
        share = max(int((entropy[order].cumsum(0) < bound).sum()), 1)
    return sorted(order[:share].tolist())


def test_every_policy_commits_what_it_is_defined_to_also_in_one_batch(engine):
    jobs = [job_of(engine, PROMPT, CANVAS | {"unmask_policy": policy, "entropy_bound": 3}) for policy in POLICIES]
    results = engine.run(jobs)
    for policy, result in zip(POLICIES, results, strict=True):
        for record, canvas in canvases(result):
            masks = [at for at in range(8 * record["block"], 8 * record["block"] + 8) if canvas[at] == MASK]
            logits = uncached_logits(engine, PROMPT + canvas, 8)[len(PROMPT) :][masks]
            expected = expected_commits(policy, logits, 1, 3)
            assert [each["position"] for each in record["commits"]] == [masks[index] for index in expected], policy
    assert len({str(result.trace) for result in results}) == len(POLICIES)
    assert max(len(record["commits"]) for record in results[-1].trace) > 1


@pytest.mark.parametrize("policy", POLICIES)
def test_end_tokens_can_be_postponed_under_every_ranking(engine, policy):
    settings = CANVAS | {"unmask_policy": policy, "logit_bias": {EOS: 9}, "entropy_bound": 0}
    result = engine.generate(Raw(PROMPT), **settings, confidence_eos_eot_inf=True)
    postponed = 0
    for record, canvas in canvases(result):
        masks = [at for at in range(8 * record["block"], 8 * record["block"] + 8) if canvas[at] == MASK]
        logits = uncached_logits(engine, PROMPT + canvas, 8)[len(PROMPT) :][masks]
        logits[:, EOS] += 9
        is_end = [token in (EOS, EOT) for token in logits.index_fill(1, torch.tensor([MASK]), -1e9).argmax(-1)]
        assert (record["commits"][0]["token_id"] in (EOS, EOT)) == all(is_end)
        postponed += any(is_end) and not all(is_end)
    assert postponed


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(width=32, allow_nan=False)), min_size=1), st.integers(0, 3))
def test_priorities_of_either_sign_are_ranked_by_value(rows, share):
    rows = sorted(rows, key=lambda row: row[0])
    groups, priorities = zip(*rows, strict=True)
    in_share = torch.tensor([index - groups.index(group) < share for index, group in enumerate(groups)])
    committed = select_commits(torch.tensor(priorities), torch.tensor(groups) << 32, in_share)
    for group in set(groups):
        members = [index for index in range(len(rows)) if groups[index] == group]
        best = sorted(members, key=lambda index: -priorities[index])[:share]
        assert [index for index in members if committed[index]] == sorted(best)


def test_an_unknown_policy_is_refused_with_the_known_ones(engine):
    with pytest.raises(RequestError, match=r"'entropie' is unknown.*entropy, entropy_bounded"):
        engine.generate("hi", unmask_policy="entropie")


def test_dreams_shares_are_the_official_ones(shared):
    for case in json.loads((shared / "dream" / "golden.json").read_text())["schedules"]:
        assert dream_shares(case["gen_length"], case["steps"]) == tuple(filter(None, case["commits"]))


@given(st.integers(1, 1300), st.integers(1, 300))
def test_dreams_shares_follow_torchs_rounding(masks, steps):
    times, expected, left = torch.linspace(1, 1e-3, steps + 1), [], masks
    for step in range(steps):
        expected.append(
            left if step == steps - 1 else int(torch.tensor(left) / 1 * (1 - times[step + 1] / times[step]))
        )
        left -= expected[-1]
    assert dream_shares(masks, steps) == tuple(filter(None, expected))
