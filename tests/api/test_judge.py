"""`/v1/judge`."""

import pytest
from acdir_server.metrics.demo_task import problems

from acdir_server.settings.in_force import JUDGING_SETTINGS
from acdir_server.text.prompts import PROMPT_SETTINGS
from tests.api.harness import JUDGE, LOGLIKELIHOOD, QUESTION, Server, chat_body, error_of, tiny_flags, wait_for

ANSWER = "So 12 + 30 = 42 in all. The answer is 42."
ENDLESS = {"prompt": "a", "n": 3, "gen_length": 2000, "ignore_eos": True, "stream": True}


def scores_of(server, body):
    return [entry["answer_score"] for entry in server.ask(JUDGE, body)["data"]]


def test_each_answer_gets_its_scores_and_a_stats_row(server):
    answers, before = [ANSWER, "", "4<|eot_id|>2<|mdm_mask|>"], server.metrics()
    response = server.post(JUDGE, chat_body(answers=answers, temperature=0, seed=None))
    reply, rows = response.json(), server.rows(request_id=response.headers["x-request-id"])
    assert [entry["acdir"] for entry in reply["data"]] == sorted(rows, key=lambda row: row["item_index"])
    for index, (answer, entry) in enumerate(zip(answers, reply["data"], strict=True)):
        row, tokens = entry["acdir"], entry["tokens"]
        assert (entry["index"], "".join(each["token"] for each in tokens)) == (index, answer)
        assert all(0 <= score <= 1 for score in (entry["answer_score"], *(each["score"] for each in tokens)))
        assert (row["work"], row["answer_score"], row["scored_tokens"]) == ("judge", entry["answer_score"], len(tokens))
    total = server.ask("/tokenize", chat_body())["count"] + sum(row["scored_tokens"] for row in rows)
    assert reply["usage"] == {"prompt_tokens": total, "completion_tokens": 0, "total_tokens": total}
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (grown["acdir_choices_total", "ok"], grown["acdir_completion_tokens_total"]) == (3, 0)


def test_a_raw_prompt_and_token_ids_give_the_score_of_the_chat(server):
    prompt, answer = (server.ask("/tokenize", body)["tokens"] for body in (chat_body(), {"prompt": ANSWER}))
    text = server.ask("/detokenize", {"tokens": prompt})["prompt"]
    wanted = scores_of(server, chat_body(answers=[ANSWER]))
    assert scores_of(server, {"prompt": prompt, "answers": [answer]}) == wanted
    assert scores_of(server, {"prompt": text, "answers": [ANSWER]}) == wanted


@pytest.mark.slow
def test_the_bundled_critic_tells_a_right_answer_from_a_wrong_sum(server):
    for problem in problems(5):
        head, _, tail = problem.solution.rpartition("= ")
        wrong = f"{head}= {tail.replace(problem.answer, str(int(problem.answer) + 2))}"
        right_score, wrong_score = scores_of(server, chat_body(problem.question, answers=[problem.solution, wrong]))
        assert right_score > 0.5 > wrong_score, wrong


def test_a_hang_up_cancels(server):
    with server.pending(chat_body(answers=["a b " * 400] * 3, seed=4243), JUDGE):
        wait_for(lambda: server.health()["running"])
    server.wait_idle()
    wait_for(lambda: len(server.rows(seed=4243, work="judge", status="cancelled", answer_score=None)) == 3)


def test_the_schema_lists_the_settings_that_apply(server):
    schema = server.http.get("/openapi.json").json()["components"]["schemas"]["JudgeRequest"]
    assert schema["properties"].keys() == {
        "model",
        "messages",
        "prompt",
        "answers",
        *JUDGING_SETTINGS,
        *PROMPT_SETTINGS,
    }
    assert len(scores_of(server, schema["examples"][0])) == 2


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"answers": None}, "answers"),
        ({"answers": []}, "one or more answers"),
        ({"answers": "42"}, "one or more answers"),
        ({"answers": [[True]]}, "a list of token ids"),
        ({"answers": [[10**30]]}, "token ids from 0"),
        ({"answers": ["a"] * 1025}, "--max_items"),
        ({"answers": ["a", "a " * 10**5]}, "Answer 1 takes more than"),
        ({"answers": [[40] * 20_000]}, "answer 0 takes 20001"),
        ({"prompt": "a"}, "either prompt or messages"),
        ({"messages": None}, "either prompt or messages"),
        ({"messages": None, "prompt": ["a", "b"]}, "one string"),
        ({"messages": None, "prompt": "a " * 10**5}, "maximum context length"),
        ({"answer": "a"}, "Did you mean 'answers'?"),
        ({"temperature": 1}, "does not apply to judging"),
        ({"max_tries": 2}, "does not apply to judging"),
        ({"stream": True}, "does not apply to judging"),
        ({"trace": True}, "does not apply to judging"),
        ({"adapter_path": "other"}, "--adapter_path"),
    ],
)
def test_bad_requests_are_refused_before_any_work(server, fields, said):
    passes = server.health()["passes"]
    assert said in error_of(server.post(JUDGE, chat_body(answers=[ANSWER]) | fields))["message"]
    assert server.health()["passes"] == passes


@pytest.mark.slow
def test_a_critic_without_an_answer_head_cannot_judge(tiny_server):
    assert "train-critic" in error_of(tiny_server.post(JUDGE, {"prompt": QUESTION, "answers": [ANSWER]}))["message"]


@pytest.mark.slow
def test_the_key_and_the_servers_limits_apply(tmp_path):
    flags = ["--api_key", "secret", "--max_batch_size", 1, "--max_waiting_sequences", 3, "--max_reply_bytes", 200_000]
    with Server(tmp_path, *tiny_flags(tmp_path, answer_layers=1), *flags, key="secret") as server:
        body = {"prompt": QUESTION, "answers": [[40] * 2000] * 3}
        assert error_of(server.http.post(JUDGE, json=body, headers={"authorization": "Bearer other"}), 401)
        assert "--max_reply_bytes" in error_of(server.post(JUDGE, body))["message"]
        item = {"context": "a", "continuation": [5] * 100, "masks": [list(range(100))] * 100}
        assert "could take 202500" in error_of(server.post(LOGLIKELIHOOD, {"items": [item]}))["message"]
        assert "--max_waiting_sequences" in error_of(server.post(JUDGE, body | {"answers": ["a"] * 4}))["message"]
        with server.http.stream("POST", "/v1/completions", json=ENDLESS):
            server.wait_until(running=1, waiting=2)
            assert error_of(server.post(JUDGE, body | {"answers": ["a"] * 2}), 429)["code"] == "too_many_waiting"
