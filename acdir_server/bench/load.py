"""Sending calls to a server as streams, and timing them."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from acdir_server.bench.workloads import Call
from acdir_server.client import AsyncClient, Client
from acdir_server.errors import GenerationError
from acdir_server.metrics.intervals import percentiles


@dataclass(frozen=True)
class Timing:
    latency_s: float
    first_text_s: float
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Run:
    seconds: float
    timings: list[Timing]

    @property
    def tokens(self) -> int:
        return sum(timing.completion_tokens for timing in self.timings)

    def figures(self) -> dict[str, Any]:
        waits = {
            "latency": [timing.latency_s for timing in self.timings],
            "first_text": [timing.first_text_s for timing in self.timings],
        }
        return {
            "requests": len(self.timings),
            "prompt_tokens_mean": sum(timing.prompt_tokens for timing in self.timings) / len(self.timings),
            "seconds": self.seconds,
            "requests_per_s": len(self.timings) / self.seconds,
            "tokens": self.tokens,
            "tokens_per_s": self.tokens / self.seconds,
            **{
                f"{kind}_{name}_s": value
                for kind in waits
                for name, value in percentiles(waits[kind], (50, 99)).items()
            },
        }


def send(url: str, calls: list[Call], clients: int) -> Run:
    """Send and time the calls. Each call waits for its arrival time and for a free client."""
    return asyncio.run(_send_all(Client(f"{url.rstrip('/').removesuffix('/v1')}/v1", use_proxy=False), calls, clients))


async def _send_all(client: Client, calls: list[Call], clients: int) -> Run:
    free = asyncio.Semaphore(clients)
    async with client.connect(0) as server:  # No keep-alive: httpx's cost is cubic in the idle connections.

        async def when_due(call: Call) -> Timing:
            await asyncio.sleep(call.arrival_s)
            async with free:
                return await _time(server, client.shown, call)

        began = time.perf_counter()
        timings = await asyncio.gather(*map(when_due, calls))
        return Run(time.perf_counter() - began, timings)


async def _time(server: AsyncClient, url: str, call: Call) -> Timing:
    if call.options:
        began = time.perf_counter()
        scores = await server.loglikelihood(call.items, **call.settings)
        latency = time.perf_counter() - began
        return Timing(latency, latency, len(call.prompt), sum(score["tokens"] for score in scores))
    route, field = ("chat/completions", "messages") if call.is_chat else ("completions", "prompt")
    body = {field: call.prompt, "stream_options": {"include_usage": True}, **call.settings}
    began, first_text, usage = time.perf_counter(), None, None
    async for chunk in server.stream(route, body):
        usage = chunk.get("usage") or usage
        if any(choice.get("text") or choice.get("delta", {}).get("content") for choice in chunk["choices"]):
            first_text = first_text or time.perf_counter() - began
    latency = time.perf_counter() - began
    if usage is None:
        raise GenerationError(f"A stream from {url} ended without its usage. Is that an ACDiR server?")
    return Timing(latency, first_text or latency, usage["prompt_tokens"], usage["completion_tokens"])
