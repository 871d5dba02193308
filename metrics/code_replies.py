"""Finding the Python in a reply: in its code blocks or among its prose, and without its demonstration."""

import ast
import re
import textwrap
import warnings
from collections.abc import Callable

_FENCED = re.compile(
    r"(?:```|^~~~)[ \t]*([\w+]*)[^\n`]*\n(.*?)(?:^[ \t]*(?:```|~~~)|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE
)
_END_OF_PROGRAM = re.compile(r"\[DONE\]|```|\[/PYTHON\]|</code>")
_START_OF_PROGRAM = re.compile(r"^(?:(?:async )?def |class \w+[(:]|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_UNINDENTED = re.compile(r"^(?=\S)", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
_MOST_CUTS = 200


def statements(code: str) -> list[ast.stmt] | None:
    """None if it is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def code_in(reply: str, defines: Callable[[str], bool]) -> str:
    """The last block that `defines` the function, after the helpers of earlier ones. Else the first, or the reply."""
    blocks = [code for language, code in _FENCED.findall(reply) if language.lower()[:2] in ("", "py")]
    blocks = [code for code in blocks if not code.lstrip().startswith(">>>")]
    unfenced = _END_OF_PROGRAM.split(re.sub(r"^\s*\[(?:BEGIN|PYTHON)\]", "", reply))[0]
    parts = [_without_introduction(unfenced), *blocks]
    defining = [index for index, code in enumerate(parts) if defines(code)]
    if not defining:
        return blocks[0] if blocks else unfenced
    # A later block that returns nothing only quotes the signature.
    last = max(defining, key=lambda index: (bool(re.search(r"\b(?:return|yield)\b", parts[index])), index))
    helpers = [_definitions(code) for code in blocks[: max(last - 1, 0)] if not defines(code)]
    return "".join(helpers) + textwrap.dedent(parts[last])


def without_afterword(code: str) -> str:
    """The code up to the prose that follows it, or up to where it tries its own functions out."""
    ends = [len(code), *reversed([found.start() for found in _UNINDENTED.finditer(code)][1:_MOST_CUTS])]
    for end in ends:
        if (body := statements(code[:end])) is not None:
            defined = max((each.lineno for each in body if isinstance(each, _DEFINITIONS)), default=len(code))
            trial = next((each.lineno for each in body if each.lineno > defined and _is_trial(each)), None)
            # A function that the cut would take away is damaged, and its own error says more.
            is_whole = not _START_OF_PROGRAM.search(code, end) or any(
                isinstance(each, _DEFINITIONS[:3]) for each in body
            )
            return "\n".join(code[:end].split("\n")[: trial and trial - 1]) if is_whole else code
    return code


def _without_introduction(text: str) -> str:
    start = _START_OF_PROGRAM.search(text)
    return text[start.start() :] if start and statements(text[: start.start()]) is None else text


def _definitions(code: str) -> str:
    body = statements(textwrap.dedent(code)) or []
    return "".join(f"{ast.unparse(each)}\n" for each in body if isinstance(each, _DEFINITIONS))


def _is_trial(statement: ast.stmt) -> bool:
    names = {each.id for each in ast.walk(statement) if isinstance(each, ast.Name)}
    return isinstance(statement, ast.Assert) or bool(names & {"print", "input", "unittest"})
