"""The parts that chat and completion replies share: choices, stream chunks and usage."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

from acdir_server.api.reply_size import estimate_reply_bytes
from acdir_server.api.schemas import GenerationRequest
from acdir_server.config.engine_config import EngineConfig
from acdir_server.jobs import Delta, Event, Job, Result, Step, TokenLogprob, pick_best

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Reply(Protocol):
    """The interface through which `Delivery` sends any endpoint's reply."""

    body: Any
    jobs: Sequence[Job]
    estimated_bytes: int

    def whole(self, results: Sequence[Result]) -> Json: ...

    def whole_lazily(self, results: Sequence[Result]) -> Json: ...


class ReplyBuilder:
    """Builds the reply to one request, whole or in chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        self.body = body
        self.jobs = jobs
        self.tokenizer = config.tokenizer
        self._config = config
        self.wants_logprobs = jobs[0].settings.top_logprobs is not None
        self.wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.estimated_bytes = sum(estimate_reply_bytes(body, jobs).values())
        self._head = {
            "id": self.id_prefix + jobs[0].request_id,
            "created": int(jobs[0].received),
            "model": jobs[0].settings.model or config.model_id,
        }
        self._sent_prompts: set[Job] = set()  # The choices whose streams have had their `prompt_token_ids`.

    def whole(self, results: Sequence[Result]) -> Json:
        reply = self.whole_lazily(results)
        return reply | {"choices": list(reply["choices"])}

    def whole_lazily(self, results: Sequence[Result]) -> Json:
        """Return the reply with `choices` as an iterator: as objects, logprobs take ten times the memory of JSON."""
        picked = pick_best(results)
        choices = (
            self._whole_choice(result) | _prompt_ids(result.job) | _token_ids(result.job, result) | {"index": index}
            for index, result in enumerate(picked)
        )
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage(results)}

    def opening_chunks(self) -> list[Json]:
        return [self._chunk_of(job, self._choice(job, text, [])) for job in self.jobs if (text := self._opening(job))]

    def chunk(self, event: Event) -> Json:
        job = event.job
        if isinstance(event, Delta):
            return self._chunk_of(job, self._choice(job, self._piece(job, event.text), event.logprobs), event)
        if isinstance(event, Step):
            step = {"acdir": {"step": event.record}}
            return self._chunk_of(job, self._choice(job, self._piece(job, None), []) | step)
        return self._chunk_of(job, self._last_choice(event))

    def usage_chunk(self, results: Sequence[Result]) -> Json:
        return self._chunk([]) | {"usage": self._usage(results)}

    def _usage(self, results: Sequence[Result]) -> Json:
        """Return `usage`. Each prompt counts once; under `best_of`, every candidate's tokens count."""
        by_prompt = defaultdict(list)
        for each in results:
            by_prompt[each.job.item_index // each.job.settings.candidates].append(each.stats)
        return usage_object(
            prompt=sum(rows[0]["prompt_tokens"] for rows in by_prompt.values()),
            completion=sum(each.stats["completion_tokens"] for each in results),
            cached=sum(min(row["cached_tokens"] for row in rows) for rows in by_prompt.values()),
            config=self._config,
        )

    def _chunk_of(self, job: Job, choice: Json, delta: Delta | None = None) -> Json:
        """Return a choice's chunk. Under `return_token_ids` it has the new tokens, and the first has the prompt's."""
        if job not in self._sent_prompts:
            self._sent_prompts.add(job)
            choice |= _prompt_ids(job)
        return self._chunk([choice | _token_ids(job, delta)])

    def _chunk(self, choices: list[Json]) -> Json:
        usage: Json = {"usage": None} if self.wants_usage else {}
        return {**self._head, "object": self.chunk_object, "choices": choices, **usage}

    def _choice(self, job: Job, text: Json, logprobs: Sequence[TokenLogprob]) -> Json:
        given = self.wants_logprobs and (logprobs or not self.body.stream)
        shaped = self._logprobs(job, logprobs) if given else None
        return {"index": job.item_index, **text, "logprobs": shaped, "finish_reason": None}

    def _whole_choice(self, result: Result) -> Json:
        return self._choice(result.job, self._whole_text(result), result.logprobs) | ending(result)

    def _last_choice(self, result: Result) -> Json:
        """Return the choice of the chunk that ends a result's stream."""
        return self._choice(result.job, self._piece(result.job, None), []) | ending(result)

    def _whole_text(self, result: Result) -> Json:
        raise NotImplementedError

    def _opening(self, job: Job) -> Json | None:
        return None

    def _piece(self, job: Job, text: str | None) -> Json:
        raise NotImplementedError

    def _logprobs(self, job: Job, logprobs: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError


def _prompt_ids(job: Job) -> Json:
    return {"prompt_token_ids": job.prompt.ids} if job.settings.return_token_ids else {}


def _token_ids(job: Job, event: Delta | Result | None) -> Json:
    if not job.settings.return_token_ids:
        return {}
    return {"token_ids": event.token_ids if event else [], "commit_steps": event.commit_steps if event else []}


def finite_logprob(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def ending(result: Result, has_calls: bool = False) -> Json:
    """Return a choice's last fields. A reply that was cut stays `length`, even after whole calls."""
    reason = "tool_calls" if has_calls and result.finish_reason == "stop" else result.finish_reason
    trace = {"trace": result.trace} if result.job.settings.trace else {}
    return {"finish_reason": reason, "acdir": result.stats | trace}


def usage_object(prompt: int, completion: int, cached: int, config: EngineConfig) -> Json:
    usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    if config.card.block_causal:  # Only block-causal models have a prefix cache.
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
    return usage
