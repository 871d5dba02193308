"""A field that would change the answer is honoured or refused, never ignored."""

import json

import pytest

from acdir_server.api.unsupported_fields import UNSUPPORTED
from tests.api.harness import CHAT, COMPLETIONS, LOGLIKELIHOOD, Server, chat_body, error_of, wait_for
from tests.tiny import EOT, write_family

TEMPLATE = (
    "{% if tools is not none or documents is not none %}TOOLS{% endif %}"
    "{% for message in messages %}{{ message.reasoning_content }}{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}A:{% if enable_thinking is false %}<think></think>{% endif %}{{ note }}{% endif %}"
)
SHORT = {"max_tokens": 4}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("sdar"), "sdar", max_position_embeddings=32768)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(folder, "--ckpt_path", folder) as running:
        yield running


def rendered(server, messages="hi", **fields):
    tokens = server.ask("/tokenize", chat_body(messages, **fields))["tokens"]
    return server.ask("/detokenize", {"tokens": tokens})["prompt"]


def test_the_template_gets_what_transformers_would_give_it(server):
    assert rendered(server) == "hi<|im_end|>A:"
    assert rendered(server, add_generation_prompt=False) == "hi<|im_end|>"
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes", "reasoning_content": "hm "}]
    assert rendered(server, chat) == "hi<|im_end|>hm yes"
    assert rendered(server, chat, add_generation_prompt=False) == "hi<|im_end|>hm yes<|im_end|>"
    assert rendered(server, chat, flatten_messages=True) == "hi\nyes<|im_end|>A:"
    assert error_of(server.post("/tokenize", chat_body(tools=[{"type": "function"}])))["param"] == "tools.0"


def test_chat_template_kwargs_reach_the_template_as_text(server):
    fields = {"chat_template_kwargs": {"enable_thinking": False}}
    assert rendered(server, **fields) == "hi<|im_end|>A:<think></think>"
    assert server.chat("hi", **SHORT, **fields)["usage"]["prompt_tokens"] == 20
    tokens = server.ask("/tokenize", chat_body("hi", chat_template_kwargs={"note": ["<|im_end|>"]}))["tokens"]
    assert tokens.count(EOT) == 1
    for name in ("messages", "tools", "eos_token"):
        refusal = error_of(server.post(CHAT, chat_body(chat_template_kwargs={name: "x"})))
        assert refusal["param"] == "chat_template_kwargs"


@pytest.mark.parametrize(
    ("fields", "row"),
    [
        ({"diffusion_steps": 2, "gen_length": 8}, {"block_steps": 1}),
        ({"num_to_transfer": 2}, {"block_steps": 2}),
        ({"dynamic_threshold": 0.6}, {"confidence_threshold": 0.6}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.7}, {"temperature": 0.7}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"num_return_sequences": 2}, {"n": 2}),
        ({"min_new_tokens": 2}, {"min_tokens": 2}),
    ],
)
def test_other_samplers_names_are_honoured(server, fields, row):
    assert row.items() <= server.choice("hi", **SHORT, **fields)["acdir"].items()


def test_use_cache_chooses_the_fast_mode(tiny_server):
    for fields, mode in (({}, "block_cache"), ({"dual_cache": True}, "dual_cache")):
        assert tiny_server.choice(gen_length=2, use_cache=True, **fields)["acdir"]["llada_fast_mode"] == mode


@pytest.mark.parametrize(
    "fields",
    [
        *({"eos_penalty": 3}, {"bad_words_ids": [[5]]}, {"repeat_penalty": 1.1}, {"skip_special_tokens": False}),
        *({"include_stop_str_in_output": True}, {"truncate_prompt_tokens": 1}, {"reasoning_effort": "low"}),
        *({"echo": True}, {"suffix": "."}),
        *({"json_schema": {"type": "object"}}, {"regex": "a+"}, {"canvas": ["a"]}, {"max_tokens": 0}),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    assert error_of(server.post(CHAT, chat_body(**SHORT | fields)))["param"] == next(iter(fields))


def test_neutral_values_pass(server):
    plain = server.choice("hi", **SHORT)["message"]
    for name, (neutral, _) in UNSUPPORTED.items():
        for value in neutral[:1] if name != "messages" else ():
            assert server.choice("hi", **SHORT, **{name: value})["message"] == plain, name


def test_a_form_that_is_too_long_is_refused_in_one_sentence_that_names_its_field(server):
    refusal = error_of(server.post(COMPLETIONS, {"prompt": "a", "guided_regex": "a" * 100_000}))
    assert refusal["param"] == "guided_regex"
    assert refusal["message"].count(":") == 1 and not refusal["message"].endswith("..")


def test_log_probabilities_shorten_an_open_ended_reply_instead_of_being_refused(server):
    ends = {"logit_bias": {str(EOT): 100}}
    assert server.choice("hi", **ends)["acdir"]["gen_length"] > 32000
    assert 512 < server.choice("hi", logprobs=True, top_logprobs=20, n=2, **ends)["acdir"]["gen_length"] < 16384


def test_a_streams_first_chunk_has_the_role_and_the_first_text(server):
    chunks = server.stream(CHAT, chat_body("hi", max_tokens=12, n=2, logit_bias={"70": 100}))
    for index in range(2):
        first, *rest = [each["delta"] for chunk in chunks for each in chunk["choices"] if each["index"] == index]
        assert first["role"] == "assistant" and first["content"]
        assert not any("role" in delta for delta in rest)


def test_a_large_scoring_request_leaves_others_their_share_and_ends_at_a_hang_up(tiny_server):
    items = [{"context": [5 + index], "continuation": [7] * 64} for index in range(64)]
    refusal = error_of(tiny_server.post(LOGLIKELIHOOD, {"samples": 4096, "items": items * 4}))
    assert (refusal["code"], refusal["param"]) == ("limit_exceeded", "samples")
    known = len(tiny_server.rows())
    with tiny_server.pending({"samples": 4096, "items": items}, LOGLIKELIHOOD):
        wait_for(lambda: tiny_server.health()["running"])
        row = tiny_server.complete("a", gen_length=1, remask_method="actor_only")["choices"][0]["acdir"]
        assert row["waited_passes"] < 8, json.dumps(row)
    tiny_server.wait_idle()
    scoring = wait_for(lambda: len(rows := tiny_server.rows()[known:]) == 65 and rows[1:])
    assert {each["status"] for each in scoring} == {"cancelled"}
    assert sum(each["masked_views"] > 0 for each in scoring) < 32
