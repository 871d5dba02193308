"""How often an actor restores a span that was cut from a reference answer, with and without being told its length.

    python examples/fill_spans.py --ckpt_path ACTOR --data test.jsonl

The actor sees the question in its chat template, and the answer before and after the span. A fill is exact if it is
the same text. Intervals are 95%. Cost is in passes, and in segments: the sequences that those passes computed.

The figures in docs/benchmarks.md come from:

    python examples/fill_spans.py --ckpt_path ACTOR --data test.jsonl --spans 150 \
      --options '{"actor_forward_dtype": "bfloat16", "unmask_policy": "threshold", "confidence_threshold": 0.9}'
"""

import argparse
import json
import random

from acdir_server.metrics.datafile import read_items
from acdir_server.metrics.intervals import mean, paired_difference, proportion
from acdir_server.metrics.tables import markdown_table

from acdir_server import Engine
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from acdir_server.training.problem_sets import reference_text


def cut_spans(engine, args):
    """Return a prompt with its suffix, and the missing tokens, for each of some answers."""
    tokenizer, generator, spans = engine.config.tokenizer, random.Random(args.seed), []
    items = read_items(args.data, scorer=None)
    for item in generator.sample(items, len(items)):
        answer = tokenizer.encode_plain(reference_text(item))
        if len(answer) < 2:
            continue
        length = generator.randint(1, min(args.longest, len(answer) - 1))
        start = generator.randrange(len(answer) - length)
        suffix = tokenizer.decode(answer[start + length :])
        if tokenizer.encode(suffix) == answer[start + length :]:  # Else the cut lies inside a character or a merge.
            (job,) = engine.planner.jobs([item.messages], RequestSettings())
            spans.append((Raw([*job.prompt.ids, *answer[:start]], suffix), answer[start : start + length]))
    return spans[: args.spans]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ckpt_path", help="The actor. Default: the demo.")
    parser.add_argument("--data", required=True, help="Questions with answers, in any layout that `acdir eval` reads.")
    parser.add_argument("--spans", type=int, default=100, help="How many, at most one from each answer.")
    parser.add_argument("--longest", type=int, default=10, help="A span has from 1 to this many tokens.")
    parser.add_argument("--max_tokens", type=int, default=16, help="The ceiling.")
    parser.add_argument("--options", type=json.loads, default={}, help="A JSON object of further `Engine` keywords.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    with Engine(args.ckpt_path, **args.options) as engine:
        spans = cut_spans(engine, args)
        if len(spans) < 2:
            parser.error(f"{args.data} has too few answers of two tokens or more.")
        runs = {
            "true length given": [engine.generate(raw, gen_length=len(span)) for raw, span in spans],
            "length found": [engine.generate(raw, max_tokens=args.max_tokens) for raw, _ in spans],
            "ceiling as the length": [engine.generate(raw, gen_length=args.max_tokens) for raw, _ in spans],
        }
        texts = [engine.config.tokenizer.decode(span) for _, span in spans]
    exact = {name: [each.text == text for each, text in zip(run, texts, strict=True)] for name, run in runs.items()}
    rows = []
    for name, run in runs.items():
        change = paired_difference(exact["true length given"], exact[name]).difference.percent(sign=True)
        passes = [each.stats["forward_passes"] + each.stats["prefill_passes"] for each in run]
        segments = [each.stats["forward_passes"] + each.stats.get("search_segments", 0) for each in run]
        costs = (mean(each).text(".1f") for each in (passes, segments))
        rows.append([name, proportion(sum(exact[name]), len(run)).percent(), change if rows else None, *costs])
    print(markdown_table([f"{len(spans)} spans", "exact, %", "change", "passes", "segments"], rows))
    found = [
        each.stats["hole_length"] == len(span) for each, (_, span) in zip(runs["length found"], spans, strict=True)
    ]
    print(f"\nThe true length was found for {proportion(sum(found), len(found)).percent()}%.")


if __name__ == "__main__":
    main()
