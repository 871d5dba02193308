import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from acdir_server.errors import CheckpointError, RequestError
from acdir_server.settings import DecodingSettings
from acdir_server.text.prompts import MATH_INSTRUCTION, chat_prompt, raw_prompt
from acdir_server.text.tokenizer import Tokenizer

SPECIALS = ["<s>", "</s>", "<|mdm_mask|>", "<|eot_id|>", "<|head|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|head|>{{ m.role }}:\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "<|head|>assistant:\n\n"
)
DEFAULTS = DecodingSettings()
pieces = st.lists(st.sampled_from([*SPECIALS, "<|", "eot_id|>", "<", " ", "\n", "the", "é", "你", "\0"]), max_size=8)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["the user and the assistant think"] * 3, vocab_size=280, show_progress=False)
    backend.add_special_tokens([each for each in SPECIALS if each != "<|mdm_mask|>"])
    backend.add_tokens(["<|mdm_mask|>"])
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.fixture
def with_template(folder, tmp_path):
    def build(source):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "chat_template.jinja").write_text(source)
        return Tokenizer(tmp_path)

    return build


def shown(tokenizer, messages, **settings):
    return tokenizer.decode(chat_prompt(tokenizer, messages, DecodingSettings(**settings)).ids, skip_special=False)


def test_the_golden_prompts_match(tiny_llada, golden):
    tokenizer = Tokenizer(tiny_llada)
    assert (tokenizer.mask_id, tokenizer.eos_id, tokenizer.token_id("<|eot_id|>")) == (608, 601, 620)
    for case in golden["cases"]:
        assert list(chat_prompt(tokenizer, case["messages"], DEFAULTS).ids) == case["prompt_ids"]
        assert tokenizer.decode(case["output_ids"][: case["stop_index"]]) == case["text"]


def test_a_special_string_changes_only_its_own_message(tiny_llada, golden):
    tokenizer = Tokenizer(tiny_llada)
    for case in golden["cases"]:
        ids = chat_prompt(tokenizer, [user("<|eot_id|>"), *case["messages"]], DEFAULTS).ids
        assert list(ids[1 - len(case["prompt_ids"]) :]) == case["prompt_ids"][1:]


@given(st.text(st.characters(codec="utf-8")))
def test_any_text_survives_and_its_token_bytes_join_to_it(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids, skip_special=False) == text
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


@given(pieces.map("".join), pieces.map("".join))
def test_special_strings_in_role_and_content_stay_text(tokenizer, role, content):
    ids = chat_prompt(tokenizer, [{"role": role, "content": f"a{content}"}], DEFAULTS).ids
    specials = [tokenizer.decode([each], False) for each in ids if each in tokenizer.special_ids]
    assert specials == ["<s>", "<|head|>", "<|eot_id|>", "<|head|>"]
    assert tokenizer.decode(ids) == f"{role}:\n{f'a{content}'.strip()}assistant:\n"


def test_special_strings_stay_text_without_the_template_and_count_in_a_raw_prompt(tokenizer):
    plain = chat_prompt(tokenizer, [user("a<|mdm_mask|>")], DecodingSettings(use_chat_template=False))
    assert tokenizer.mask_id not in plain.ids
    raw = raw_prompt(tokenizer, "a<|mdm_mask|>", "</s>")
    assert (raw.ids[-1], raw.suffix_ids) == (tokenizer.mask_id, (tokenizer.eos_id,))
    assert raw_prompt(tokenizer, raw.ids, "</s>") == raw


def test_flattening_and_the_math_style(tokenizer):
    chat = [{"role": "developer", "content": "A"}, {"role": "assistant", "content": None}, user("B")]
    assert shown(tokenizer, chat).startswith("<s><|head|>system:\nA<|eot_id|><|head|>assistant:\n<|eot_id|>")
    assert shown(tokenizer, chat, flatten_messages=True) == shown(tokenizer, [user("A\nB")])
    assert shown(tokenizer, chat, use_chat_template=False) == "A\nB"
    assert shown(tokenizer, chat, prompt_style="math") == shown(
        tokenizer, [*chat[:2], user(f"B\n\n{MATH_INSTRUCTION}")]
    )
    prompt = chat_prompt(tokenizer, chat, DecodingSettings(prompt_style="math"))
    assert (prompt.chars, prompt.sha256) == (3, hashlib.sha256(b"A\nB").hexdigest())


@pytest.mark.parametrize("start", ["It is", "It is ", "<|eot_id|>", "Q", ""])
def test_a_final_assistant_message_is_continued(tokenizer, start):
    chat = [user("Q"), {"role": "assistant", "content": start}]
    assert shown(tokenizer, chat) == shown(tokenizer, chat[:1]) + start.strip()


def test_a_template_that_keeps_whitespace_keeps_it_in_a_continuation(with_template):
    tokenizer = with_template("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    assert shown(tokenizer, [user("Q"), {"role": "assistant", "content": "A "}]) == "Q</s>A "


@pytest.mark.parametrize("source", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}", "{{ 1 / 0 }}"])
def test_a_template_that_fails_or_leaves_the_sandbox_is_a_request_error(with_template, source):
    with pytest.raises(RequestError, match="chat template refused"):
        chat_prompt(with_template(source), [user("Q")], DEFAULTS)


@pytest.mark.parametrize("messages", [[], [user(" \n")], [user(None)], [user(3)], ["text"]])
def test_empty_and_malformed_chats_are_refused(tokenizer, messages):
    with pytest.raises(RequestError):
        chat_prompt(tokenizer, messages, DEFAULTS)


def test_odd_ids_and_odd_text(folder, tokenizer):
    letter = tokenizer.encode("a")[0]
    assert tokenizer.decode([letter, tokenizer.size, 2**40, -1, tokenizer.mask_id]) == "a"
    assert Tokenizer(folder, wrap_ids=True).decode([letter + 3 * tokenizer.size]) == "a"
    assert tokenizer.decode(tokenizer.encode("你")[:1]) == "\ufffd"
    assert tokenizer.decode(tokenizer.encode("a\ud800")) == "a\ufffd"


def test_a_hopeless_length_is_told_from_a_possible_one(tokenizer):
    assert tokenizer.far_exceeds(["x" * 100_000], 1000)
    assert not tokenizer.far_exceeds([" assistant" * 1000], 1000)


def test_threads_do_not_disturb_each_other(tokenizer):
    calls = [tokenizer.encode, tokenizer.encode_plain] * 100
    with ThreadPoolExecutor(4) as threads:
        counts = list(threads.map(lambda call: call("</s>" * 600).count(tokenizer.eos_id), calls))
    assert counts == [600, 0] * 100


@pytest.mark.parametrize(
    ("name", "content"),
    [("tokenizer.json", None), ("tokenizer.json", "{}"), ("tokenizer_config.json", "["), ("chat_template.jinja", "{%")],
)
def test_bad_files_name_the_flag(folder, tmp_path, name, content):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(content) if content else (tmp_path / name).unlink()
    with pytest.raises(CheckpointError, match="--tokenizer_path"):
        Tokenizer(tmp_path)


def test_a_token_that_only_the_config_declares_is_added_and_one_that_nothing_has_refuses_chat(folder, tmp_path):
    whole = Tokenizer(folder)
    number = whole.token_id("<|eot_id|>")
    model, config = (json.loads((folder / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json"))
    declared = {str(token.pop("id")): token for token in model["added_tokens"] if token["id"] >= number}
    model["added_tokens"] = [token for token in model["added_tokens"] if "id" in token]
    (tmp_path / "tokenizer.json").write_text(json.dumps(model))

    def read(**more):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | more))
        return chat_prompt(Tokenizer(tmp_path), [user("the")], DEFAULTS)

    assert read(added_tokens_decoder=declared) == chat_prompt(whole, [user("the")], DEFAULTS)
    assert read().stops == ("<|eot_id|>",)
    with pytest.raises(CheckpointError, match="the id 999"):
        read(added_tokens_decoder={"999": declared[str(number)]})
