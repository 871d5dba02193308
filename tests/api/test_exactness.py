"""The faults that diffusion servers are known for, ruled out over a socket."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.api.harness import QUESTION, Server, text_of, tiny_flags
from tests.test_golden import settings_of

MODES = ["full_window", "block_cache", "dual_cache", "truncate_future"]


def commits_of(choice):
    return [commit for step in choice["acdir"]["trace"] for commit in step["commits"]]


@pytest.mark.slow
def test_the_golden_cases_all_at_once(tiny_llada, golden, tmp_path):
    def ask(case):
        choice = server.choice(case["messages"], **settings_of(case))
        return text_of(choice), choice["finish_reason"], choice["acdir"]["prompt_tokens"]

    cases = [case for case in golden["cases"] if not case["adapter"]]
    variables = {"ACDIR_SERVER_REQUEST_LOG": "off"}
    with Server(tmp_path, "--ckpt_path", tiny_llada, env=variables) as server, ThreadPoolExecutor(32) as threads:
        answers = list(threads.map(ask, cases))
    assert answers == [(case["text"], case["finish_reason"], len(case["prompt_ids"])) for case in cases]
    assert "status=ok" not in server.log() and "demonstration" not in server.log()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.slow
def test_a_prompt_of_any_length_gets_the_same_text_alone_and_among_others(server, mode):
    ids = server.ask("/tokenize", {"messages": [{"role": "user", "content": QUESTION}]})["tokens"]
    prompts = [ids[-length:] for length in (1, 7, 8, 9, 15, 16, 17, len(ids))]
    fields = {"gen_length": 12, "block_length": 8, "llada_fast_mode": mode, "ignore_eos": True, "trace": True}
    together = server.complete(prompts, **fields)["choices"]
    assert [text_of(each) for each in together] == [
        text_of(server.complete(p, **fields)["choices"][0]) for p in prompts
    ]
    for choice in together:
        # The text is what was committed on the canvas, so none of it is the prompt's tail.
        canvas = {commit["position"]: commit["token_id"] for commit in commits_of(choice)}
        spelt = server.ask("/detokenize", {"tokens": [canvas[position] for position in range(12)]})["prompt"]
        assert spelt.replace("<|eot_id|>", "").replace("<|endoftext|>", "") == text_of(choice)


@pytest.mark.slow
def test_nothing_follows_the_end_token_and_later_blocks_are_not_decoded(server):
    fields = {"gen_length": 96, "block_length": 16, "remask_method": "actor_only"}
    short, whole = server.choice(**fields), server.choice(**fields, ignore_eos=True, logprobs=True)
    tokens = [each["token"] for each in whole["logprobs"]["content"]]
    end = next(index for index, token in enumerate(tokens) if token in ("<|eot_id|>", "<|endoftext|>"))
    assert (text_of(short), short["acdir"]["completion_tokens"]) == ("".join(tokens[:end]), end)
    assert short["acdir"]["forward_passes"] <= (end // 16 + 1) * 8 < whole["acdir"]["forward_passes"]


def test_a_threshold_that_nothing_clears_still_ends(server):
    fields = {"unmask_policy": "threshold", "confidence_threshold": 1, "remask_method": "actor_only"}
    row = server.choice("zq xj", gen_length=12, ignore_eos=True, **fields)["acdir"]
    assert row["completion_tokens"] == 12 >= row["forward_passes"]


@pytest.mark.slow
def test_no_mask_is_left_even_in_one_step_with_a_bias_for_it(server):
    mask = server.http.get("/tokenizer_info").json()["mask_token_id"]
    choice = server.choice(steps=1, gen_length=32, ignore_eos=True, logit_bias={mask: 100}, trace=True)
    assert {commit["position"] for commit in commits_of(choice)} == set(range(32))
    assert mask not in {commit["token_id"] for commit in commits_of(choice)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's peak memory from /proc")
@pytest.mark.slow
def test_sampling_holds_logits_only_for_the_rows_being_decided_and_needs_no_transformers(tmp_path):
    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])

    size, prompt = 126464, [5] * 2000  # LLaDA's vocabulary: logits for the whole prompt would take a gigabyte.
    flags = tiny_flags(tmp_path, embedding_size=size, vocab_size=size)
    with Server(tmp_path, *flags, env={"PYTHONPROFILEIMPORTTIME": 1}) as server:
        before = peak_bytes()
        server.complete(prompt, gen_length=16, steps=2, temperature=1, top_p=0.9)
        assert peak_bytes() - before < len(prompt) * size * 4 / 3
    assert " torch\n" in server.log() and " transformers\n" not in server.log()
