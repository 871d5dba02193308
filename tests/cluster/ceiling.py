"""How many requests the front end can pass on: `python -m tests.cluster.ceiling`, with Ray and wrk installed.

The server, Ray and two replicas are real, but a replica decodes only its first job, and replays that for the rest.
Requests are the benchmark's: 256 prompt tokens and 512 in the answer, two a step.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

from acdir_server.cluster import deployment
from acdir_server.engine.service import OutputStream
from acdir_server.jobs import Result
from tests.api.harness import CHAT, Server, chat_body, tiny_flags

SECONDS = 15
BODY = chat_body("Tom has 12 apples. " * 35, gen_length=512, ignore_eos=True, remask_method="actor_only")
PASS_S = 0.005  # Between a stream's chunks, so that they do not all share one call.


class ReplayingEngine(deployment.Engine):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        service = self._replica._service
        self._decode, service.submit = service.submit, self._submit
        self._events, self._playing = [], set()

    def _submit(self, jobs):
        outputs = OutputStream(1, lambda: None)
        self._playing.add(task := asyncio.create_task(self._play(jobs[0], outputs)))
        task.add_done_callback(self._playing.discard)
        return outputs

    async def _play(self, job, outputs):
        self._events = self._events or [event async for event in self._decode([job])]
        for event in self._events if job.streamed else self._events[-1:]:
            outputs.put(replace(event, job=job))
            if not isinstance(event, Result):
                await asyncio.sleep(PASS_S)


def measure(server, stream, connections):
    script = server.folder / "request.lua"
    script.write_text(f'wrk.method = "POST"\nwrk.body = [==[{json.dumps(BODY | {"stream": stream})}]==]\n')
    front = psutil.Process(server.process.pid)
    before = sum(front.cpu_times()[:2])
    load = ["wrk", "-t1", f"-c{connections}", f"-d{SECONDS}", "--timeout", "60", "-s", script, server.url + CHAT]
    report = subprocess.check_output(load, text=True)
    busy_s = sum(front.cpu_times()[:2]) - before
    if "Non-2xx" in report or "Socket errors" in report:
        sys.exit(report)
    count = int(re.search(r"(\d+) requests in", report)[1])
    print(f"{stream=} {connections=}: {count / SECONDS:.0f} requests/s, {1000 * busy_s / count:.2f} ms of CPU each")
    server.wait_idle()


def main():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--replicas", 2, *tiny_flags(Path(folder) / "tiny")]
        with Server(folder, *flags, module="tests.cluster.ceiling") as server:
            usage = server.ask(CHAT, BODY | {"n": 2})["usage"]
            print(f"{usage['prompt_tokens']} prompt tokens, {len(server.stream(CHAT, BODY))} chunks in a stream")
            for stream in (False, True):
                for connections in (1, 128):
                    measure(server, stream, connections)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        from acdir_server.commands import main as acdir
        from tests.cluster import ceiling

        deployment.Engine = ceiling.ReplayingEngine
        sys.exit(acdir())
    main()
