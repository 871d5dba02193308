"""Renders a decoding trace in a terminal."""

import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, SegmentLines
from rich.text import Text

MASK, END = "░", "∎"
REMASKED, CHANGED, KEPT, FRESH = "red strike", "bold green underline", "underline", "bold cyan"
_LONGEST_DRAWN_WHOLE = 1024  # A longer canvas is drawn only up to the current block.
_ALIGNMENT = 256  # Drawing starts and stops at multiples of this many positions, to keep line breaks stable.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Return the text with control characters replaced, except for newlines and tabs."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r\n", "\n"))


class _Try(NamedTuple):
    """A judged try, to which a later pass may return."""

    cells: list[tuple[str, str]]
    changes: list[tuple[int, str, str]]
    first_ids: dict[int, int]


class Canvas:
    """A rich renderable. A canvas taller than the terminal shows the lines around the current block."""

    def __init__(self) -> None:
        self.passes = 0
        self._changes: list[tuple[int, str, str]] = []  # Position, old token and new token.
        self._cells: list[tuple[str, str]] = []  # Text and style.
        self._tries: list[_Try] = []
        self._try = 0
        self._origin: int | None = None  # The try that the latest backtrack went back to.
        self._banned: dict[int, str] = {}  # The banned token by position, until it is replaced.
        self._first_ids: dict[int, int] = {}
        self._fresh: set[int] = set()
        self._ends: list[int] = []
        self._block_length = self._block_offset = self._block = 0

    @property
    def changes(self) -> list[tuple[str, str]]:
        """The old and new token of each refill, edit and ban that led to the present canvas."""
        return [(before, after) for _, before, after in self._changes]

    def apply(self, step: dict[str, Any]) -> None:
        if shape := step.get("canvas"):
            self._cells = [(MASK, "dim")] * shape["length"]
            self._ends, self._block_length = shape["end_token_ids"], shape["block_length"]
            self._block_offset = shape.get("block_offset", 0)
        self._cells += [(MASK, "dim")] * (step.get("length", 0) - len(self._cells))  # A sampler has grown the canvas.
        self.passes, self._block, self._fresh = step["pass"] + 1, step["block"], set()
        self._try = step.get("try", 0)
        self._erase(step.get("rejected", ()))
        for commit in (*step["commits"], *step.get("edits", ())):
            if "restored_from_pass" in commit:
                self._restore(commit["position"])
            else:
                self._write(commit)
        for remask in step["remasks"]:
            self._cells[remask["position"]] = (self._cells[remask["position"]][0], REMASKED)
        if "answer_score" in step:
            self._end_try(step)

    def _write(self, commit: dict[str, Any]) -> None:
        position, token = commit["position"], commit["token_id"]
        if position in self._first_ids:
            style = KEPT if token == self._first_ids[position] else CHANGED
            if position in self._banned:
                self._changes.append((position, self._banned.pop(position), commit["token"]))
            elif token != commit.get("previous_token_id", token):
                self._changes.append((position, commit["previous_token"], commit["token"]))
        else:
            style = "dim" if token in self._ends else ""
            self._first_ids[position] = token
            self._fresh.add(position)
        self._cells[position] = (self._spelling(commit), style)

    def _restore(self, position: int) -> None:
        origin = self._tries[self._origin or 0]
        self._cells[position], self._first_ids[position] = origin.cells[position], origin.first_ids[position]
        self._changes += [change for change in origin.changes if change[0] == position]

    def _erase(self, positions: Collection[int]) -> None:
        for position in positions:
            self._cells[position] = (MASK, "dim")
            self._first_ids.pop(position, None)
        if positions:
            self._changes = [change for change in self._changes if change[0] in self._first_ids]

    def _end_try(self, step: dict[str, Any]) -> None:
        self._erase(self._banned)  # The reply may have ended before the banned position.
        self._banned = {}
        self._tries.append(_Try(self._cells.copy(), self._changes.copy(), self._first_ids.copy()))
        if "kept_try" in step:
            self._try = step["kept_try"]
            self._cells, self._changes, self._first_ids = self._tries[self._try]
        self._erase(step.get("reopened", ()))
        if banned := step.get("banned"):
            position, self._origin = banned["position"], banned["try"]
            self._banned[position], self._first_ids[position] = banned["token"], banned["token_id"]
            self._cells[position] = (self._spelling(banned), REMASKED)

    def _spelling(self, token: dict[str, Any]) -> str:
        return END if token["token_id"] in self._ends else harmless(token["token"])

    def marked(self, answer: str) -> Text:
        """Return the final answer with the canvas's styles, up to the first token that is a partial character."""
        text, start = Text(harmless(answer)), 0
        for token, style in self._cells:
            if not text.plain.startswith(token, start):
                break
            text.stylize(style, start, start + len(token))
            start += len(token)
        return text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        room, length = max(console.height - 2, 1), len(self._cells)
        bounds = (block * self._block_length - self._block_offset for block in (self._block, self._block + 1))
        block_start, block_stop = (min(max(bound, 0), length) for bound in bounds)
        reach = length if length <= _LONGEST_DRAWN_WHOLE else min(block_stop + -block_stop % _ALIGNMENT, length)
        # Only a screenful on either side of the block's start is laid out, however long the canvas is.
        screenful = room * options.max_width
        start = self._position_after(range(block_start, -1, -1), screenful) // _ALIGNMENT * _ALIGNMENT
        stop = self._position_after(range(block_start, reach + 1), screenful)

        def lines(end: int) -> list[list[Segment]]:
            return console.render_lines(self._text(start, min(end, stop)), options.update(height=None), pad=False)

        # Show the block's end on the second-last line, since its last word may wrap. Keep the block's start visible.
        first = max(min(len(lines(block_stop)) + 1 - room, len(lines(block_start)) - 1), 0)
        yield SegmentLines(lines(stop)[first : first + room], new_lines=True)
        place = f"pass {self.passes}" + (f", try {self._try + 1}" if self._try else "")
        struck = "remasked" if self._origin is None else "remasked or banned"
        legend = f"[dim]{place}[/]  [{REMASKED}]{struck}[/]  [{CHANGED}]changed[/]  [{KEPT}]came back the same"
        yield Text(no_wrap=True, overflow="crop").append(Text.from_markup(legend))

    def _position_after(self, positions: range, characters: int) -> int:
        """Return the first of `positions` at which the cells passed total `characters`, or else the last."""
        for position in positions[:-1]:
            if characters <= 0:
                return position
            characters -= len(self._cells[position][0]) if position < len(self._cells) else 0
        return positions[-1]

    def _text(self, start: int, stop: int) -> Text:
        runs = itertools.groupby(range(start, stop), lambda at: FRESH if at in self._fresh else self._cells[at][1])
        return Text.assemble(*(("".join(self._cells[at][0] for at in run), style) for style, run in runs))
