"""What replies share: the model's name, usage, and the choices and stream chunks of chats and completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from acdir_server.api.reply_size import estimate_reply_bytes
from acdir_server.api.schemas import GenerationRequest
from acdir_server.config.engine_config import EngineConfig
from acdir_server.jobs import Delta, Event, Job, Result, Step, TokenLogprob, pick_best

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Reply:
    """The reply to one request of any endpoint, which `Delivery` sends."""

    id_prefix: str
    body: Any

    def __init__(self, body: Any, jobs: Sequence[Job], config: EngineConfig, estimated_bytes: int) -> None:
        self.body = body
        self.jobs = jobs
        self.config = config
        self.estimated_bytes = estimated_bytes
        self.model = jobs[0].settings.model or config.model_id

    def whole(self, results: Sequence[Result]) -> Any:
        """Return the reply. Long lists are iterators: as objects, logprobs take ten times the memory of JSON."""
        raise NotImplementedError

    def _head(self, kind: str) -> Json:
        job = self.jobs[0]
        return {
            "id": self.id_prefix + job.request_id,
            "object": kind,
            "created": int(job.received),
            "model": self.model,
        }

    def _usage_object(self, prompt: int, completion: int, cached: int) -> Json:
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        if self.config.card.block_causal:  # Only block-causal models have a prefix cache.
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage


class ReplyBuilder(Reply):
    """Builds a reply that has `choices`, whole or in chunks."""

    whole_object: str
    chunk_object: str
    body: GenerationRequest

    def __init__(self, body: GenerationRequest, jobs: Sequence[Job], config: EngineConfig) -> None:
        super().__init__(body, jobs, config, sum(estimate_reply_bytes(body, jobs).values()))
        self.tokenizer = config.tokenizer
        self.wants_logprobs = jobs[0].settings.top_logprobs is not None
        self.wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._sent_prompts: set[Job] = set()  # The choices whose streams have had their `prompt_token_ids`.

    def whole(self, results: Sequence[Result]) -> Json:
        picked = pick_best(results)
        choices = (
            self._whole_choice(result) | prompt_ids(result.job) | _token_ids(result.job, result) | {"index": index}
            for index, result in enumerate(picked)
        )
        return {**self._head(self.whole_object), "choices": choices, "usage": self._usage(results)}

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
        return self._usage_object(
            prompt=sum(rows[0]["prompt_tokens"] for rows in by_prompt.values()),
            completion=sum(each.stats["completion_tokens"] for each in results),
            cached=sum(min(row["cached_tokens"] for row in rows) for rows in by_prompt.values()),
        )

    def _chunk_of(self, job: Job, choice: Json, delta: Delta | None = None) -> Json:
        """Return a choice's chunk. `return_token_ids` adds the new ids, and the prompt's to a choice's first chunk."""
        if job not in self._sent_prompts:
            self._sent_prompts.add(job)
            choice |= prompt_ids(job)
        return self._chunk([choice | _token_ids(job, delta)])

    def _chunk(self, choices: list[Json]) -> Json:
        usage: Json = {"usage": None} if self.wants_usage else {}
        return {**self._head(self.chunk_object), "choices": choices, **usage}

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


def prompt_ids(job: Job) -> Json:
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
