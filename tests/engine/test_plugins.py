"""A researcher's own rules and policies, from files."""

from pathlib import Path

import pytest
import torch

from acdir_server import Engine
from acdir_server.errors import GenerationError, RequestError, UsageError
from acdir_server.planner import Raw
from tests.engine.naive import canvases, uncached_logits
from tests.engine.scripted import Scripted
from tests.engine.strategies import job_of
from tests.tiny import MASK

EXAMPLES = [
    Path(__file__).parents[2] / "examples" / "plugins" / name for name in ("second_thoughts.py", "leaning_left.py")
]
PROMPT = [10, 20, 30]
CANVAS = {"gen_length": 8, "block_length": 8, "block_steps": 8, "ignore_eos": True, "trace": True}
FAULTY = """
from acdir_server.decoding.policy import Policy

class Faulty(Policy):
    def priority(self, candidates):
        return {priority}

    def share(self, scheduled, card):
        return 0

policy = Faulty()
"""


@pytest.fixture(scope="module")
def extended(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "Raises.py").write_text(FAULTY.format(priority="1 / 0"))
    (folder / "not-a-number.py").write_text(FAULTY.format(priority="candidates.entropy * float('nan')"))
    plugins = [*EXAMPLES, *folder.iterdir()]
    with Engine(checkpoint, plugins=plugins, plugin_options='{"slope": 5}', device="cpu") as engine:
        yield engine


def order(result):
    return [each["position"] for step in result.trace for each in step["commits"]]


def test_each_request_of_a_batch_has_its_own_options_and_its_row_tells_them(extended):
    requests = [{"unmask_policy": "Leaning-Left"}, {"unmask_policy": "leaning_left", "plugin_options": {"slope": 0}}]
    requests += [{"unmask_policy": "margin"}, {"unmask_policy": "leaning_left", "remask_method": "second_thoughts"}]
    steep, flat, margin, both = extended.run([job_of(extended, PROMPT, CANVAS | each) for each in requests])
    assert order(steep) == list(range(8)) != order(flat) == order(margin)
    options = [result.stats["plugin_options"] for result in (steep, flat, margin, both)]
    assert options == [{"slope": 5}, {"slope": 0}, {}, {"slope": 5, "max_entropy": 1}]


def test_the_example_rule_follows_its_option(extended):
    def remasks(limit):
        request = CANVAS | {"remask_method": "second_thoughts", "plugin_options": {"max_entropy": limit}}
        return extended.generate(Raw(PROMPT), **request, logit_bias={65: 30}).stats["remask_count"]

    assert (remasks(0), remasks(1)) == (16, 0)


def test_a_rule_sees_the_entropy_and_the_runner_up(checkpoint):
    class Watcher(Scripted):
        def judge(self, window):
            count = int(window.visible.present.sum())
            shown[window.passes[0]] = [
                each[0, :count] for each in (window.entropy, window.runner_up, window.runner_up_probability)
            ]
            return super().judge(window)

    shown = {}
    with Engine(checkpoint, rules={"My-Rule": Watcher()}, remask_method="My-Rule", device="cpu") as engine:
        for record, canvas in list(canvases(engine.generate(Raw(PROMPT), **CANVAS)))[1:]:
            rows = uncached_logits(engine, PROMPT + canvas, 8)[3:][torch.tensor(canvas) != MASK].softmax(-1)
            second = rows.index_fill(1, torch.tensor([MASK]), 0).topk(2)
            expected = [-(rows * rows.log()).nansum(-1), second.indices[:, 1], second.values[:, 1]]
            torch.testing.assert_close(shown[record["pass"]], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ({"unmask_policy": "leaning_left", "plugin_options": {"slope": -1}}, "leaning_left: slope: .* greater"),
        ({"unmask_policy": "leaning_left", "plugin_options": {"slop": 1}}, "takes 'slop'. Use slope"),
        ({"plugin_options": {"slope": 1}}, "no plug-in in use"),
        ({"unmask_policy": "../plugins/leaning_left.py"}, "is unknown"),
        ({"remask_method": "leaning_left"}, "is unknown"),
    ],
)
def test_a_request_is_checked_by_the_plug_ins_that_it_names(extended, request_, reason):
    with pytest.raises(RequestError, match=reason):
        extended.generate("hi", **request_)


def test_a_faulty_policy_fails_alone_and_a_senseless_one_still_ends(extended):
    jobs = [job_of(extended, PROMPT, CANVAS | {"unmask_policy": name}) for name in ("margin", "raises", "not_a_number")]
    with pytest.raises(GenerationError, match="unmask policy raises raised ZeroDivisionError") as raised:
        extended.run(jobs)
    assert [result.status for result in raised.value.results] == ["ok", "failed", "ok"]
    assert order(raised.value.results[2]) == list(range(8))


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("mine.py", "x = (", "does not load.*SyntaxError"),
        ("mine.py", "\nimport absent_module", r"mine.py:2 \(ModuleNotFoundError"),
        ("mine.py", "x = 1", "defines nothing to use"),
        ("mine.py", "policy = 3", "is no policy"),
        ("mine.py", "def build(critic): return 3", "returned no rule"),
        ("mine.py", "def build(): pass", r"build\(\) of the plug-in mine raised TypeError"),
        ("margin.py", "policy = 3", "name of a built-in policy"),
    ],
)
def test_a_broken_plug_in_stops_the_start_with_the_cause(checkpoint, tmp_path, name, text, reason):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=reason):
        Engine(checkpoint, plugins=tmp_path / name, device="cpu")


def test_a_flags_option_that_no_plug_in_takes_stops_the_start(checkpoint):
    with pytest.raises(UsageError, match="takes 'slop'"):
        Engine(checkpoint, plugins=EXAMPLES, plugin_options={"slop": 1}, device="cpu")
