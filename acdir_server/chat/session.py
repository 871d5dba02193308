"""Turns of a conversation: drawn in a terminal, or as plain text into a pipe."""

import contextlib
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from acdir_server.chat.canvas import Canvas, harmless
from acdir_server.chat.options import ChatOptions
from acdir_server.chat.sources import Messages, Source
from acdir_server.errors import GenerationError, RequestError

_DEMO_PACE_S = 0.06  # The demo would otherwise finish too quickly to watch.
_FRAME_S = 0.04


class Session:
    def __init__(self, source: Source, options: ChatOptions, console: Console) -> None:
        self._source = source
        self._console = console
        self._system = [{"role": "system", "content": options.system}] if options.system else []
        self._turns: list[dict[str, str]] = []
        self._keeps_history = not source.is_demo if options.history is None else options.history
        self._pace_s = _DEMO_PACE_S * source.is_demo if options.pace_s is None else options.pace_s

    def answer(self, prompt: str) -> None:
        question = {"role": "user", "content": prompt}
        show = self._draw if self._console.file.isatty() else self._print
        text = show([*self._system, *self._turns, question])
        if self._keeps_history:
            self._turns += [question, {"role": "assistant", "content": text}]

    def converse(self) -> None:
        """Read and answer prompts until end of input. A failed answer does not end the conversation."""
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Gives `input` line editing.
        stderr = Console(stderr=True, highlight=False, markup=False, emoji=False, style="dim")
        kind = ", a small demo model for arithmetic word problems" if self._source.is_demo else ""
        stderr.print(
            f"{harmless(self._source.model)}{kind}. /clear starts afresh, Ctrl-C stops an answer, Ctrl-D leaves."
        )
        while True:
            try:
                prompt = self._read(stderr)
                if prompt == "/clear":
                    self._turns.clear()
                elif prompt:
                    self.answer(prompt)
            except EOFError:
                return stderr.print()
            except KeyboardInterrupt:
                stderr.print("\nStopped. Ctrl-D leaves.")
            except (GenerationError, RequestError) as error:
                hint = " /clear forgets the earlier turns." if self._turns and isinstance(error, RequestError) else ""
                stderr.print(harmless(f"{error}{hint}"), style="not dim red")

    def _read(self, stderr: Console) -> str:
        if self._console.file.isatty():
            return input("> ").strip()
        stderr.print("> ", end="")  # `input` would write the prompt to the redirected stdout.
        return input().strip()

    def _print(self, messages: Messages) -> str:
        text = ""
        with contextlib.closing(self._source.ask(messages, trace=False)) as updates:
            for update in updates:
                print(update.text, end="", flush=True)
                text += update.text
        print(flush=True)
        return text

    def _draw(self, messages: Messages) -> str:
        canvas, text, stats, drawn = Canvas(), "", dict[str, Any](), 0.0
        live = Live(canvas, console=self._console, auto_refresh=False, transient=True)
        with contextlib.closing(self._source.ask(messages, trace=True)) as updates, live:
            for update in updates:
                text, stats = text + update.text, update.stats or stats
                if update.step:
                    time.sleep(max(drawn + self._pace_s - time.monotonic(), 0))
                    canvas.apply(update.step)
                    # Limit the frame rate: without pacing, a GPU runs passes faster than a terminal can draw.
                    if self._pace_s or time.monotonic() > drawn + _FRAME_S:
                        live.refresh()
                        drawn = time.monotonic()
        self._console.print(canvas.marked(text), soft_wrap=True)
        self._console.print(Text(_summary(stats, canvas.changes), "dim"))
        return text


def _summary(stats: dict[str, Any], changes: list[tuple[str, str]]) -> str:
    parts = [f"{stats['forward_passes']} passes", f"{stats['generation_elapsed_s']:.2f} s"]
    if stats["remask_method"] != "actor_only":
        parts.append(f"{stats['remask_count']} remasked by {harmless(stats['remask_method'])}")
    if stats.get("unmask_policy") == "critic":
        parts.append("gated by the critic")
    if stats.get("tries", 0) > 1:
        parts.append(f"try {stats['kept_try'] + 1} of {stats['tries']} kept")
    if stats.get("answer_score") is not None:
        parts.append(f"{stats['answer_score']:.0%} likely right")
    parts += [f"{before!r} → {after!r}" for before, after in changes[:8]]
    if len(changes) > 8:
        parts.append(f"{len(changes) - 8} more changes")
    if stats["finish_reason"] == "length":
        parts.append("cut short: raise --max_tokens or --gen_length")
    return ", ".join(parts)
