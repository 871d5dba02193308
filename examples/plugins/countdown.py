"""A scorer that reads the record: the reply must reach `target` with each of `numbers` once. No answer is needed.

acdir eval --data puzzles.jsonl --plugins examples/plugins/countdown.py --scorer countdown --output results/countdown

A line of the file: {"question": "Make 42 from 50, 10 and 2, with + and -.", "numbers": [50, 10, 2], "target": 42}
"""

import re
from typing import Any

from acdir_server.metrics.scorers import Score


def score(reply: str, references: list[str], row: dict[str, Any]) -> Score:
    sums = re.findall(r"\d+(?: *[-+] *\d+)+", reply)
    if not sums:
        return Score(0.0)
    terms = [int(term) for term in re.findall(r"-?\d+", sums[-1].replace(" ", ""))]
    numbers = map(int, re.findall(r"\d+", str(row["numbers"])))  # A CSV file's cells are text.
    is_right = sorted(map(abs, terms)) == sorted(numbers) and sum(terms) == int(row["target"])
    return Score(float(is_right), extracted=sums[-1])
