"""`acdir chat`, through pipes and a pseudo-terminal."""

import contextlib
import io
import os
import pty
import select
import signal
import subprocess
import sys

import pytest
from rich.console import Console

from acdir_server import Engine
from acdir_server.chat.canvas import MASK, REMASKED, Canvas, harmless
from acdir_server.chat.session import _summary
from acdir_server.commands import main
from tests.api.harness import QUESTION, ROOT, environment, tiny_flags, wait_for
from tests.playground.conftest import KEY
from tests.playground.gated import canvases, gated_flags, goes_back_to_an_earlier_try


def chat(capsys, *arguments):
    status = main(["chat", *map(str, arguments)])
    return status, *capsys.readouterr()


@contextlib.contextmanager
def terminal(server, *flags):
    """Yields a function that types keys, and returns what appears up to an expected text."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "acdir_server", "chat", "--url", server.url, *map(str, flags)]
    variables = environment(ACDIR_API_KEY=KEY, TERM="xterm", COLUMNS=200, PYTHONUTF8=1, NO_COLOR="")
    process = subprocess.Popen(command, cwd=ROOT, env=variables, stdin=theirs, stdout=theirs, stderr=theirs)

    def exchange(keys, expected):
        os.write(ours, keys.encode())
        seen = b""
        while expected.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 65536)
        return seen.decode(errors="replace")

    try:
        exchange("", "> ")
        yield process, exchange
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_a_pipe_gets_the_plain_answer_from_a_server_and_from_this_process(server, capsys, monkeypatch):
    wanted = (0, server.choice(max_tokens=12, temperature=1.5, seed=4)["message"]["content"] + "\n", "")
    flags = ["--max_tokens", 12, "--temperature", 1.5, "--seed", 4]
    assert chat(capsys, QUESTION, "--url", server.url, "--api_key", KEY, *flags) == wanted
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(QUESTION.encode() + b"\n")))
    assert chat(capsys, "--device", "cpu", *flags) == wanted


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--api_key", "wrong"], "Give --api_key"),
        ([" "], "The prompt is empty"),
        (["hi", "--device", "cpu"], "--device cannot be sent to --url"),
        (["hi", "--api_key", KEY, "--gen_length", 10**6], "maximum context length"),
    ],
)
def test_a_mistake_is_named(server, capsys, arguments, message):
    status, out, error = chat(capsys, "--url", server.url, *arguments)
    assert (status, out) == (2, "") and message in error


@pytest.mark.slow
def test_a_terminal_shows_the_canvas_keeps_the_history_and_survives_an_interrupt(server):
    flags = ["--history", "--pace_s", 0.001, "--remask_method", "random", "--remask_rate", 1, "--seed", 77]
    with terminal(server, *flags, "--block_steps", 4) as (process, exchange):
        screen = exchange(QUESTION + "\n", "\n> ")
        assert MASK in screen and "\x1b[9;31m" in screen.replace("\x1b[9;31mremasked", "")
        assert "remasked by random" in screen
        exchange("And now?\n", "pass 1\x1b")
        process.send_signal(signal.SIGINT)
        exchange("", "\n> ")
        wait_for(lambda: len(server.rows(seed=77)) == 2)
        exchange("/clear\n", "> ")
        exchange(QUESTION + "\n", "\n> ")
        exchange("\x04", "\n")
        assert process.wait(30) == 0
    first, second, third = server.rows(seed=77)
    assert second["prompt_chars"] > first["prompt_chars"] + first["output_chars"]
    assert third["prompt_sha256"] == first["prompt_sha256"]


def test_a_canvas_fits_the_terminal_follows_its_block_and_shows_tokens_as_text():
    canvas, console = Canvas(), Console(file=io.StringIO(), width=40, height=6)
    commit = {"position": 900, "token_id": 7, "token": " [red]\x1b[2J:cat: "}
    shape = {"length": 1024, "block_length": 32, "end_token_ids": []}
    canvas.apply({"pass": 0, "block": 28, "commits": [commit], "remasks": [], "canvas": shape})
    console.print(canvas)
    drawn = console.file.getvalue()
    assert "[red]\N{REPLACEMENT CHARACTER}[2J:cat:" in drawn and len(drawn.splitlines()) <= 6


@pytest.mark.parametrize(("block_length", "filled"), [(4, 8), (4, 20_000), (100_000, 8)])
def test_a_frame_lays_out_only_the_tokens_near_the_screen(block_length, filled, monkeypatch):
    canvas, console, laid_out = Canvas(), Console(file=io.StringIO(), width=40, height=8), []
    render_lines = console.render_lines
    monkeypatch.setattr(
        console, "render_lines", lambda text, *rest, **more: laid_out.append(text) or render_lines(text, *rest, **more)
    )
    commits = [{"position": at, "token_id": 7, "token": f" {at}"} for at in range(filled)]
    shape = {"length": 100_000, "block_length": block_length, "block_offset": 3, "end_token_ids": []}
    block = (filled + 2) // block_length
    canvas.apply({"pass": 0, "block": block, "commits": commits, "remasks": [], "canvas": shape})
    console.print(canvas)
    drawn = console.file.getvalue()
    assert str(filled - 1) in drawn and len(drawn.splitlines()) <= 8
    assert max(map(len, laid_out)) < 3000


def test_the_terminals_canvas_ends_on_the_try_that_was_kept_and_follows_edits(family_checkpoint, tmp_path):
    def assert_drawn(result):
        canvas = Canvas()
        for step in result.trace:
            canvas.apply(step)
        drawn = [text for text, _ in canvas._cells[: len(result.token_ids)]]
        assert drawn == [harmless(engine.config.tokenizer.decode([token], False)) for token in result.token_ids]

    _, _, actor, _, critic = tiny_flags(tmp_path, answer_layers=1)
    with Engine(actor, critic_ckpt_path=critic, random_weights=True, device="cpu") as engine:
        results = engine.generate_many(["Why?"], gen_length=8, temperature=1, max_tries=3, n=8, seed=1, trace=True)
        assert any(result.stats["kept_try"] < result.stats["tries"] - 1 for result in results)
        for result in results:
            assert_drawn(result)
    with Engine(family_checkpoint("llada2"), device="cpu") as engine:
        result = engine.generate("Hello", gen_length=24, edit_threshold=0, trace=True)
        assert result.stats["edit_count"]
        assert_drawn(result)


def test_the_terminals_canvas_follows_bans_and_returns_to_earlier_tries(tmp_path):
    _, _, actor, _, critic = gated_flags(tmp_path)
    with Engine(actor, critic_ckpt_path=critic, random_weights=True, device="cpu") as engine:
        results = engine.generate_many(["Why?"], gen_length=4, temperature=1, n=8, seed=1, trace=True)
    assert any(goes_back_to_an_earlier_try(each.trace) for each in results)
    assert any(each.stats["kept_try"] for each in results)
    for result in results:
        canvas, ends, bans = Canvas(), [], [None]
        for step, tokens in zip(result.trace, canvases(result.trace), strict=True):
            canvas.apply(step)
            if "answer_score" in step:
                ends.append(tokens)
                tokens = {at: token for at, token in tokens.items() if at not in step.get("reopened", ())}
            if banned := step.get("banned"):
                bans.append(banned)
                tokens[banned["position"]] = banned["token"]
                assert canvas._cells[banned["position"]][1] == REMASKED
            tokens = ends[step["kept_try"]] if "kept_try" in step else tokens
            assert [text for text, _ in canvas._cells] == [harmless(tokens.get(at, MASK)) for at in range(4)]
        kept = result.stats["kept_try"]
        wanted = [(bans[kept]["token"], ends[kept][bans[kept]["position"]])] if kept else []
        assert canvas.changes[-1:] == wanted
        assert f"gated by the critic, try {kept + 1} of 6 kept" in _summary(result.stats, canvas.changes)
