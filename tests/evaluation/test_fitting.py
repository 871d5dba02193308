"""Problems that are too long for the context, and the scorer that suits a model: in process and at a server."""

import json
import shutil

import pytest

from acdir_server import Engine
from acdir_server.client import RefusalError
from acdir_server.evaluation.default_scorer import is_named_base
from acdir_server.harnesses.remote import RemoteModel
from tests.api.harness import Server
from tests.evaluation.harness import predictions_of, question_of, refusal, reply, summary_of, write_lines

CONTEXT, CANVAS = 96, 8  # A byte is a token, and the template adds one to each turn.
CHOICES = [{"question": "Why?", "choices": ["w", "x"], "answer": "B"}]


@pytest.fixture(scope="module")
def dream(family_checkpoint, tmp_path_factory):
    """A Dream whose default canvas is short. It is the family that adds tokens around a likelihood's text."""
    folder = shutil.copytree(family_checkpoint("dream"), tmp_path_factory.mktemp("models") / "tiny-instruct")
    (folder / "generation_config.json").write_text(json.dumps({"acdir": {"gen_length": CANVAS, "block_length": 4}}))
    return ["--ckpt_path", folder, "--max_model_len", CONTEXT, "--device", "cpu"]


@pytest.fixture(scope="module")
def server(dream, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), *dream) as running:
        yield running


@pytest.fixture(params=["in process", pytest.param("served", marks=pytest.mark.slow)])
def model(request, dream):
    return dream if request.param == "in process" else ["--url", request.getfixturevalue("server").url]


def write_long_problems(sizes):
    """Each of the two examples takes 10 tokens. Returns the flags."""
    write_lines("examples.jsonl", [{"question": f"Short {n}", "answer": n} for n in range(2)])
    write_lines("long.jsonl", [{"question": "x" * size, "answer": 1} for size in sizes])
    return ["eval", "--data", "long.jsonl", "--fewshot_data", "examples.jsonl", "--shots", 2, "--output", "run"]


@pytest.mark.parametrize("flags", [(), ("--gen_length", CANVAS), ("--max_tokens", CANVAS)])
@pytest.mark.slow
def test_examples_are_dropped_until_the_canvas_fits_and_no_stub_is_scored(acdir, model, flags):
    most = CONTEXT - CANVAS - 1
    line = [*write_long_problems([most - 20, most - 19, most, most + 1, 200]), *model, *flags]
    output = acdir(*line).out
    *answered, stub, beyond = predictions_of("run")
    assert [each.get("dropped_examples") for each in answered] == [None, 1, 2]
    assert {each["stats"]["gen_length"] for each in answered} == {CANVAS} and stub["refusal"] and beyond["refusal"]
    summary = summary_of("run")
    assert [summary[key] for key in ("complete", "scored", "refused", "with_fewer_examples")] == [True, 3, 2, 2]
    assert "2 problems got fewer examples" in output and acdir(*line).out == output


@pytest.mark.parametrize("family", ["llada", "sdar", "llada2"])
def test_a_limit_beyond_the_context_needs_half_of_it(acdir, family_checkpoint, family):
    model = ["--ckpt_path", family_checkpoint(family), "--max_model_len", 64, "--device", "cpu", "--block_steps", 1]
    acdir(*write_long_problems([11, 31, 32]), *model)
    assert [each.get("dropped_examples") for each in predictions_of("run")] == [None, 2, None]
    assert (summary_of("run")["scored"], summary_of("run")["refused"]) == (2, 1)


def test_another_makers_server_that_cuts_a_reply_short_gets_fewer_examples(acdir, endpoint):
    def answer(body):
        taken = sum(len(turn["content"]) + 1 for turn in body["messages"])
        if taken >= CONTEXT:
            return refusal(400, "context_length_exceeded")
        text, reason = ("1", "stop") if taken <= CONTEXT - CANVAS else ("So", "length")
        return reply(text, reason, prompt_tokens=taken)

    endpoint.answer, endpoint.cards = answer, [{"id": "other", "max_model_len": CONTEXT}]
    acdir(*write_long_problems([10, 70, 80, 90]), "--url", endpoint.url)
    assert [each.get("dropped_examples") for each in predictions_of("run")] == [None, 1, 2, None]
    assert (summary_of("run")["accuracy"], summary_of("run")["refused"]) == (1, 1)


@pytest.fixture(scope="module")
def long_question(dream):
    """A question beyond the context, its options, and their likelihoods after the longest end of it that fits."""
    question, options = " ".join(map(str, range(60))), ["a", "bcd"]
    values = []
    with Engine(dream[1], max_model_len=CONTEXT, device="cpu") as engine:
        for option in options:
            for size in range(CONTEXT, 0, -1):
                try:
                    [scored] = engine.loglikelihood([(f"{question}\nAnswer:"[-size:], f" {option}")])
                    break
                except ValueError:
                    continue
            values.append(scored.loglikelihood)
    return question, options, pytest.approx(values, abs=1e-3)


def test_a_likelihoods_context_is_cut_on_the_left_and_counted(acdir, model, long_question):
    question, options, values = long_question
    rows = [{"question": question, "choices": each, "answer": "A"} for each in (options, ["a", "b" * CONTEXT])]
    flags = ["--data", write_lines("a.jsonl", [*rows, *CHOICES]), "--scorer", "likelihood", "--likelihood_of", "text"]
    assert "1 problems were cut on the left" in acdir("eval", *flags, *model, "--output", "run").out
    assert predictions_of("run")[0]["loglikelihoods"] == values
    assert [summary_of("run")[key] for key in ("cut", "refused", "scored", "empty")] == [1, 1, 2, 0]


@pytest.mark.slow
def test_the_harnesses_cut_prompts_on_the_left_and_count_them(server, long_question, caplog):
    question, options, values = long_question
    remote = RemoteModel(server.url, None, 4)
    pairs = [(f"{question}\nAnswer:", f" {option}") for option in options]
    assert [each["loglikelihood"] for each in remote.score([*pairs, ("Short", " a")])][:2] == values
    assert "2 prompts were cut" in caplog.text
    list(remote.generate([(prompt, {"max_tokens": CANVAS}) for prompt in ("Short", "x" * (CONTEXT - 3), question)]))
    assert remote.cut_prompts == 4 and [row["gen_length"] for row in server.rows()[-3:]] == [CANVAS] * 3
    with pytest.raises(RefusalError, match="maximum context length"):
        list(remote.score([("Short", "b" * CONTEXT)]))


@pytest.mark.parametrize(
    ("flags", "scorer"),
    [
        ("", "choice"),
        ("--no-use_chat_template", "likelihood"),
        ("--scorer likelihood", "likelihood"),
        ("--likelihood_of letter", "likelihood"),
    ],
)
def test_an_instruct_model_writes_the_letter(acdir, model, flags, scorer):
    task = ["--task", "arc_challenge", "--data", write_lines("a.jsonl", CHOICES)]
    acdir("eval", *task, *model, *flags.split(), "--output", "run")
    work = "generate" if scorer == "choice" else "loglikelihood"
    assert (summary_of("run")["scorer"], predictions_of("run")[0]["stats"]["work"]) == (scorer, work)


def test_another_makers_model_writes_the_letter(acdir, endpoint):
    endpoint.answer = lambda body: "B"
    task = ["--task", "mmlu", "--data", write_lines("a.jsonl", CHOICES), "--shots", 0]
    acdir("eval", *task, "--url", endpoint.url, "--output", "run")
    assert summary_of("run")["accuracy"] == 1 and "letter" in question_of(endpoint.bodies[0])


@pytest.mark.parametrize(
    ("name", "template"), [("Dream-v0-Base-7B", "{{ messages }}"), ("plain", None), ("llada", "<|eot_id|>")]
)
def test_a_base_model_is_scored_by_likelihood(acdir, dream, tmp_path, name, template):
    config = shutil.copytree(dream[1], tmp_path / name) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": template}))
    task = ["--task", "arc_challenge", "--data", write_lines("a.jsonl", CHOICES)]
    acdir("eval", *task, *dream, "--ckpt_path", name, "--output", "run")
    assert summary_of("run")["scorer"] == "likelihood"


def test_only_a_models_own_name_calls_it_a_base_model():
    assert all(map(is_named_base, ["GSAI-ML/LLaDA-8B-Base", "/hub/models--a--Dream-Base-7B/snapshots/1f", "my_base/"]))
    assert not any(map(is_named_base, ["/base/LLaDA-1.5", "database", "LLaDA-8B-Base-SFT", "", "snapshots/x"]))
