"""The limit on a reply's size. Each field has its own limit, but a reply grows with the product of the fields."""

import json
from collections.abc import Sequence
from dataclasses import replace

from acdir_server.api.options import ServerOptions
from acdir_server.api.schemas import GenerationRequest
from acdir_server.decoding.schedule import Schedule
from acdir_server.errors import RequestError
from acdir_server.jobs import Job
from acdir_server.settings import MAX_WINDOW, STEPLESS_POLICIES, USUAL_GEN_LENGTH
from acdir_server.settings.algorithms import ALGORITHMS

# Typical sizes in bytes of JSON.
ROW_BYTES = 2500
_LOGPROB = 70
_TOKEN_ID = 7
_TRACED_TOKEN = 100
_TRACED_STEP = 100
_TRACED_REMASK = 300  # One remask and its refill, with the passes that they add.
_TRACED_EDITS = 200
_TRACED_SCORE = 45

_REMEDIES = {
    "n": "Ask for fewer choices",
    "stop": "Each choice's stats row repeats the stop strings. Shorten them, or lower n",
    "logit_bias": "Each choice's stats row repeats logit_bias. Shorten it, or lower n",
    "bad_words": "Each choice's stats row repeats bad_words. Shorten it, or lower n",
    "allowed_token_ids": "Each choice's stats row repeats allowed_token_ids. Shorten it, or lower n",
    "plugin_options": "Each choice's stats row repeats plugin_options. Shorten it, or lower n",
    "structured_outputs": "Each choice's stats row repeats the form that it is held to. Shorten that, or lower n",
    "echo": "Each choice repeats its prompt. Leave out echo, or lower n",
    "top_logprobs": "Ask for fewer log-probabilities, a shorter canvas or fewer choices",
    "return_token_ids": "Each choice repeats its prompt's ids. Leave out return_token_ids, or lower n",
    "trace": "Leave out trace, or ask for a shorter canvas or fewer choices",
    "trace_scores": "Leave out trace_scores, or ask for a shorter canvas, fewer tries or fewer choices",
}


def fit_reply_size(body: GenerationRequest, jobs: list[Job], options: ServerOptions) -> list[Job]:
    """Return the jobs if their reply is within the limit. Open-ended ones are shortened first, to the usual length."""
    sizes = estimate_reply_bytes(body, jobs)
    total, longest = sum(sizes.values()), max(job.settings.gen_length for job in jobs)
    if total > options.max_reply_bytes and jobs[0].open_ended and longest > USUAL_GEN_LENGTH:
        return fit_reply_size(body, [_cut(job, max(longest // 2, USUAL_GEN_LENGTH)) for job in jobs], options)
    largest = max(sizes, key=sizes.__getitem__)
    check_reply_size(total, f"{len(jobs)} choices", _REMEDIES[largest], options, largest)
    return jobs


def check_reply_size(size: int, what: str, remedy: str, options: ServerOptions, param: str) -> None:
    if size > options.max_reply_bytes:
        raise RequestError(
            f"A reply may have at most {options.max_reply_bytes} bytes (--max_reply_bytes), and these {what} could "
            f"take {size}. {remedy}.",
            param,
            "limit_exceeded",
        )


def _cut(job: Job, length: int) -> Job:
    settings, length = job.settings, min(length, job.settings.gen_length)
    steps = Schedule(length, settings.block_length, settings.block_steps).steps if settings.block_steps else 0
    return replace(job, settings=settings.model_copy(update={"gen_length": length, "steps": steps}))


def estimate_reply_bytes(body: GenerationRequest, jobs: Sequence[Job]) -> dict[str, int]:
    """Return the estimated bytes by the field that causes them. Generated text is excluded: compute bounds it."""
    settings = jobs[0].settings
    tokens = sum(job.settings.gen_length for job in jobs)
    sizes = {
        "n": len(jobs) * ROW_BYTES,
        "stop": len(jobs) * len(json.dumps((settings.stop, settings.stop_token_ids))),
        "logit_bias": len(jobs) * len(json.dumps(settings.logit_bias)),
        "bad_words": len(jobs) * len(json.dumps(settings.bad_words)),
        "allowed_token_ids": len(jobs) * len(json.dumps(settings.allowed_token_ids)),
        "plugin_options": len(jobs) * len(json.dumps(settings.plugin_options)),
        "structured_outputs": len(jobs) * len(json.dumps(settings.model_dump(mode="json")["structured_outputs"])),
    }
    if echoed := body.echoed_prompts():
        prompts = zip(echoed, jobs[:: settings.candidates], strict=True)
        sizes["echo"] = settings.n * sum(max(len(json.dumps(prompt)), job.prompt.chars) for prompt, job in prompts)
    if settings.top_logprobs is not None:
        sizes["top_logprobs"] = tokens * (1 + settings.top_logprobs) * _LOGPROB
    if settings.return_token_ids:
        sizes["return_token_ids"] = (2 * tokens + sum(len(job.prompt.ids) for job in jobs)) * _TOKEN_ID
    if settings.trace:
        may_remask = settings.remask_method != "actor_only" or settings.algorithm not in ALGORITHMS
        per_token = _TRACED_TOKEN + _TRACED_REMASK * settings.max_remasks_per_position * may_remask
        per_token += _TRACED_EDITS * (settings.edit_threshold is not None)
        if settings.algorithm == "renoise":  # Every step may change every token.
            per_token = _TRACED_TOKEN * settings.max_denoising_steps
        steps = sum(job.settings.steps for job in jobs)
        if settings.algorithm == "self_speculation":  # At worst each token takes a whole cycle.
            is_stepless = settings.unmask_policy in STEPLESS_POLICIES
            steps = tokens * (1 + (settings.block_length if is_stepless else settings.block_steps))
        sizes["trace"] = settings.max_tries * (tokens * per_token + steps * _TRACED_STEP)
        if settings.trace_scores:
            blocks = settings.force_remask_window if settings.force_remask_window > 0 else MAX_WINDOW
            window = min(blocks * settings.block_length, settings.gen_length)
            sizes["trace_scores"] = settings.max_tries * steps * window * _TRACED_SCORE
    return sizes
