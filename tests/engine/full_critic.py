"""A random critic with a judge and a gate, and requests that any family takes."""

from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import load_critic, random_critic, save_critic
from acdir_server.networks.loader.actor_config import read_actor_config
from hypothesis import Phase
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.decoding.rules.count_set import CountSet
from tests.engine.strategies import policies, remasking, schedules

FAMILIES = ["llada", "dream", "sdar", "llada2"]
MOSTLY_QUICK = [*FAMILIES[:3], *(pytest.param(name, marks=pytest.mark.slow) for name in ("llada2", "bert"))]
UNSHRUNK = [Phase.generate]  # Shrinking one of these failures takes minutes.
_extras = st.fixed_dictionaries(
    {
        "gen_length": st.integers(4, 14),
        "block_steps": st.integers(2, 6),
        "speculate": st.sampled_from([0, 3]),
        "min_tokens": st.sampled_from([0, 0, 3]),
        "max_total_remask_per_sample": st.sampled_from([2, 9]),
        "edit_threshold": st.sampled_from([0.3, 0.05, 1.0]),
        "max_edit_passes": st.just(2),
        "trace": st.just(True),
        "top_logprobs": st.sampled_from([None, 1]),
    }
)
_policies = policies | st.just({"unmask_policy": "critic"})
mixed_settings = st.builds(lambda a, b, c, d: a | b | c | d, schedules, remasking, _policies, _extras)


class Judged(NamedTuple):
    number: int  # Of the pass.
    tokens: list
    commit_probability: list
    gate_score: list


class Watched(CountSet):
    """Keeps what the judge and the gate saw. No answer is accepted, and `blames` replace the network's blame."""

    def begin(self, *blames):
        """Each of `blames` maps positions to log-probabilities, for one try. Without any, the tokens decide."""
        self.blames, self.accept_score, self.judged, self.gated = blames, 1.0, defaultdict(list), []

    def judge_answer(self, window):
        verdict, seen = super().judge_answer(window), window.visible
        blame = -torch.from_numpy((window.tokens * 7 + window.positions * 3) % 11).float() / 4
        for index, count in enumerate(seen.present.sum(-1).tolist()):
            own = self.judged[window.jobs[index]]
            if self.blames:
                given = self.blames[min(len(own), len(self.blames) - 1)]
                blame[index] = torch.tensor([given.get(at, -50.0) for at in window.positions[index].tolist()])
            rows = (window.tokens, seen.commit_probability, seen.gate_score)
            own.append(Judged(window.passes[index], *(row[index, :count].tolist() for row in rows)))
        return verdict._replace(logit=verdict.logit.clamp(max=0), blame=blame)

    def judge_candidates(self, block):
        log_odds = super().judge_candidates(block)
        self.gated.append((block, log_odds.sigmoid()))
        return log_odds


def write_full_critic(actor, folder, **changes):
    sizes = {"width": 16, "heads": 2, "layers": 1, "judge_layers": 1, "gate_layers": 1}
    save_critic(random_critic(CriticConfig(actor_fit(read_actor_config(actor).card), **sizes | changes)), folder)
    return folder


def load_with_full_critic(actor, folder, **options):
    rule = Watched(load_critic(write_full_critic(actor, folder)))
    rule.begin()
    options |= {"critic_ckpt_path": folder, "remask_method": "actor_only", "device": "cpu"}
    return Engine(actor, rules={"count_set": rule}, **options)


def fitted(engine, request):
    """Return the request without the settings that the engine's family refuses."""
    card, request = engine.config.card, dict(request)
    mode = request.get("llada_fast_mode", "full_window")
    if mode not in card.fast_modes or (mode.endswith("_cache") and not card.supports_cache):
        del request["llada_fast_mode"]
    if not card.edits:
        request.pop("edit_threshold", None)
    return request
