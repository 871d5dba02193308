"""What RL trainers get back, under each of Nemotron's algorithms."""

import pytest

from acdir_server.errors import RequestError
from acdir_server.planner import Raw
from tests.token_ids import check_token_ids

PROMPT = Raw(list(range(10, 20)))
REQUEST = {"max_tokens": 8, "temperature": 0.7, "seed": 2, "ignore_eos": True}


@pytest.mark.parametrize("algorithm", ["autoregressive", "self_speculation", "diffusion"])
def test_ids_and_steps_follow_the_trace(engine, algorithm):
    request = REQUEST | {"algorithm": algorithm} | ({} if algorithm == "autoregressive" else {"block_length": 4})
    end = check_token_ids(engine, PROMPT, **request).token_ids[5]
    assert check_token_ids(engine, PROMPT, **request, stop_token_ids=[end]).token_ids[-1] == end


def test_self_speculation_has_the_autoregressive_processed_logprobs(engine):
    request = REQUEST | {"top_logprobs": 0, "top_k": 5, "logprobs_mode": "processed_logprobs"}
    plain, drafted = (
        [each.logprob for each in engine.generate(PROMPT, **request, algorithm=algorithm).logprobs]
        for algorithm in ("autoregressive", "self_speculation")
    )
    assert drafted == pytest.approx(plain, abs=1e-3)
    assert [each.logprob for each in engine.generate(PROMPT, **request | {"top_k": 1}).logprobs] == [0] * 8


def test_masks_are_refused(engine):
    with pytest.raises(RequestError, match="from left to right"):
        engine.loglikelihood([([10], [11], [[0]])])
