"""Where the options' texts are scored, `acc_norm` is the accuracy."""

import json

from acdir_server.metrics.item import Item

from acdir_server.evaluation.judge import score_likelihoods
from tests.evaluation.harness import predictions_of, summary_of, write_lines


def test_texts_are_compared_per_character_and_letters_as_they_are():
    texts = score_likelihoods([-2, -4], Item("1", [], ["B"], continuations=(" no", " certainly")))
    assert (texts.score, texts.extracted, texts.metrics) == (1, "B", {"acc_norm": 1, "acc": 0})
    letters = score_likelihoods([-2, -4], Item("1", [], ["B"], continuations=(" A", " B")))
    assert (letters.score, letters.extracted, letters.metrics) == (0, "A", {})


def test_a_matrix_compares_acc_norm_and_rescores_a_folder_that_led_with_acc(acdir, endpoint, tmp_path):
    def answer(body):  # The long option is never the likeliest. With guidance it is so per character.
        values = {" no": -2, " certainly": -4 if body["cfg_scale"] else -40}
        data = [
            {"index": index, "loglikelihood": values[each["continuation"]], "acdir": {"model": body["model"]}}
            for index, each in enumerate(body["items"])
        ]
        return 200, {"data": data}, {}

    endpoint.answer = answer
    write_lines("a.jsonl", [{"question": f"Q{n}?", "choices": ["no", "certainly"], "answer": "B"} for n in range(3)])
    (tmp_path / "m.toml").write_text(
        f'baseline = "plain"\n[defaults]\nurl = "{endpoint.url}"\n'
        '[tasks.a]\ndata = "a.jsonl"\nscorer = "likelihood"\nlikelihood_of = "text"\n'
        "[settings.plain]\n[settings.guided]\ncfg_scale = 0.5\n"
    )
    table = acdir("matrix", "m.toml", "--output", "out").out
    assert "acc, %" in table and "+100.0" in table
    (folder,) = (file.parent for file in tmp_path.glob("out/**/run.json") if "guided" in str(file))
    run, released = json.loads((folder / "run.json").read_text()), {"scorer_version": "3"}
    (folder / "run.json").write_text(json.dumps(run | {"problems": run["problems"] | released}))
    released |= {"correct": False, "score": 0.0, "extracted": "A", "metrics": {"acc_norm": 1.0}}
    write_lines(folder / "predictions.jsonl", [each | released for each in predictions_of(folder)])
    asked = len(endpoint.bodies)
    assert "+100.0" in acdir("matrix", "m.toml", "--output", "out").out and len(endpoint.bodies) == asked
    assert (summary_of(folder)["accuracy"], summary_of(folder)["metrics"]) == (1, {"acc_norm": 1, "acc": 0})
