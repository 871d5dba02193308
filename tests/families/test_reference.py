"""Dream, SDAR and LLaDA2 against what their official code gave: logits, routing, tokenizers and tensor lists."""

import json
import re
import shutil

import pytest
import torch
from acdir_server.networks.families import read_family_config
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.loader.transformer_store import load_transformer
from acdir_server.networks.models.transformer import Transformer

from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings
from acdir_server.text.prompts import chat_prompt, raw_prompt
from tests.padded import padded_forward

FAMILIES = ["dream", "sdar", "llada2"]


def read(path):
    return json.loads(path.read_text())


def tiny(shared, family):
    return shared / family / f"tiny-{family}"


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_and_routing(shared, family, monkeypatch):
    model = load_transformer(tiny(shared, family), torch.device("cpu"), torch.float32)
    route, routed = PlainKernels.route, []
    monkeypatch.setattr(PlainKernels, "route", lambda *given: routed.append(route(*given)) or routed[-1])
    for entry in read(shared / family / "golden.json")["logits"]:
        routed.clear()
        reading = padded_forward(model, torch.tensor([entry["input_ids"]]), block_length=entry.get("block_length"))
        logits = model.head(reading.features)[0, entry["positions"]]
        torch.testing.assert_close(logits, torch.tensor(entry["logits"]), atol=2e-3, rtol=0)
        for (chosen, weights), expected in zip(routed, entry.get("routing", ()), strict=True):
            chosen, order = chosen[entry["positions"]].sort()
            assert chosen.tolist() == expected["experts"]
            weights = weights[entry["positions"]].gather(1, order)
            torch.testing.assert_close(weights, torch.tensor(expected["weights"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "ends"), [("dream", {600, 602}), ("sdar", {580, 582}), ("llada2", {591, 599})], ids=FAMILIES
)
def test_special_ids_prompts_and_texts(shared, family, ends):
    golden, config = read(shared / family / "golden.json"), EngineConfig(EngineOptions(ckpt_path=tiny(shared, family)))
    assert (config.special.mask, set(config.special.ends)) == (golden["special_ids"]["mask"], ends)
    assert {config.special.mask, *ends} <= config.tokenizer.special_ids
    for case in golden["cases"]:
        if case["messages"]:
            prompt = chat_prompt(config.tokenizer, case["messages"], DecodingSettings())
        else:
            prompt = raw_prompt(config.tokenizer, case["prompt_text"])
        assert list(prompt.ids) == case["prompt_ids"], case["name"]
        answer = case["output_ids"][: case["settings"]["gen_length"]][: case["stop_index"]]
        assert config.tokenizer.decode(answer) == case["text"], case["name"]
    check_texts(config.tokenizer, golden.get("tokenizer", ()))


def check_texts(tokenizer, texts):
    for entry in texts:
        assert tokenizer.encode(entry["text"]) == entry["ids"]
        assert tokenizer.decode(entry["ids"], skip_special=False) == entry.get("decoded", entry["text"])


@pytest.mark.parametrize("name", ["dream/dream-v0-instruct-7b", "sdar/sdar-8b-chat"])
@pytest.mark.slow
def test_the_real_tokenizer_from_its_merges(shared, tmp_path, name):
    """Both have Qwen2's vocabulary, which is the bytes and then the result of each merge."""
    folder = shutil.copytree(shared / name, tmp_path / "real", copy_function=shutil.copyfile)
    folder.chmod(0o700)
    merges = shutil.copyfile(shared / "dream/dream-v0-instruct-7b/merges.txt", folder / "merges.txt")
    alphabet = map(chr, (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)))
    tokens = [*alphabet, *(line.replace(" ", "") for line in merges.read_text().splitlines()[1:])]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    config, check = EngineConfig(EngineOptions(ckpt_path=folder)), read(folder / "tokenizer_check.json")
    assert set(config.special.ends) == {151643, 151645}
    assert (config.special.mask, config.context) == {"Dream": (151666, 2048), "SDAR": (151669, 32768)}[
        config.family_name
    ]
    for chat in check.get("chats", [check]):
        assert list(chat_prompt(config.tokenizer, chat["messages"], DecodingSettings()).ids) == chat["prompt_ids"]
    check_texts(config.tokenizer, check["texts"] if "chats" in check else ())


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llada/llada-8b-instruct", 291),
        ("dream/dream-v0-instruct-7b", 339),
        ("sdar/sdar-1.7b-chat", 311),
        ("sdar/sdar-4b-chat", 399),
        ("sdar/sdar-8b-chat", 399),
        ("llada2/llada2.1-mini", 14813),
    ],
)
def test_the_real_tensors_fill_the_transformer(shared, name, count):
    listed = {
        re.sub(r"\{.*\}", str(expert), key): tuple(shape)
        for key, shape in read(shared / name / "tensors.json").items()
        for expert in range(256 if "{0..255}" in key else 1)
    }
    config = read_family_config(shared / name)
    with torch.device("meta"):
        model = Transformer(config)
    places = model.disk_tensors()
    assert len(listed) == count
    assert config.tensor_shapes() == listed == {key: tuple(place.shape) for key, place in places.items()}
    assert sum(map(torch.numel, places.values())) == sum(map(torch.numel, model.parameters()))
    if (index := shared / name / "model.safetensors.index.json").exists():
        assert read(index)["weight_map"].keys() == listed.keys()
