"""HumanEval+ and MBPP+, from the hub's files, in which EvalPlus's inputs and results are written out as tests."""

import re
from dataclasses import replace
from pathlib import Path

from .code_problems import find_code_problem
from .item import Item
from .record import DataError, make_record
from .references import parse_cell

# The hub's checks that differ from EvalPlus's own, each with its correction.
_CORRECTIONS = {
    # HumanEval/32: the check unpacks a float, so no program passes.
    "_poly(*candidate(*inp), inp) <=": "abs(_poly(*inp, candidate(*inp))) <=",
    # Mbpp/737, 787 and 794: the check asserts nothing, so any program passes. EvalPlus takes a bool or a match object.
    "exp == (out is not None)": "exp == (out if isinstance(out, bool) else out is not None)\n    assert exact_match",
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
    fields = record.without(["test_list"]).fields | {"test": extended}
    found = find_code_problem(replace(record, fields=fields), item.code.stub)
    tests = found.tests if found else item.code.tests
    listed = parse_cell(record.first(["test_list"]))
    shown = listed[0] if isinstance(listed, list) and listed else item.code.shown_tests.partition("\n")[0]
    return replace(item, references=[tests], code=replace(item.code, tests=tests, shown_tests=shown))
