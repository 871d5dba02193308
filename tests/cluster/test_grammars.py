"""A replica compiles a job's grammar again, beside its other orders."""

import asyncio
from dataclasses import replace

from acdir_server.cluster.messages import Cancel, Run, key_of
from acdir_server.cluster.replica import Replica
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.local import LocalService
from acdir_server.jobs import Result
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings
from acdir_server.settings.constraints import StructuredOutputs
from acdir_server.text.grammar.compiler import Grammar


def test_a_grammar_that_fails_in_a_replica_fails_only_its_job(checkpoint):
    config = EngineConfig(EngineOptions(ckpt_path=checkpoint, device="cpu"))

    def job(regex):
        [plain] = Planner(config).jobs(["a"], RequestSettings(gen_length=256))
        return replace(plain, grammar=Grammar(StructuredOutputs(regex=regex)))

    async def main():
        replica = Replica(service := LocalService(config))
        jobs, results = [job("yes"), job("(a"), job("[ab]{250}")], {}
        try:
            await replica.open("session")
            await replica.send("session", [*(Run(each, 0) for each in jobs), Cancel(key_of(jobs[2]))])
            while len(results) < len(jobs):
                notices = (await replica.receive("session")).notices
                results |= {each.key: each.fields for each in notices if each.kind is Result}
        finally:
            await service.close()
        return [results[key_of(each)] for each in jobs]

    good, bad, cancelled = asyncio.run(main())
    assert (good["text"], bad["status"], cancelled["status"]) == ("yes", "failed", "cancelled")
    assert "unclosed group" in bad["error"]
