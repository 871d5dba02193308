"""Python problems, as HumanEval and MBPP lay them out, and the program that a reply and the tests make."""

import ast
import functools
import re
import textwrap
import typing
import warnings
from dataclasses import dataclass

from .code_assembly import assemble, global_names
from .code_replies import Blocks, code_in, statements, without_afterword
from .records import DataError, Record
from .references import parse_cell

TEST_FIELDS = ("test_list", "test", "tests", "test_code", "assertion")
SETUP_FIELDS = ("test_setup_code", "test_imports")
# The stop strings of the Codex paper, which mark where a base model has finished the function.
_END_OF_BODY = re.compile(r"\n(?:class|def|#(?!.*\n+[ \t])|if|print|```)")
_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_RUNS_SOMETHING = (ast.Assert, ast.For, ast.While, ast.With, ast.Try)
_SIGNATURE = re.compile(r"^([ \t]*)(?:async )?def \w+\((?s:.{0,2000}?):[ \t]*(?:#.*)?$", re.MULTILINE)
# A problem that uses a name without importing it relies on its runner, as LeetCode's problems do. Their annotations
# may also name classes that only the tests define.
_TYPING_IMPORTS = "from __future__ import annotations\nfrom typing import *\n"
_LEETCODE_MODULES = (
    *("string", "re", "collections", "heapq", "bisect", "copy", "math", "random", "itertools", "functools"),
    *("operator", "sys", "builtins"),  # `builtins` restores `pow` and `compile`.
)
_LEETCODE_IMPORTS = _TYPING_IMPORTS + "".join(f"from {name} import *\nimport {name}\n" for name in _LEETCODE_MODULES)


@dataclass(frozen=True)
class CodeProblem:
    tests: str  # Run after the solution, and raise if the solution is wrong.
    stub: str = ""  # The start of the function that is asked for. Without one, the reply is a whole program.
    entry_point: str | None = None
    shown_tests: str = ""  # The assertions that the prompt shows, which tell the function's name.
    class_stub: str = ""  # The question, if it is the start of a class up to a method's body.
    imports: str = ""  # Run before the solution.

    def programs(self, reply: str) -> list[str]:
        """Return the ways to read a reply as a program with its tests. The first that compiles is the one to run."""
        reply = reply.replace("\r\n", "\n")
        body = _END_OF_BODY.split(reply)[0]
        if self._start and re.match(r"\n*(?:\t|  )\s*(?!```)\S", body) and not self._defines(body):
            spaced = re.sub(r"(?m)^\t+", lambda tabs: tabs[0].expandtabs(4), body)  # Stubs are indented with spaces.
            blocks = Blocks(body)
            solutions = [self._start + each for each in (body, spaced, _indented(body, self._body_indent))]
        else:
            blocks = code_in(reply, self._defines)
            solutions = self._completions(blocks.main)
        earlier, later = (list(map(_other_block, each)) for each in (blocks.earlier, blocks.later))
        # Solutions that parse go first: truncating another candidate could leave the bare stub, which compiles.
        solutions.sort(key=lambda solution: statements(solution) is None)
        sources = [self._assemble(earlier, solution, later) for solution in dict.fromkeys(solutions)]
        programs = [_hoist_futures(f"{self.imports}{each}\n{self.tests}\n") for each in sources if each is not None]
        # A damaged solution is never joined to the tests, since an open string or bracket could swallow them.
        return programs or [f"compile({solutions[0]!r}, 'solution.py', 'exec')\nraise SyntaxError('it is unreadable')"]

    def _assemble(self, earlier: list[list[ast.stmt]], solution: str, later: list[list[ast.stmt]]) -> str | None:
        main = without_afterword(solution)
        try:
            return None if main is None else assemble(earlier, main, later, self._tested_names)
        except SyntaxError:  # The parser accepts some misuses of names.
            return None
        except (RecursionError, ValueError):  # An expression or a number is too long to be written out again.
            return f"{solution}\n" if statements(solution) else None

    @functools.cached_property
    def _tested_names(self) -> frozenset[str]:
        """Return the global names that the tests take from the solution."""
        binds, reads, _ = global_names(_hoist_futures(self.tests))
        return reads - binds | ({self.entry_point} if self.entry_point else set())

    @functools.cached_property
    def _called_names(self) -> frozenset[str]:
        return frozenset(re.findall(r"(?<!def )\b(\w+)\(", self.tests))

    @property
    def _start(self) -> str:
        return self.stub or self.class_stub

    @property
    def _body_indent(self) -> str:
        return _SIGNATURE.findall(self.class_stub)[-1] + "    " if self.class_stub else "    "

    def _defines(self, code: str) -> bool:
        names = re.findall(r"^[ \t]*(?:async )?(?:def|class) (\w+)", code, re.MULTILINE)
        if self.entry_point:  # A method's entry point is written as `Solution().name`.
            return self.entry_point.rpartition(".")[2] in names
        return not self._called_names.isdisjoint(names)

    def _completions(self, code: str) -> list[str]:
        start, indent, whole = self._start, self._body_indent, textwrap.dedent(code)
        if not start:
            return [whole, code.lstrip()]
        if not self._defines(code):  # The code is a body, with no indentation or none on its first line.
            return [f"{start}{indent}{code.lstrip()}", start + _indented(code, indent)]
        texts = [whole, code.lstrip()]
        if self.class_stub and (method := re.search(r"^(?:async )?def \w+\(\s*self\b", whole, re.MULTILINE)):
            before, methods = whole[: method.start()], _indented(whole[method.start() :], indent[4:])
            return [f"{before}{start}{indent}pass\n{methods}", whole]
        # Keep the stub, for its imports and helpers.
        programs = [f"{start}{filler}\n{text}" for text in texts for filler in ("", f"{indent}pass")]
        return programs + texts * bool(self.class_stub)


def find_code_problem(record: Record, question: str) -> CodeProblem | None:
    """Return the record's code problem, or None if it has no tests. `question` is the file's raw text."""
    if name := record.name_of(["plus_input", "base_input"]):
        raise DataError(
            f"{record.place}: {name!r} marks EvalPlus's own layout, whose inputs only EvalPlus can run and compare. "
            "Use --task humaneval_plus or mbpp_plus without --data, or with the file of evalplus/humanevalplus or "
            "evalplus/mbppplus from the Hugging Face hub, where those inputs are written out as tests."
        )
    # MBPP+ has two test fields: the assertions to show, and its extended tests.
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
    tests = f"{setup}\n{tests}".strip()
    try:
        global_names(_hoist_futures(tests))
    except (SyntaxError, RecursionError) as error:
        raise DataError(f"{record.place}: the tests or their setup are not valid Python. Correct them.") from error
    imports = _runner_imports(stub, tests, stub_body if is_stub else [])
    return CodeProblem(tests, stub if is_stub else "", entry_point, shown, _class_stub(stub), imports)


def _class_stub(question: str) -> str:
    """Return the question if it is Python that ends in a class, with a method left open."""
    indents = _SIGNATURE.findall(question)
    body = statements(f"{question}{indents[-1]}    pass") if indents and indents[-1] else None
    return question if body and isinstance(body[-1], ast.ClassDef) else ""


def _runner_imports(question: str, tests: str, stub: list[ast.stmt]) -> str:
    """Return the imports that the problem expects from its runner. HumanEval and MBPP expect none."""
    if re.search(r"^class Solution\b", question, re.MULTILINE) or re.search(r"\bSolution\(", tests):
        return _LEETCODE_IMPORTS
    imported = {name.name for each in stub if isinstance(each, ast.ImportFrom) for name in each.names}
    signatures = " ".join(found[0] for found in _SIGNATURE.finditer(question))
    missing = set(re.findall(r"(?<![.\w])\w+", signatures)).intersection(typing.__all__) - imported
    return _TYPING_IMPORTS if missing and "*" not in imported else ""


def _other_block(code: str) -> list[ast.stmt]:
    """Return the statements of a block beside the main one, or none if it is a fragment that cannot run alone."""
    body = without_afterword(textwrap.dedent(code)) or []
    return body if _compiles(body) else []


def _compiles(body: list[ast.stmt]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(ast.Module(body, []), "solution.py", "exec")
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True


def _lines(value: object) -> str:
    value = parse_cell(value)
    lines = value if isinstance(value, list) else [value]
    return "\n".join(line for line in lines if isinstance(line, str)).replace("\r\n", "\n")


def _indented(body: str, indent: str) -> str:
    return textwrap.indent(textwrap.dedent(body), indent)


def _hoist_futures(program: str) -> str:
    return "".join(_FUTURE_IMPORT.findall(program)) + _FUTURE_IMPORT.sub("", program)
