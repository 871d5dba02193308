"""Our model classes inside the real harnesses give the likelihoods and scores of `acdir eval`."""

import csv
import json

import pytest

from acdir_server.commands import main
from tests.api.harness import LOGLIKELIHOOD, ROOT, Server, chat_body
from tests.clients.conftest import KEY

CHOICES = ROOT / "examples" / "demo_choices.jsonl"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """The accuracy and each option's likelihood, from an engine in this process."""
    folder = tmp_path_factory.mktemp("own") / "run"
    flags = ["--scorer", "likelihood", "--likelihood_of", "text", "--device", "cpu"]
    assert main(["eval", "--data", str(CHOICES), *flags, "--output", str(folder)]) == 0
    predictions = lines_of(folder / "predictions.jsonl")
    values = [value for each in predictions for value in each["loglikelihoods"]]
    return sum(each["correct"] for each in predictions) / len(predictions), pytest.approx(values, abs=1e-3)


@pytest.fixture
def lm_eval(server, run_client, tmp_path):
    def run(task, *flags, arguments=""):
        run_client(
            "lm-eval/bin/acdir-lm-eval",
            *("--model", "acdir", "--model_args", f"base_url={server.url}/v1,api_key={KEY}{arguments}"),
            *("--tasks", task, *flags, "--output_path", tmp_path / "out", "--log_samples"),
        )
        (results,), (samples,) = (tmp_path.glob(f"out/**/{name}_*") for name in ("results", "samples"))
        (figures,) = json.loads(results.read_text())["results"].values()
        return figures, lines_of(samples)

    return run


def test_lm_eval_scores_options_as_acdir_eval_does(lm_eval, own):
    figures, samples = lm_eval("examples/lm_eval_demo_choices.yaml")
    values = [float(value) for sample in samples for value, _ in sample["filtered_resps"]]
    assert (figures["acc,none"], values) == own


def test_lm_eval_generates_chats_with_the_models_settings(lm_eval, server):
    known = len(server.rows())
    flags = ["--apply_chat_template", "--limit", 8]
    figures, samples = lm_eval("examples/lm_eval_demo.yaml", *flags, arguments=",threshold=0.95")
    assert figures["exact_match,number"] >= 0.75
    assert [row["confidence_threshold"] for row in server.rows()[known:]] == [0.95] * 8
    direct = server.choice(samples[0]["doc"]["question"], threshold=0.95, max_tokens=256)
    assert samples[0]["resps"] == [[direct["message"]["content"]]]


def test_lm_eval_gets_is_greedy_for_a_task_without_options(lm_eval, server, tmp_path):
    """As LAMBADA needs it."""
    context = server.ask("/detokenize", server.ask("/tokenize", chat_body()))["prompt"] + "12 + 30 = 4"
    greedy = server.complete(context, gen_length=1, remask_method="actor_only")["choices"][0]["text"]
    data, task = tmp_path / "data.jsonl", tmp_path / "task.yaml"
    data.write_text("".join(json.dumps({"text": context, "next": each}) + "\n" for each in (greedy, " Zq")))
    config = {"task": "greedy", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    config |= {"test_split": "test", "output_type": "loglikelihood", "metric_list": [{"metric": "acc"}]}
    task.write_text(json.dumps(config | {"doc_to_text": "{{text}}", "doc_to_target": "{{next}}"}))
    assert lm_eval(task)[0]["acc,none"] == 0.5


def test_lm_eval_cuts_long_prompts_and_reports_how_many(lm_eval, tmp_path):
    data, task = tmp_path / "data.jsonl", tmp_path / "task.yaml"
    data.write_text("".join(json.dumps({"text": "1 + 2 = 3. " * size + "2 + 2 ="}) + "\n" for size in (1, 700)))
    config = {"task": "long", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    config |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task.write_text(json.dumps(config | {"doc_to_text": "{{text}}", "doc_to_choice": ["4", "5"], "doc_to_target": 0}))
    assert len(lm_eval(task)[1]) == 2
    (results,) = tmp_path.glob("out/**/results_*")
    assert json.loads(results.read_text())["config"]["cut_prompts"] == 2


def test_lm_evals_request_cache_is_named_after_the_template(server, run_client, checkpoint, tmp_path):
    script = """
import sys
from acdir_server.harnesses.lm_eval import ACDiRLM
print(*(ACDiRLM(url).tokenizer_name for url in sys.argv[1:]))
"""
    name = server.http.get("/v1/models").json()["data"][0]["id"]
    with Server(tmp_path, "--ckpt_path", checkpoint, "--model_id", name) as other:
        printed = run_client("lm-eval/bin/python", "-c", script, server.url, server.url, other.url, ACDIR_API_KEY=KEY)
    first, again, second = printed.splitlines()[-1].split()
    assert first == again != second


def test_opencompass_sends_min_out_len_and_refuses_to_guess_where_an_answer_begins(server, run_client):
    script = """
from acdir_server.harnesses.opencompass import ACDiR
model = ACDiR()
model.generate_from_template(["12 + 30 ="], max_out_len=16, min_out_len=9)
try:
    model.get_ppl(["12 + 30 = 42"])
except ValueError as error:
    print(error)
"""
    printed = run_client("opencompass/bin/python", "-c", script, ACDIR_URL=server.url, ACDIR_API_KEY=KEY)
    assert "Give the model answer_after" in printed and server.rows()[-1]["min_tokens"] == 9


def test_opencompass_scores_options_as_acdir_eval_does_and_generates(server, run_client, tmp_path, own):
    arguments = ["examples/opencompass_demo_choices.py", "--debug", "--work-dir", tmp_path]
    output = run_client("opencompass/bin/opencompass", *arguments, ACDIR_URL=server.url, ACDIR_API_KEY=KEY)
    (summary,) = tmp_path.glob("*/summary/*.csv")
    scores = {line["dataset"]: line for line in csv.DictReader(summary.read_text().splitlines())}
    assert "-" not in (scores["demo_choices"]["acdir-text"], scores["demo_problems"]["acdir-chat"]), output[-6000:]
    assert float(scores["demo_problems"]["acdir-chat"]) >= 80
    (file,) = tmp_path.glob("*/predictions/acdir-text/*.json")
    tokens = server.ask("/tokenize", {"prompt": " 42"})["count"]  # Every option has two digits.
    predictions = json.loads(file.read_text()).values()
    values = [-tokens * each[f"label: {letter}"]["PPL"] for each in predictions for letter in "ABCD"]
    assert (scores["demo_choices"]["acdir-text"], values) == (f"{100 * own[0]:.2f}", own[1])


def test_opencompasss_other_ways_to_ask_for_a_likelihood(server, run_client):
    """`LLInferencer`, `normalizing_str`, a whole text, and turns of a chat."""
    script = """
from acdir_server.harnesses.opencompass import ACDiR
model, text = ACDiR(answer_after=""), "12 + 30 = 42"
turns = [{"role": "HUMAN", "prompt": "Hi"}, {"role": "BOT", "prompt": text}]
found = [*model.get_loglikelihood([text, turns], [" 42"] * 2), *model.get_ppl([text])]
print(*found, *model.get_ppl([text], [model.get_token_len("12 + 30 =")]))
"""
    printed = run_client("opencompass/bin/python", "-c", script, ACDIR_URL=server.url, ACDIR_API_KEY=KEY)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "12 + 30 ="}]
    pairs = [("12 + 30 =", " 42"), (server.ask("/tokenize", {"messages": chat})["tokens"], " 42"), ("", "12 + 30 = 42")]
    items = [{"context": context, "continuation": continuation} for context, continuation in pairs]
    raw, in_chat, whole = server.ask(LOGLIKELIHOOD, {"items": items, "seed": 1234})["data"]
    means = [-each["loglikelihood"] / each["tokens"] for each in (whole, raw)]
    wanted = [raw["loglikelihood"], in_chat["loglikelihood"], *means]
    assert list(map(float, printed.splitlines()[-1].split())) == pytest.approx(wanted, abs=1e-3)
