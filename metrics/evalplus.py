"""HumanEval+ and MBPP+, from the hub's files, in which EvalPlus's inputs and results are written out as tests."""

import ast
import re
from dataclasses import replace
from pathlib import Path

from .code_problems import find_code_problem
from .code_replies import statements
from .item import Item
from .record import DataError, make_record
from .references import parse_cell

# The hub's checks that differ from EvalPlus's own, each with its correction.
_CORRECTIONS = {
    # HumanEval/32: the check unpacks a float, so no program passes.
    "_poly(*candidate(*inp), inp) <=": "abs(_poly(*inp, candidate(*inp))) <=",
    # Mbpp/737, 787 and 794: EvalPlus takes a bool as well as a match object.
    "exp == (out is not None)": "exp == (out if isinstance(out, bool) else out is not None)",
}


def as_evalplus_runs_it(item: Item, path: Path | str) -> Item:
    """Return the problem with only its extended tests, and with MBPP's first assertion to show."""
    if not item.code:  # The task refuses it, as every code task does.
        return item
    record = make_record(item.row, f"{path}, problem {item.id}")
    extended = record.first(["test"])
    if not (isinstance(extended, str) and re.search(r"^\s*inputs = \[", extended, re.MULTILINE)):
        raise DataError(
            f"{record.place}: the field `test` does not hold EvalPlus's extended tests. Give the file of "
            "evalplus/humanevalplus or evalplus/mbppplus, or use --task humaneval or mbpp for the original tests."
        )
    for wrong, right in _CORRECTIONS.items():
        extended = extended.replace(wrong, right)
    fields = record.without(["test_list"]).fields | {"test": _with_assertion(extended.replace("\r\n", "\n"))}
    found = find_code_problem(replace(record, fields=fields), item.code.stub)
    tests = found.tests if found else item.code.tests
    listed = parse_cell(record.first(["test_list"]))
    shown = listed[0] if isinstance(listed, list) and listed else item.code.shown_tests.partition("\n")[0]
    return replace(item, references=[tests], code=replace(item.code, tests=tests, shown_tests=shown))


def _with_assertion(tests: str) -> str:
    """Return the tests with the `assert` that Mbpp/737, 787 and 794 lack. Without it, any program passes those."""
    for node in statements(tests) or ():
        if isinstance(node, ast.FunctionDef) and node.name == "assertion":
            body = "\n".join(map(ast.unparse, node.body))
            if "exact_match" in body and "assert" not in body:
                lines = tests.split("\n")
                lines.insert(node.end_lineno or 0, " " * node.body[0].col_offset + "assert exact_match")
                return "\n".join(lines)
    return tests
