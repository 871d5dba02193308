"""Python problems, as HumanEval and MBPP lay them out, and the program that a reply and the tests make."""

import ast
import re
import textwrap
from dataclasses import dataclass

from .code_replies import code_in, statements, without_afterword
from .records import DataError, Record
from .references import parse_cell

TEST_FIELDS = ("test_list", "test", "tests", "test_code", "assertion")
SETUP_FIELDS = ("test_setup_code", "test_imports")
# Where a base model has finished the function and goes on with the file. These are the stops of the Codex paper.
_END_OF_BODY = re.compile(r"\n(?:class|def|#(?!.*\n+[ \t])|if|print|```)")
_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_RUNS_SOMETHING = (ast.Assert, ast.For, ast.While, ast.With, ast.Try)


@dataclass(frozen=True)
class CodeProblem:
    tests: str  # They run after the solution, and raise if it is wrong.
    stub: str = ""  # The start of the function that is asked for. Without one, the reply is a whole program.
    entry_point: str | None = None
    shown_tests: str = ""  # The assertions that the prompt shows, which tell the function's name.

    def programs(self, reply: str) -> list[str]:
        """The ways to read a reply as a program with its tests. The first that compiles is the one to run."""
        reply = reply.replace("\r\n", "\n")
        body = _END_OF_BODY.split(reply)[0]
        if self.stub and re.match(r"\n*(?:\t|  )\s*(?!```)\S", body) and not self._defines(body):
            spaced = re.sub(r"(?m)^\t+", lambda tabs: tabs[0].expandtabs(4), body)  # Stubs are indented with spaces.
            solutions = [self.stub + each for each in (body, spaced, _indented(body))]
        else:
            solutions = self._completions(code_in(reply, self._defines))
        # What is whole goes first, since cutting another reading short could leave the bare stub, which compiles.
        solutions.sort(key=lambda solution: statements(solution) is None)
        return [_hoist_futures(f"{without_afterword(solution)}\n\n{self.tests}\n") for solution in solutions]

    def _defines(self, code: str) -> bool:
        names = re.findall(r"^[ \t]*(?:async )?(?:def|class) (\w+)", code, re.MULTILINE)
        return self.entry_point in names if self.entry_point else any(f"{name}(" in self.tests for name in names)

    def _completions(self, code: str) -> list[str]:
        whole = textwrap.dedent(code)
        if not self.stub:
            return [whole, code.lstrip()]
        if self._defines(code):  # The stub still brings its imports and helpers.
            return [f"{self.stub}{filler}\n{text}" for text in (whole, code.lstrip()) for filler in ("", "    pass")]
        # A body whose first line alone has lost its indentation, or one that has none.
        return [f"{self.stub}    {code.lstrip()}", self.stub + _indented(code)]


def find_code_problem(record: Record, question: str) -> CodeProblem | None:
    """None unless the record has tests. `question` is the text as it stands in the file."""
    # MBPP+ has both: the assertions to show, and the many more that it is known for.
    suites = [_lines(record.first([name])) for name in TEST_FIELDS]
    tests = "\n".join(suite for suite in suites if re.search(r"\b(?:assert|def )", suite))
    if not tests:
        return None
    stub = question.replace("\r\n", "\n").rstrip() + "\n"
    stub_body = statements(stub) or statements(f"{stub}    pass") or []
    last_defined = stub_body[-1].name if stub_body and isinstance(stub_body[-1], ast.FunctionDef) else None
    entry_point = str(record.first(["entry_point"]) or "").strip() or last_defined
    shown = _lines(record.first(["test_list"]))
    if entry_point and re.search(r"^def check\(", tests, re.MULTILINE) and not re.search(r"^check\(", tests, re.M):
        tests += f"\n\ncheck({entry_point})"
    body = statements(tests)
    if body is None:
        raise DataError(f"{record.place}: the tests are not valid Python. Correct them.")
    calls = [each for each in body if isinstance(each, ast.Expr) and isinstance(each.value, ast.Call)]
    if "unittest.main" in tests or not (calls or any(isinstance(each, _RUNS_SOMETHING) for each in body)):
        raise DataError(
            f"{record.place}: nothing runs the tests, so any reply would pass. Give `assert` statements, or a "
            "function `check(candidate)` and the field `entry_point`."
        )
    is_stub = stub_body and f"def {entry_point}(" in stub
    setup = "\n".join(filter(None, (_lines(record.first([name])) for name in SETUP_FIELDS)))
    return CodeProblem(f"{setup}\n{tests}".strip(), stub if is_stub else "", entry_point, shown)


def _lines(value: object) -> str:
    value = parse_cell(value)
    lines = value if isinstance(value, list) else [value]
    return "\n".join(line for line in lines if isinstance(line, str)).replace("\r\n", "\n")


def _indented(body: str) -> str:
    return textwrap.indent(textwrap.dedent(body), "    ")


def _hoist_futures(program: str) -> str:
    return "".join(_FUTURE_IMPORT.findall(program)) + _FUTURE_IMPORT.sub("", program)
