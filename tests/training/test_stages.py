"""What the token network learns from, and the problems that training reads."""

import json

import pytest
import torch
from acdir_server.metrics.datafile import Item, ask
from acdir_server.networks.critic.store import load_critic

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.evaluation.options import TaskOptions
from acdir_server.evaluation.tasks import build_task
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.training.mistakes import Examples, MistakeMaker, supervised_loss
from acdir_server.training.optimizer import Optimizer
from acdir_server.training.probe import Probe
from acdir_server.training.problem_sets import ProblemSets, written_solution
from acdir_server.training.recipes import CriticData
from acdir_server.training.trajectories import NEVER, Trajectories
from tests.training.test_critic import visible_set

QUESTION = "Tom has 12 apples. He buys 7 more. How many apples does he have now?"


def test_the_probe_sees_what_serving_saw(demo):
    result = demo.generate(QUESTION, gen_length=32, remask_method="actor_only", trace=True)
    course = Trajectories.of([(Item("0", ask(QUESTION), ["19"]), result, True)], demo.config, 0)
    now = course.commit_pass == 3
    canvas = course.tokens.masked_fill(course.commit_pass >= 3, demo.config.special.mask)
    opinion = Probe(demo)(course.prompt, canvas, now, course.tokens)
    assert now.sum() == 2 and torch.equal(opinion.choice[now], course.tokens[now])
    torch.testing.assert_close(opinion.asked_probability[now], course.probability[now], atol=1e-4, rtol=0)


def test_a_wrong_sum_is_labelled_and_another_phrasing_is_not(demo):
    """The reference of a wrong rollout is a course too, so it can carry both into the labels."""
    result = demo.generate(QUESTION, gen_length=32, remask_method="actor_only", trace=True)
    item = Item("0", ask(QUESTION), ["19"], "Adding up, we get 12 + 7 = 14. The answer is 19.")
    course = Trajectories.of([(item, result, False)], demo.config, 0)[torch.tensor([1])]
    canvas = course.tokens.masked_fill(course.commit_pass == NEVER, demo.config.special.mask)
    texts = [demo.config.tokenizer.decode([token]) for token in canvas[0].tolist()]
    suspects = torch.tensor([[text in ("Adding", "4") for text in texts]])
    labels = MistakeMaker(Probe(demo), 32, 0)._rejection(course.prompt, canvas, suspects, torch.ones(1, 32))
    assert labels[0, texts.index("4")] > 0.9 and labels.sum() < 1.05


def test_supervised_steps_teach_all_three_heads(actor):
    critic, seen = load_critic(actor / "critic"), visible_set(128, 4)
    labels = (seen.probability < 0.2).float()
    optimizer = Optimizer(critic, [critic.from_hidden.weight])
    for _ in range(60):
        supervised_loss(critic(seen), Examples(seen, labels)).backward()
        optimizer.step(0.02)
    scores, counts, windows = critic(seen)
    assert ((scores > 0) == labels).float().mean() > 0.95
    assert (counts.argmax(-1) == labels.sum(1).clamp(max=2)).float().mean() > 0.9
    assert (windows.argmax(-1) >= (seen.distance * labels).amax(1)).float().mean() > 0.9


def test_no_validation_question_is_trained_on(actor, data):
    with Engine(actor, gen_length=8, device="cpu") as engine:
        sets = ProblemSets(CriticData(data=str(data)), engine.planner)
    held_out, trained = ({item.question for item in items} for items in (sets.validation, sets.training(0, 27)))
    assert (len(held_out), len(trained), len(held_out | trained)) == (3, 27, 30)
    assert sets.training(20, 20)[:7] == sets.training(0, 27)[20:]


@pytest.mark.parametrize(
    "wording", [{}, {"task": "gsm8k"}, {"instruction": "Be brief.", "num_fewshot": 1, "scorer": "exact"}]
)
def test_training_puts_and_scores_a_problem_as_eval_does(actor, data, wording):
    given = {"data": str(data), **wording, **({"fewshot_data": str(data)} if "num_fewshot" in wording else {})}
    sets = ProblemSets(CriticData(**given), Planner(EngineConfig(EngineOptions(ckpt_path=actor, gen_length=8))))
    task = build_task(TaskOptions(**given), seed=0)
    assert sorted([*sets.validation, *sets.training(0, 27)], key=lambda item: int(item.id)) == task.items
    assert sets.judge.name == task.scorer


def test_gsm8k_marks_are_left_out_of_a_reference():
    item = Item("0", ask("?"), ["5"], "2+3=<<2+3=5>>5 pens\n#### 5")
    assert written_solution(item) == "2+3=5 pens\nThe answer is 5."


def problem_sets(actor, path, rows, **options):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    planner = Planner(EngineConfig(EngineOptions(ckpt_path=actor, gen_length=8)))
    return ProblemSets(CriticData(data=str(path), **options), planner)


@pytest.mark.parametrize(
    ("fields", "options", "has_references"),
    [
        ({"id": 7}, {}, False),
        ({"answer": ""}, {}, False),
        ({"choices": ["x", "y"]}, {}, False),
        ({"answer": 3}, {"answer_field": "none"}, False),
        ({"answer": 3}, {}, True),
    ],
)
def test_a_file_may_hold_only_questions(actor, tmp_path, fields, options, has_references):
    sets = problem_sets(actor, tmp_path / "q.jsonl", [{"question": f"{n}?", **fields} for n in range(4)], **options)
    assert sets.has_references == has_references and len(sets.unanswered()) == (0 if has_references else 4)
    assert ("B. y" in sets.validation[0].question) == ("choices" in fields)


def test_an_answer_under_an_unknown_name_is_not_passed_over(actor, tmp_path):
    with pytest.raises(ValueError, match=r"with --answer_field.* --answer_field none"):
        problem_sets(actor, tmp_path / "q.jsonl", [{"question": f"{n}?", "sum": n} for n in range(4)])


@pytest.mark.parametrize(
    ("options", "accepts_other_wording"), [({}, False), ({"scorer": "number"}, True), ({"task": "gsm8k"}, True)]
)
def test_careful_answers_stand_in_for_references(actor, tmp_path, options, accepts_other_wording):
    sets = problem_sets(actor, tmp_path / "q.jsonl", [{"question": f"{n}?"} for n in range(4)], **options)
    sets.take_as_references([careful := "So 2 + 3 = <<2+3=5>>5\n#### 5"] * 4)
    sets.add_references(["It is 6."])
    held_out, trained = sets.validation[0], sets.training(0, 1)[0]
    assert not sets.unanswered() and sets.is_right(trained, careful) and written_solution(trained) == careful
    assert sets.is_right(trained, "The answer is 5.") == accepts_other_wording
    assert sets.is_right(held_out, "It is 6.") and not sets.is_right(trained, "It is 6.")
