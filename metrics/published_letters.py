"""The patterns with which GPQA's and MMLU-Pro's published scripts read a reply's letter."""

import re

# The first pattern that matches gives the letter.
_PATTERNS = {
    "gpqa": (r"(?i)answer[ \t]*:[ \t]*\$?([A-D])",),
    "mmlu_pro": (r"answer is \(?([A-J])", r"(?m)^.*[aA]nswer:\s*([A-J])", r"(?s)\A.*\b([A-J])\b"),
}


def published_letter(task: str, reply: str) -> str | None:
    return next((found[1] for pattern in _PATTERNS[task] if (found := re.search(pattern, reply))), None)
