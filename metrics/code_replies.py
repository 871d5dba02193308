"""Find the Python in a reply, in its code blocks or among its prose."""

import ast
import re
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass

_FENCED = re.compile(
    r"(?:```|^~~~)[ \t]*([\w+]*)[^\n`]*\n(.*?)(?:^[ \t]*(?:```|~~~)|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_END_OF_PROGRAM = re.compile(r"\[DONE\]|```|\[/PYTHON\]|</code>")
_START_OF_PROGRAM = re.compile(r"^(?:(?:async )?def |class \w+[(:]|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_UNINDENTED = re.compile(r"^(?=\S)", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_RETURNS = re.compile(r"\b(?:return|yield)\b")
_MAX_CUTS = 200


@dataclass(frozen=True)
class Blocks:
    """A reply's code: the block that holds the function, and the blocks before and after that."""

    main: str
    earlier: tuple[str, ...] = ()
    later: tuple[str, ...] = ()


def statements(code: str) -> list[ast.stmt] | None:
    """Return the parsed code, or None if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def code_in(reply: str, defines: Callable[[str], bool]) -> Blocks:
    """Return the reply's code. The main block is the last that `defines` the function, else the function's body."""
    blocks = [code for language, code in _FENCED.findall(reply) if language.lower()[:2] in ("", "py")]
    blocks = [code for code in blocks if not code.lstrip().startswith(">>>")]
    unfenced = _END_OF_PROGRAM.split(re.sub(r"^\s*\[(?:BEGIN|PYTHON)\]", "", reply))[0]
    parts = [_strip_leading_prose(unfenced), *blocks]
    if defining := [index for index, code in enumerate(parts) if defines(code)]:
        # A later block that returns nothing only quotes the signature.
        main = max(defining, key=lambda index: (bool(_RETURNS.search(parts[index])), index))
        parts[main] = textwrap.dedent(parts[main])
    elif blocks:
        main = next((index for index, code in enumerate(blocks, 1) if _is_body(code)), 1)
    else:
        return Blocks(unfenced)
    return Blocks(parts[main], tuple(parts[:main]), tuple(parts[main + 1 :]))


def without_afterword(code: str) -> list[ast.stmt] | None:
    """Return the statements before the prose that may follow the code, or None if the code itself is damaged."""
    ends = [len(code), *reversed([found.start() for found in _UNINDENTED.finditer(code)][1:_MAX_CUTS])]
    for end in ends:
        if (body := statements(code[:end])) is not None:
            # If the cut would remove the function, report the code as damaged: its syntax error is more useful.
            is_whole = not _START_OF_PROGRAM.search(code, end) or any(isinstance(each, _DEFINITIONS) for each in body)
            return body if is_whole else None
    return None


def _strip_leading_prose(text: str) -> str:
    start = _START_OF_PROGRAM.search(text)
    return text[start.start() :] if start and statements(text[: start.start()]) is None else text


def _is_body(code: str) -> bool:
    found = _RETURNS.search(code)
    return found is not None and not re.search(r"\bdef ", code[: found.start()])
