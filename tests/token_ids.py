"""Checks `return_token_ids` against a replay of the trace, for any algorithm."""

from acdir_server.jobs import Delta


def replay(trace):
    """Return the token and the pass of each position's last commit, in the try that was kept."""
    canvas, by_try = {}, {}
    for record in trace:
        for entry in record["commits"] + record.get("edits", []):
            canvas[entry["position"]] = entry["token_id"], entry.get("restored_from_pass", record["pass"])
        by_try[record.get("try", 0)] = dict(canvas)
    return by_try[trace[-1].get("kept_try") or 0]


def check_token_ids(engine, prompt, **request):
    """Return the result, once its ids agree with its trace, its stream, its log-probabilities and a plain reply."""
    *events, result = engine.stream(prompt, **request, return_token_ids=True, trace=True, top_logprobs=0)
    written, ids, given = replay(result.trace), result.token_ids, result.job.canvas.tokens if result.job.canvas else {}
    assert ids == [written[at][0] for at in range(len(ids))] == [each.token_id for each in result.logprobs]
    assert result.commit_steps == [-1 if at in given else written[at][1] for at in range(len(ids))]

    deltas = [each for each in events if isinstance(each, Delta)]
    for name in ("token_ids", "commit_steps", "logprobs"):
        assert [each for delta in deltas for each in getattr(delta, name)] == getattr(result, name)
    plain = engine.generate(prompt, **request | {"seed": result.stats["seed"]})
    assert (plain.text, plain.token_ids) == (result.text, ids[: result.stats["completion_tokens"]])
    return result
