"""Rows of different models can be told apart, and the official samplers' fields mean what they mean there."""

import json
import os
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.api.official_fields import translate_official_fields
from acdir_server.config import identity
from acdir_server.config.engine_config import EngineConfig
from acdir_server.options import EngineOptions
from tests.api.harness import CHAT, Server, chat_body, error_of, wait_for


def test_rows_tell_critics_of_one_name_adapters_and_rope_scaling_apart(tiny_llada, checkpoint, tmp_path):
    def row(actor, **options):
        with Engine(actor, device="cpu", **options) as engine:
            return engine.generate("a", gen_length=1).stats

    first, copy, other = (shutil.copytree(checkpoint / "critic", tmp_path / each / "final") for each in "abc")
    weights = other / "critic.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(weights).items()}, weights)
    rows = [row(checkpoint, critic_ckpt_path=each) for each in (first, copy, other)]
    assert rows[0]["critic_fingerprint"] == rows[1]["critic_fingerprint"] != rows[2]["critic_fingerprint"]
    assert rows[2]["critic"] == str(other) and rows[0]["torch_version"] == torch.__version__

    plain, scaled = row(tiny_llada), row(tiny_llada, rope_scaling=4)
    adapted = row(tiny_llada, adapter_path=tiny_llada.with_name("tiny-llada-lora"))
    assert (plain["rope_scaling"], scaled["rope_scaling"]) == (1, 4)
    assert plain["adapter_fingerprint"] is None is plain["critic"] and adapted["adapter_fingerprint"]
    assert rows[0]["actor_fingerprint"] != plain["actor_fingerprint"] == adapted["actor_fingerprint"]


def flip_a_bit(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


def test_the_hashes_cover_every_tensor(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    config = EngineConfig(EngineOptions(ckpt_path=folder, critic_ckpt_path=folder / "critic"))
    for part, file in (("actor", folder / "model.safetensors"), ("critic", folder / "critic" / "critic.safetensors")):
        seen = {identity.fingerprints(config)[f"{part}_hash"]}
        for place in random.Random(0).sample(range(file.stat().st_size), 20):
            flip_a_bit(file, place)
            seen.add(identity.fingerprints(config)[f"{part}_hash"])
        assert len(seen) == 21


@pytest.mark.parametrize("option", ["ckpt_path", "tokenizer_path"])
def test_the_hashes_cover_every_tokenizer_file(shared, tmp_path, option):
    folder = shutil.copytree(shared / "dream" / "tiny-dream", tmp_path / "copy", copy_function=shutil.copyfile)
    config = EngineConfig(EngineOptions(**{"ckpt_path": shared / "dream" / "tiny-dream", option: folder}))
    for name in ("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"):
        before = identity.fingerprints(config)
        flip_a_bit(folder / name, -1)
        assert identity.fingerprints(config) != before, name


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    file, cache, read, digest = tmp_path / "critic.safetensors", tmp_path / "cache", [], identity._digest
    monkeypatch.setattr(identity, "_digest", lambda path: read.append(path) or digest(path))
    monkeypatch.setattr(identity, "_cache_entry", cache.joinpath)
    monkeypatch.setattr(identity, "_CACHED_FROM_BYTES", 1)

    def in_a_new_process():
        monkeypatch.setattr(identity, "_known_digests", {})
        read.clear()
        return identity.critic_hash(file), len(read)

    file.write_bytes(b"weights")
    monkeypatch.setattr(identity, "_SETTLED_NS", 0)
    first, _ = in_a_new_process()  # The cache cannot be written.
    cache.mkdir()
    assert [in_a_new_process(), in_a_new_process()] == [(first, 1), (first, 0)]
    next(cache.iterdir()).write_bytes(b"\xff torn")
    assert in_a_new_process() == (first, 1)

    before = file.stat()
    flip_a_bit(file, 0)
    wait_for(
        lambda: os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns)) or file.stat().st_ctime > before.st_ctime
    )
    assert in_a_new_process()[0] != first
    monkeypatch.setattr(identity, "_SETTLED_NS", 10**12)
    assert in_a_new_process()[1] == 1  # A file that was just written is never taken from the cache.


def test_official_fields_give_the_same_reply_as_ours(server):
    official = {"cfg": 0.5, "block_size": 8, "max_new_tokens": 20, "threshold": 0.7, "remasking": "low_confidence"}
    ours = {"cfg_scale": 0.5, "block_length": 8, "gen_length": 20, "confidence_threshold": 0.7}
    ours |= {"unmask_policy": "threshold", "llada_fast_mode": "dual_cache"}
    choice = server.choice(**official, dual_cache=True, alg=None, alg_temp=0)
    assert ours.items() <= choice["acdir"].items() and choice["message"] == server.choice(**ours)["message"]


@pytest.mark.slow
def test_dreams_own_arguments_give_its_golden_answers(shared, tmp_path):
    cases = {case["name"]: case for case in json.loads((shared / "dream" / "golden.json").read_text())["cases"]}
    with Server(tmp_path, "--ckpt_path", shared / "dream" / "tiny-dream") as server:
        for case in map(cases.get, ("entropy-top-p", "maskgit", "margin", "dual-threshold")):
            given = case["settings"]
            fields = {name: given[name] for name in ("steps", "alg", "alg_temp", "top_p", "top_k", "threshold")}
            fields |= {"max_new_tokens": given["gen_length"], "block_size": given["block_length"]}
            choice = server.complete(case["prompt_ids"], **fields, dual_cache=given["cache"] == "dual")["choices"][0]
            assert choice["text"] == case["text"], case["name"]


def test_a_field_that_has_no_effect_is_logged_once(server):
    for _ in range(2):
        last = server.chat(max_tokens=1, entropy_bound=0.1, remask_rate=0.1)["id"].rpartition("-")[2]
    wait_for(lambda: last in server.log())
    assert server.log().count("entropy_bound has no effect: it needs unmask_policy entropy_bounded") == 1
    assert "remask_rate has no effect" not in server.log()  # That is its default.


@pytest.mark.parametrize(
    ("given", "policy"),
    [
        ({"alg": "topk_margin"}, "margin"),
        ({"alg": "maskgit_plus", "unmask_policy": "confidence"}, "confidence"),
        ({"alg": "confidence_threshold", "threshold": 0.9}, "threshold"),
        ({"remasking": "random"}, "random"),
        ({"remasking_strategy": "low_confidence_dynamic"}, "threshold"),
    ],
)
def test_the_official_names_of_policies(given, policy):
    assert translate_official_fields(given)["unmask_policy"] == policy


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"alg": "origin"}, "Use entropy, maskgit_plus"),
        ({"alg": ["entropy"]}, "not supported"),
        ({"alg": "entropy", "threshold": 0.9}, "and alg sets it to 'entropy'"),
        ({"cfg": 1, "cfg_scale": 2}, "Send only one"),
        ({"alg_temp": 0.5}, "not sampled"),
        ({"block_size": -1}, "block_length"),
    ],
)
def test_official_fields_that_cannot_be_honoured_are_refused(server, fields, said):
    assert said in error_of(server.post(CHAT, chat_body(**fields)))["message"]
