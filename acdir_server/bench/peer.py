"""LMDeploy's engine on SDAR, for comparison. The engine runs in a subprocess, whose exit frees all its memory.

LMDeploy takes and returns token ids, without HTTP or a tokenizer, so the comparison favours LMDeploy.
"""

import asyncio
import itertools
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from acdir_server.bench.cases import Case
from acdir_server.bench.load import Run, Timing
from acdir_server.bench.workloads import Call
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.errors import UsageError
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.planner import Planner, Raw
from acdir_server.settings import RequestSettings

_CACHE_PAGE = 64  # Tokens per block of LMDeploy's KV cache.


class _Workload(NamedTuple):
    calls: list[Call]
    clients: int


def run_peer(config: EngineConfig, cases: list[Case]) -> list[Run]:
    workloads = [_Workload(case.calls(), case.clients) for case in cases]
    first = workloads[0].calls[0]
    settings = Planner(config).jobs([Raw([0])], RequestSettings(**first.settings))[0].settings
    pages, clients = (len(first.prompt) + settings.gen_length) // _CACHE_PAGE + 2, max(case.clients for case in cases)
    options = {
        "dtype": config.options.actor_forward_dtype or "bfloat16",
        "max_batch_size": clients,
        "session_len": pages * _CACHE_PAGE,
        "num_gpu_blocks": max(pages * clients, 16),
        "dllm_block_length": settings.block_length,
        "dllm_denoising_steps": settings.block_steps,
        "dllm_unmasking_strategy": "low_confidence_static",
    }
    folder = config.fetch_weights()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_run, folder, config.options.random_weights, options, workloads).result()
        except (Exception, SystemExit) as error:  # LMDeploy is missing, has no GPU, or failed internally.
            raise UsageError(
                f"LMDeploy's engine did not run ({first_line(error)}). It needs a GPU and `pip install '.[lmdeploy]'`."
            ) from error


def _run(folder: Path, random_weights: bool, options: dict[str, Any], workloads: list[_Workload]) -> list[Run]:
    os.environ["LMDEPLOY_ENABLE_CHECK_ENV"] = "0"  # The check's subprocess would lack the config class below.
    from lmdeploy import PytorchEngineConfig
    from lmdeploy.pytorch.engine import Engine
    from lmdeploy.pytorch.engine.model_agent import agent
    from transformers import AutoConfig, Qwen3Config

    class SDARConfig(Qwen3Config):  # Replaces the checkpoint's remote code, which is never run.
        model_type = "sdar"

    AutoConfig.register("sdar", SDARConfig)
    loading = mock.patch.object(agent, "load_model_weights", _fill_randomly) if random_weights else nullcontext()
    with tempfile.TemporaryDirectory() as scratch, loading:
        if random_weights:  # A shape's folder has only the model's sizes, and no tokenizer.
            config = json.loads((folder / "config.json").read_text()) | {"model_type": "sdar", "eos_token_id": 0}
            folder = Path(scratch)
            (folder / "config.json").write_text(json.dumps(config))
            for file in DEMO_ACTOR.glob("tokenizer*.json"):
                (folder / file.name).write_bytes(file.read_bytes())
        engine = Engine(str(folder), PytorchEngineConfig(**options))
    return asyncio.run(_measure(engine, workloads))


def _fill_randomly(model: Any, *unused: Any, **also_unused: Any) -> None:
    from lmdeploy.pytorch.weight_loader.model_weight_loader import process_weights_after_loading

    for parameter in model.parameters():
        parameter.data.normal_(std=0.02) if parameter.dim() > 1 else parameter.data.fill_(1)
    process_weights_after_loading(model.eval())


async def _measure(engine: Any, workloads: list[_Workload]) -> list[Run]:
    from lmdeploy import GenerationConfig

    sessions = itertools.count()

    async def send(call: Call, length: int, free: asyncio.Semaphore) -> Timing:
        greedy = GenerationConfig(max_new_tokens=length, top_k=1, temperature=1.0, ignore_eos=True)
        async with free:
            began, first, tokens = time.perf_counter(), None, 0
            async for output in engine.create_instance().async_stream_infer(next(sessions), call.prompt, greedy):
                tokens += len(output.token_ids)
                first = first or (time.perf_counter() - began if tokens else None)
            seconds = time.perf_counter() - began
        if tokens < length:
            raise RuntimeError(f"it gave {tokens} of {length} tokens")
        return Timing(seconds, first or seconds, len(call.prompt), tokens)

    engine.start()
    runs = []
    for calls, clients in workloads:
        free = asyncio.Semaphore(clients)
        await asyncio.gather(*(send(call, 16, free) for call in calls))  # Warm up: kernels compile per size.
        began = time.perf_counter()
        timings = await asyncio.gather(*(send(call, call.settings["gen_length"], free) for call in calls))
        runs.append(Run(time.perf_counter() - began, timings))
    engine.close()
    return runs
