"""What RL trainers get back from DiffusionGemma."""

import pytest

from acdir_server.errors import RequestError
from acdir_server.planner import Raw
from tests.token_ids import check_token_ids

PROMPT = Raw(list(range(10, 20)))


@pytest.mark.parametrize("tries", [1, 2])
def test_ids_and_steps_follow_the_trace(engine, tries):
    request = {"max_tokens": engine.config.card.canvas_length + 3, "max_denoising_steps": 3, "seed": 1}
    end = check_token_ids(engine, PROMPT, **request, max_tries=tries, ignore_eos=True).token_ids[2]
    assert check_token_ids(engine, PROMPT, **request, logit_bias={end: 100}, stop_token_ids=[end]).token_ids == [end]


def test_processed_logprobs_are_refused(engine):
    with pytest.raises(RequestError, match="logprobs_mode"):
        engine.generate(PROMPT, top_logprobs=0, logprobs_mode="processed_logprobs")
