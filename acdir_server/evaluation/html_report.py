"""One self-contained page: the tables, the figure, and the two answers to each rescued or broken problem."""

import base64
import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

import jinja2

from acdir_server.evaluation.comparison import Comparison, sweeps_without_effect
from acdir_server.evaluation.folder import RunFolder
from acdir_server.evaluation.predictions import Prediction, mean_of, samples_of
from acdir_server.metrics.tables import cell_text

MAX_SHOWN = 50  # Applies separately to a cell's rescued and broken problems.
_LONGEST_DIFF = 3000  # Words. The comparison takes quadratic time.
_PNG_WIDTH = slice(16, 20)  # Where a PNG file holds its width in pixels.


@dataclass
class _Rewrite:
    """A token that was remasked, edited or banned."""

    position: int
    at_pass: int  # From 1, as the playground and `acdir chat` count.
    was: str
    score: float | Literal["edit", "ban"]  # Only a remask has a score.
    became: str | None = None


def render_page(
    folder: Path,
    by_task: Mapping[str, list[Comparison]],
    tables: Mapping[str, tuple[list[str], list[list[Any]]]],
    notes: Sequence[str],
    png: bytes,
) -> bytes:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["cell"] = cell_text
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    tasks = [
        {
            "name": task,
            "table": tables[task],
            "notes": list(sweeps_without_effect(lines)),
            "pairs": [_pair(folder, line) for line in lines if line.rescued or line.broken],
        }
        for task, lines in by_task.items()
    ]
    picture = {"data": base64.b64encode(png).decode(), "width": int.from_bytes(png[_PNG_WIDTH])}
    return template.render(title=folder.name, tasks=tasks, notes=notes, picture=picture).encode(errors="replace")


def _pair(folder: Path, line: Comparison) -> dict[str, Any]:
    baseline = line.baseline or line.cell
    with RunFolder(folder / baseline.folder).stored() as old, RunFolder(folder / line.cell.folder).stored() as new:
        problems = [
            _problem(change, old[index], new[index])
            for change, keys in (("rescued", line.rescued), ("broken", line.broken))
            for index in (int(key[-1]) for key in keys[:MAX_SHOWN])
        ]
    counts = {"rescued": len(line.rescued), "broken": len(line.broken)}
    return {"names": (baseline.name, line.cell.name), "problems": problems, **counts}


def _problem(change: str, old: Prediction, new: Prediction) -> dict[str, Any]:
    """Return a problem's data for the page. Of several samples, use the first pair that changed in this direction."""
    sign = 1 if change == "rescued" else -1
    pairs = list(itertools.product(samples_of(old), samples_of(new)))
    pairs = [*zip(samples_of(old), samples_of(new), strict=False), *pairs]
    shown = next((pair for pair in pairs if sign * (pair[1]["score"] - pair[0]["score"]) > 0), pairs[0])
    differing = _differing(*(sample["text"] for sample in shown))
    answers = [_answer(*each) for each in zip((old, new), shown, differing, strict=True)]
    return {"change": change, "answers": answers, **{name: new[name] for name in ("id", "question", "references")}}


def _answer(prediction: Prediction, sample: dict[str, Any], differing: set[int]) -> dict[str, Any]:
    tokens, rewrites = _replay(sample)
    return {
        "correct": sample["correct"],
        "score": sample["score"],
        "extracted": sample["extracted"],
        "refusal": prediction.get("refusal"),
        "samples": len(samples_of(prediction)),
        "mean": mean_of(prediction, "score"),
        "stats": sample["stats"],
        "likelihoods": list(zip(ascii_uppercase, sample.get("loglikelihoods", ()), strict=False)),
        "pieces": _pieces(sample["text"], differing, tokens, rewrites),
        "rewrites": rewrites,
        "has_trace": "trace" in sample,
    }


def _replay(sample: dict[str, Any]) -> tuple[dict[int, str], list[_Rewrite]]:
    """Return the final token of each position, and the rewrites that led to the try that was kept."""
    tokens: dict[int, str] = {}
    rewrites: list[_Rewrite] = []
    pending: dict[int, _Rewrite] = {}
    ended: list[list[_Rewrite]] = []  # The rewrites of each earlier try.
    origin: list[_Rewrite] = []  # The rewrites of the try that the present one went back to.
    kept = sample["stats"].get("kept_try") or 0
    for step in (step for step in sample.get("trace", ()) if step.get("try", 0) <= kept):
        number = step["pass"] + 1
        for commit in step["commits"]:
            tokens[commit["position"]] = commit["token"]
            if "restored_from_pass" in commit:
                rewrites += [each for each in origin if each.position == commit["position"]]
            elif commit["position"] in pending:
                pending.pop(commit["position"]).became = commit["token"]
        for edit in step.get("edits", ()):
            rewrites.append(_Rewrite(edit["position"], number, tokens[edit["position"]], "edit", edit["token"]))
            tokens[edit["position"]] = edit["token"]
        for remask in step["remasks"]:
            rewrites.append(_Rewrite(remask["position"], number, remask["token"], remask["score"]))
            pending[remask["position"]] = rewrites[-1]
        if step.get("try", 0) < kept and (reopened := set(step.get("reopened", ()))):
            ended.append(rewrites)
            tokens = {position: token for position, token in tokens.items() if position not in reopened}
            rewrites, pending = [each for each in rewrites if each.position not in reopened], {}
            if banned := step.get("banned"):
                position, origin = banned["position"], ended[banned["try"]]
                pending[position] = _Rewrite(position, number, banned["token"], "ban")
                earlier_bans = [each for each in origin if (each.position, each.score) == (position, "ban")]
                rewrites += [*earlier_bans, pending[position]]
    return tokens, sorted(rewrites, key=lambda each: each.at_pass)


def _differing(left: str, right: str) -> tuple[set[int], set[int]]:
    """Return, for each text, the character offsets of the words that the other text lacks."""
    words = [list(re.finditer(r"\w+|\S", text))[:_LONGEST_DIFF] for text in (left, right)]
    first, second = ([word[0] for word in each] for each in words)
    matcher = difflib.SequenceMatcher(None, first, second, autojunk=False)
    found: tuple[set[int], set[int]] = set(), set()
    for kind, *bounds in matcher.get_opcodes():
        for side, (start, stop) in enumerate((bounds[:2], bounds[2:])):
            if kind != "equal" and start < stop:
                found[side].update(range(words[side][start].start(), words[side][stop - 1].end()))
    return found


def _pieces(text: str, differing: set[int], tokens: dict[int, str], rewrites: list[_Rewrite]) -> list[dict[str, Any]]:
    """Split the text into runs of one style. Each rewritten token is its own run, with the tokens that it replaced."""
    position_at: dict[int, int] = {}
    rewritten, offset = {each.position for each in rewrites}, 0
    for position, token in sorted(tokens.items()):
        # Skip a token that is not found: it is part of a character, or the reply omits it.
        core = token.strip()
        start = text.find(core, offset, offset + len(token) + 8)
        if core and start >= 0:
            offset = start + len(core)
            position_at |= dict.fromkeys(range(start, offset), position) if position in rewritten else {}
    runs = itertools.groupby(enumerate(text), lambda each: (position_at.get(each[0]), each[0] in differing))
    pieces, previous = [], None
    for (at, differs), run in runs:
        replaced = [each.was for each in rewrites if each.position == at != previous and each.was != each.became]
        characters = "".join(character for _, character in run)
        pieces.append({"text": characters, "differs": differs, "rewritten": at is not None, "replaced": replaced})
        previous = at
    return pieces
