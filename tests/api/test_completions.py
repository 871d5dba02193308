"""Raw completions, and the tokenizer's routes."""

import openai
import pytest

from tests.api.harness import COMPLETIONS, QUESTION, error_of, joined, text_of

SHORT = {"max_tokens": 8, "ignore_eos": True}
PROMPTS = [QUESTION, "Ann has 4 pens and"]


def ids_of(server, text):
    return server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


def texts(reply):
    return [text_of(choice) for choice in reply["choices"]]


def test_strings_ids_and_lists_of_either(server):
    alone = [texts(server.complete(prompt, **SHORT))[0] for prompt in PROMPTS]
    ids = [ids_of(server, prompt) for prompt in PROMPTS]
    assert texts(server.complete(ids[0], **SHORT)) == alone[:1]
    assert texts(server.complete(PROMPTS, **SHORT)) == texts(server.complete(ids, **SHORT)) == alone
    reply = server.complete(ids, n=2, **SHORT)
    assert texts(reply) == [alone[0], alone[0], alone[1], alone[1]]
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (sum(map(len, ids)), 32)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_sdk_plain_and_streamed_with_echo(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        request = {"model": "any", "prompt": PROMPTS, "max_tokens": 8, "echo": True}
        plain = sdk.completions.create(**request)
        chunks = [chunk.model_dump() for chunk in sdk.completions.create(**request, stream=True)]
    openai.types.Completion.model_validate(plain.model_dump())
    replies = texts(server.complete(PROMPTS, max_tokens=8))
    expected = [prompt + reply for prompt, reply in zip(PROMPTS, replies, strict=True)]
    assert [choice.text for choice in plain.choices] == [joined(chunks, 0), joined(chunks, 1)] == expected


@pytest.mark.parametrize("mode", ["full_window", "block_cache", "dual_cache"])
def test_gen_length_fixes_the_masks_before_a_suffix(server, mode):
    def fill(suffix):
        reply = server.complete("Tom has", suffix=suffix, gen_length=5, logprobs=0, llada_fast_mode=mode)
        (choice,) = reply["choices"]
        assert choice["acdir"]["gen_length"] == 5 == reply["usage"]["completion_tokens"]
        assert reply["usage"]["prompt_tokens"] == len(ids_of(server, "Tom has") + ids_of(server, suffix))
        return choice["logprobs"]["token_logprobs"]

    assert fill(" apples. The answer is 42.") != fill(" pens. How many are left?")


def test_special_strings_in_a_raw_prompt_are_honoured_and_its_mask_is_never_filled(server):
    mask = server.http.get("/tokenizer_info").json()["mask_token_id"]
    prompt = "Tom has <|mdm_mask|><|mdm_mask|> apples.<|eot_id|>"
    ids = ids_of(server, prompt)
    reply = server.complete(prompt, gen_length=8, steps=1, ignore_eos=True, trace=True, remask_method="actor_only")
    commits = [commit for step in reply["choices"][0]["acdir"]["trace"] for commit in step["commits"]]
    assert ids.count(mask) == 2 and reply["usage"]["prompt_tokens"] == len(ids)
    assert sorted(commit["position"] for commit in commits) == list(range(8))
    assert mask not in [commit["token_id"] for commit in commits]


def test_logprobs_and_their_offsets(server):
    body = {"prompt": "Tom has", "logprobs": 2, "block_length": 4, **SHORT}
    body["logit_bias"] = dict.fromkeys(ids_of(server, "<|eot_id|><|endoftext|>"), -100)
    (choice,) = server.ask(COMPLETIONS, body)["choices"]
    logprobs, whole = choice["logprobs"], "Tom has" + choice["text"]
    assert len(logprobs["tokens"]) == 8
    for token, value, top, offset in zip(*logprobs.values(), strict=True):
        assert whole[offset:].startswith(token) and len(top) == 2 and top[token] == value == max(top.values())
    parts = [each["logprobs"] for chunk in server.stream(COMPLETIONS, body) for each in chunk["choices"]]
    assert {key: [value for part in parts if part for value in part[key]] for key in logprobs} == logprobs


def test_prompt_likelihoods_are_refused_with_the_reason(server):
    body = {"prompt": [[1, 2, 3]], "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    assert "likelihood" in error_of(server.post(COMPLETIONS, body))["message"]


@pytest.mark.parametrize("prompt", [None, "", [], [[]], ["a", ""], [-1], [10**30], [1, "a"], [1.5], [True], {}, 7])
def test_bad_prompts(server, prompt):
    assert error_of(server.post(COMPLETIONS, {"prompt": prompt}))["param"] == "prompt"


def test_the_tokenizer_routes(server):
    text = "Café 你好 \0 🙂<|eot_id|>"
    assert server.ask("/detokenize", {"tokens": ids_of(server, text)}) == {"prompt": text}
    assert ids_of(server, "") == []
    info = server.http.get("/tokenizer_info").json()
    assert ids_of(server, info["eos_token"]) == [info["eos_token_id"]] and "messages" in info["chat_template"]
    for path, body in [("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {"tokens": [10**9]})]:
        error_of(server.post(path, body))
