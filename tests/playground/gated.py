"""A tiny critic with a gate and a judge, which stores settings that use both and remask nothing."""

from tests.api.harness import tiny_flags

STORED = {
    **{"remask_method": "actor_only", "unmask_policy": "critic", "confidence_threshold": 0.7},
    **{"max_tries": 6, "retry": "backtrack"},
}


def gated_flags(folder, **settings):
    critic = {"judge_layers": 1, "gate_layers": 1, "accept_score": 1.0, "settings": STORED | settings}
    return tiny_flags(folder, critic_config=critic)


def goes_back_to_an_earlier_try(trace):
    return any("restored_from_pass" in commit for step in trace for commit in step["commits"])


def canvases(trace):
    """Yield the tokens by position after each pass, replayed as docs/reference/api.md says. A remask keeps its text."""
    tokens = {}
    for step in trace:
        tokens = tokens | {commit["position"]: commit["token"] for commit in step["commits"]}
        yield tokens
        tokens = {position: token for position, token in tokens.items() if position not in step.get("reopened", ())}
