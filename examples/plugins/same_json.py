"""A scorer: the reply parses to the same JSON value as a reference, whatever its spacing and the order of its keys.

acdir eval --data calls.jsonl --plugins examples/plugins/same_json.py --scorer same_json
"""

import json
from collections.abc import Sequence


def score(reply: str, references: Sequence[str]) -> bool:
    wanted = [json.loads(reference) for reference in references]
    try:
        return json.loads(reply) in wanted
    except json.JSONDecodeError:
        return False
