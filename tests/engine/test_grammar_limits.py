"""No form can crash or stall the engine, run for ever, or come out as another text."""

import json
import subprocess
import sys

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.errors import GenerationError, OverloadedError, RequestError
from acdir_server.settings import RequestSettings
from acdir_server.text.grammar import limits
from acdir_server.text.grammar.cursor import GrammarCursor
from tests.api.harness import wait_for

TROUBLESOME = ["<|eot_id|>", "<|mdm_mask|>", "<|MASK|>", "<|endoftext|>", "<think>", "e\u0301", "\u09df", "\u212b", " "]


def fork_servers():
    return {each for each in psutil.Process().children() if "grammar.host" in " ".join(each.cmdline())}


def forks():
    return {fork for each in fork_servers() for fork in each.children()}


def chain(links, wrap, levels=50, reference="#/$defs/d{}", label=lambda index: {}):
    def link(index):
        schema = {"$ref": reference.format(index + 1)}
        for _ in range(levels):
            schema = wrap(schema)
        return schema | label(index)

    definitions = {f"d{index}": link(index) for index in range(links)} | {f"d{links}": label(links)}
    return {"$defs": definitions, "$ref": reference.format(0)}


@pytest.mark.parametrize(
    "wrap", [lambda own: {"items": own}, lambda own: {"prefixItems": [own]}, lambda own: {"anyOf": [own]}]
)
def test_depth_counts_through_references(engine, wrap):
    assert engine.generate("a", guided_json=chain(3, wrap, 20), gen_length=2).status == "ok"
    with pytest.raises(RequestError, match="deeper than 256 levels"):
        engine.generate("a", guided_json=chain(20, wrap, 20))


def test_a_crash_of_the_compiler_is_a_refusal(engine):
    """The count of depth does not follow anchors, so this one overflows llguidance's stack."""
    deep = chain(50, lambda own: {"items": own}, 50, "#a{}", lambda index: {"$anchor": f"a{index}"})
    with pytest.raises(RequestError, match="too complex"):
        engine.generate("a", guided_json=deep)
    assert engine.generate("a", guided_choice=["yes"], gen_length=4).text == "yes"


def test_a_grammar_that_fails_later_fails_only_its_own_request(engine):
    forms = ["[ab][cd]((a{1000}){1000}){1000}", "[ab]{6}"]
    jobs = [engine.planner.jobs(["a"], RequestSettings(guided_regex=each, gen_length=8))[0] for each in forms]
    with pytest.raises(GenerationError, match=r"finding its next token|too complex") as raised:
        engine.run(jobs)
    assert [(each.status, len(each.text)) for each in raised.value.results][1] == ("ok", 6)


def test_a_grammar_has_a_limit_of_memory_and_results_hold_no_process(engine):
    wait_for(lambda: engine.generate("a", gen_length=1) and not forks())
    jobs = engine.planner.jobs(["a"], RequestSettings(guided_regex="[ab]{4}", gen_length=4, n=3))
    (fork,) = forks()
    assert fork.rlimit(psutil.RLIMIT_AS)[1] <= fork.parent().memory_info().vms + limits.MEMORY_BYTES + 2**24
    results = engine.run(jobs)
    wait_for(lambda: not forks())
    assert [each.text for each in engine.run(jobs)] == [each.text for each in results]


def test_beyond_the_memory_for_all_grammars_quick_ones_compile_again_and_slow_ones_wait(engine, monkeypatch):
    monkeypatch.setattr(limits, "ALL_MEMORY_BYTES", 0)
    assert engine.generate("a", guided_choice=["yes"], gen_length=4).text == "yes"
    monkeypatch.setattr(engine.config.grammars, "compile_quickly", lambda grammar: False)
    with pytest.raises(OverloadedError):
        engine.generate("a", guided_choice=["yes"])


def test_the_fork_server_comes_back_after_a_kill_and_ends_with_its_engine(checkpoint):
    others = fork_servers()
    with Engine(checkpoint, device="cpu") as engine:
        for _ in range(2):
            for each in fork_servers() - others:
                each.kill()
                wait_for(lambda killed=each: not killed.is_running())
            assert engine.generate("a", guided_choice=["yes"], gen_length=4).text == "yes"
        (own,) = fork_servers() - others
    wait_for(lambda: not own.is_running())


@pytest.mark.slow
def test_a_script_needs_no_main_guard(checkpoint, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"from acdir_server import Engine\nengine = Engine({str(checkpoint)!r}, device='cpu')\n"
        "print(engine.generate('a', guided_choice=['yes'], gen_length=4).text)"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=200).stdout == "yes\n"


def test_a_sequence_whose_tokens_are_all_rejected_ends(engine, monkeypatch):
    monkeypatch.setattr(GrammarCursor, "take", lambda self, length, tokens: 0)
    with pytest.raises(GenerationError, match="cannot spell") as raised:
        engine.generate("a", guided_regex="a+", gen_length=4)
    assert raised.value.results[0].stats["forward_passes"] < 50


@pytest.mark.parametrize("family", ["llada", "sdar"])
@settings(max_examples=12)
@given(st.lists(st.sampled_from(TROUBLESOME) | st.text(max_size=2), max_size=3).map("".join), st.booleans())
def test_forced_text_comes_out_exactly(family_engine, family, text, as_json):
    form = {"guided_json": {"const": text}} if as_json else {"guided_choice": [text]}
    result = family_engine(family).generate("a", **form, gen_length=64)
    assert (json.loads(result.text) if as_json else result.text, result.finish_reason) == (text, "stop")


def test_every_special_token_and_every_normalised_text_is_spelt_out(engine):
    assert engine.generate("a", guided_choice=["".join(TROUBLESOME)], gen_length=96).text == "".join(TROUBLESOME)


def test_thousands_of_choices(engine):
    assert 0 <= int(engine.generate("a", guided_choice=list(map(str, range(4000))), gen_length=8).text) < 4000
