"""A researcher's folder: a rule that imports its neighbour, and a policy. Each has an option."""

from tests.api.harness import text_of

FILES = {
    "limits.py": "DEFAULT = 0.0\n",
    "My-Rule.py": """
from limits import DEFAULT
from pydantic import BaseModel, Field

from acdir_server.decoding.remask import Rule, certain_verdict


class Options(BaseModel):
    below: float = Field(DEFAULT, le=2)


class Doubter(Rule):
    def judge(self, window):
        doubtful = window.allowed & (window.visible.probability < window.options.below)
        return certain_verdict(window.entropy, doubtful.sum(-1))


def build(critic):
    return Doubter()
""",
    "backwards.py": """
from acdir_server.decoding.policy import Policy


class Backwards(Policy):
    def priority(self, candidates):
        return candidates.position.float()


policy = Backwards()
""",
    "at_once.py": """
from acdir_server.decoding.sampler import Predict


def decode(canvas):
    canvas.commit((yield Predict(range(4))))
""",
}


def write_plugins(folder):
    """The flags that load them from that folder: as files, and one as a module."""
    folder.mkdir(exist_ok=True)
    for name, source in FILES.items():
        (folder / name).write_text(source)
    return ["--plugins", "My-Rule.py", "backwards", "at_once.py"]


def assert_plugins_work(choice):
    """`choice` sends a chat request with these fields, and returns its first choice."""
    fields = {"gen_length": 4, "block_steps": 32, "ignore_eos": True, "trace": True}
    backwards = choice(**fields, unmask_policy="backwards", remask_method="actor_only")["acdir"]
    assert [commit["position"] for step in backwards["trace"] for commit in step["commits"]] == [3, 2, 1, 0]
    assert set(backwards["plugins"]) == {"my_rule", "backwards", "at_once"}
    sampled = choice(**fields, algorithm="at_once")["acdir"]
    assert (sampled["algorithm"], sampled["forward_passes"], sampled["completion_tokens"]) == ("at_once", 1, 4)
    calm, eager = (choice(**fields, remask_method="My-Rule", plugin_options=each) for each in ({}, {"below": 2}))
    assert calm["acdir"]["remask_count"] == 0 < eager["acdir"]["remask_count"] and text_of(calm)
    assert (calm["acdir"]["plugin_options"], eager["acdir"]["plugin_options"]) == ({"below": 0}, {"below": 2})
