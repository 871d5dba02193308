"""Mixed requests from 64 clients, of which a tenth hang up, with faults, new weights and adapters, and sleep.

ACDIR_SOAK_REQUESTS=100000 is the full soak.
"""

import http.client
import json
import os
import random
import shutil
import statistics
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from acdir_server.metrics.demo_task import problems
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from acdir_server.networks.families.llada import LLaDAConfig
from acdir_server.networks.loader.transformer_store import random_transformer, save_transformer

from tests.api.harness import (
    CHAT,
    COMPLETIONS,
    JUDGE,
    LOGLIKELIHOOD,
    ROOT,
    UPDATE,
    Server,
    chat_body,
    data_of,
    tiny_flags,
)
from tests.backends.named_adapters import write_lora
from tests.clients.flaky import FAILING_SEED_DIGIT, ONE_ARENA, logged_memory

REQUESTS = int(os.environ.get("ACDIR_SOAK_REQUESTS", "2700"))
CLIENTS = 64
SEEDS_PER_REQUEST = 10  # A row's seed tells which request it belongs to, even if that never got a reply.
MIB = 2**20
REQUESTS_BETWEEN_CHANGES = 600
RARE_FIELDS = [
    {"max_tries": 2},
    {"best_of": 3, "stream": False},
    {"trace_scores": True},
    {"max_remasks_per_step": 4},
    {"max_new_tokens": 6},
    {"cache_refresh_blocks": 2},
    {"speculate": 2},
    {"min_p": 0.2},
    {"min_tokens": 1, "stop_token_ids": [65]},
    {"return_token_ids": True},
    {"logprobs_mode": "processed_logprobs", "logprobs": 1},
    {"critic": "gated"},
    {"critic": "gated", "unmask_policy": "critic"},
    {"critic": "gated", "remask_method": "count_set", "max_tries": 2, "retry": "backtrack"},
]
SAMPLERS = ["wino", "remdm", "prophet"]
SAMPLER_FIELDS = ["model", "seed", "max_tokens", "block_length", "n", "stream", "temperature"]


def mixed_request(number, questions, eos):
    """The path, the body and the number of stats rows; none for a request that is to be refused."""
    draw = random.Random(number)
    fields = {
        "model": draw.choice(["base", "base", "base", "fixed", "replaced"]),
        "seed": number * SEEDS_PER_REQUEST,
        "max_tokens": draw.choice([1, 3, 4, 8, 8, 16]),
        "block_length": draw.choice([4, 8]),
        "block_steps": draw.choice([1, 2]),
        "n": draw.choice([1, 1, 1, 1, 2]),
        "stream": draw.random() < 0.5,
        "temperature": draw.choice([0, 0.8]),
        "llada_fast_mode": draw.choice(["full_window", "block_cache", "dual_cache", "truncate_future"]),
        "remask_method": draw.choice(["count_set", "count_set", "actor_only", "low_confidence"]),
        "force_remask_window": draw.choice([0, 1, 3]),
        "reforward_after_remask": draw.random() < 0.5,
    }
    fields["unmask_policy"] = draw.choice(["confidence", "threshold", "entropy", "margin", "entropy_bounded"])
    endings = [{"stop": ["e", " t"]}, {"logit_bias": {eos: 6}}]
    for extra in (*endings, {"cfg_scale": 0.5}, {"trace": True}, {"logprobs": 1}, {"top_p": 0.9}):
        fields |= extra if draw.random() < 0.1 else {}
    for extra in RARE_FIELDS:
        fields |= extra if draw.random() < 0.03 else {}
    if draw.random() < 0.05 and not fields.keys() & {"stop", "min_tokens"}:
        fields |= draw.choice([{"response_format": {"type": "json_object"}}, {"guided_regex": f"[a-z]+{number}"}])
    elif draw.random() < 0.05:
        fields = {name: fields[name] for name in SAMPLER_FIELDS} | {"algorithm": draw.choice(SAMPLERS)}
    rows = max(fields["n"], fields.get("best_of", 0))
    question = draw.choice(questions)[: draw.randint(10, 120)]
    kind = draw.random()
    if kind < 0.03:
        return CHAT, chat_body(question, **fields, **draw.choice([{"block_lenght": 4}, {"gen_length": 10**6}])), 0
    if kind < 0.032:
        return (
            CHAT,
            chat_body(question, **fields | {"seed": fields["seed"] + FAILING_SEED_DIGIT, "n": 1, "best_of": 1}),
            1,
        )
    if kind < 0.15:
        options = [draw.choice(questions)[: draw.randint(1, 30)] for _ in range(draw.randint(1, 4))]
        items = [{"context": context, "continuation": f" {each}"} for context in (question, "") for each in options]
        scoring = {"samples": draw.choice([1, 4]), "cfg_scale": draw.choice([0, 0.5]), "is_greedy": kind < 0.05}
        if kind > 0.13:
            items, scoring = [item | {"masks": [[0]]} for item in items], {}
        return LOGLIKELIHOOD, {"items": items, "model": fields["model"], "seed": fields["seed"], **scoring}, 2
    if kind < 0.18:
        answers = [draw.choice(questions)[: draw.randint(1, 12)] for _ in range(draw.randint(1, 3))]
        judging = {"model": fields["model"], "seed": fields["seed"], "critic": "gated", "gen_length": 16}
        return JUDGE, {"prompt": question, "answers": answers, **judging}, len(answers)
    if kind < 0.7:
        return CHAT, chat_body(question, **fields), rows
    prompts = draw.choice([[question], [question, "Tom has"], [[draw.randrange(256) for _ in range(20)]]])
    return COMPLETIONS, {"prompt": prompts, **fields}, rows * len(prompts)


def write_versions(actor):
    """Give the actor weights, and return three checkpoints of its shape with others."""
    folders = [shutil.copytree(actor, actor.with_name(f"version-{seed}")) for seed in range(3)]
    for seed, folder in enumerate([actor, *folders]):
        save_transformer(random_transformer(LLaDAConfig.read(actor), torch.device("cpu"), torch.float32, seed), folder)
    return folders


def named_flags(actor):
    """Flags for two adapters, a second critic with a gate and a judge, and the example samplers."""
    gated = actor.with_name("gated")
    fit = actor_fit(LLaDAConfig.read(actor).card)
    save_critic(random_critic(CriticConfig(fit, width=16, layers=1, judge_layers=1, gate_layers=1)), gated)
    adapter = write_lora(actor, actor.with_name("adapter"), seed=0)
    flags = ["--model_id", "base", "--lora_modules", f"fixed={adapter}", f"replaced={adapter}"]
    return [
        *flags,
        "--critics",
        f"gated={gated}",
        "--plugins",
        *(ROOT / f"examples/plugins/{name}.py" for name in SAMPLERS),
    ]


def change_engine(server, turn, versions):
    """Replace an adapter. Then take turns at an update, sleep at each level, and an update that fails.

    Return the hash of any new weights.
    """
    adapter = write_lora(versions[0], versions[0].with_name(f"adapter-{turn}"), seed=turn + 1)
    load = {"lora_name": "replaced", "lora_path": str(adapter), "load_inplace": True}
    assert server.post("/v1/load_lora_adapter", load).status_code == 200
    if turn % 4 in (1, 2):
        assert server.http.post("/sleep", params={"level": turn % 4}).json() == {"is_sleeping": True}
        assert server.http.post("/wake_up").json() == {"is_sleeping": False}
        return None
    if turn % 4 == 3:
        assert server.post(UPDATE, {"model_path": str(adapter)}).status_code == 400
    return server.ask(UPDATE, {"model_path": str(versions[turn // 2 % len(versions)])})["actor_hash"]


def send(connection, number, path, body, choices):
    """What became of the request: "answered", "refused", "failed", or for a hang-up "accepted" or "unknown"."""
    connection.request("POST", path, json.dumps(body))
    if number % 10 == 0:
        seen = body.get("stream") and connection.getresponse()
        time.sleep(random.Random(number).choice([0, 0.01, 0.1, 0.3]))
        connection.close()
        return "accepted" if seen and seen.status == 200 else "unknown"
    response = connection.getresponse()
    text = response.read().decode()
    while response.status == 503 and "engine_asleep" in text:
        time.sleep(0.5)
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        text = response.read().decode()
    if body["seed"] % SEEDS_PER_REQUEST == FAILING_SEED_DIGIT:
        assert response.status == (200 if body["stream"] else 500) and "ran out of memory" in text, text
        return "failed"
    assert response.status == (200 if choices else 400), text
    if path in (LOGLIKELIHOOD, JUDGE):
        assert len(json.loads(text)["data"]) == len(body.get("items") or body["answers"])
    elif choices and body["stream"]:
        *chunks, last = data_of(text)
        assert last == "[DONE]" and sum(bool(chunk["choices"][0]["finish_reason"]) for chunk in chunks) == choices
    elif choices:
        assert len(json.loads(text)["choices"]) == choices * body["n"] // body.get("best_of", body["n"])
    return "answered" if choices else "refused"


@pytest.mark.timeout(600 + REQUESTS // 5)
def test_every_choice_gets_one_row_no_slot_leaks_and_memory_is_flat(tmp_path):
    questions = [problem.question for problem in problems(100)]
    numbers, outcomes = iter(range(REQUESTS)), {}

    # With a tiny model requests come and go as fast as they can, which is what shakes out races and leaks.
    flags = [*tiny_flags(tmp_path, answer_layers=1), *named_flags(tmp_path / "actor")]
    flags.remove("--random_weights")  # It would make every adapter zero.
    versions, hashes, changing = write_versions(tmp_path / "actor"), set(), threading.Lock()
    with (
        Server(tmp_path, *flags, "--enable_admin", env=ONE_ARENA, module="tests.clients.flaky") as server,
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        eos = server.http.get("/tokenizer_info").json()["eos_token_id"]
        plan = [mixed_request(number, questions, eos) for number in range(REQUESTS)]
        process = psutil.Process(server.process.pid)
        server.wait_idle()
        descriptors = process.num_fds()

        def client():
            connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
            for number in numbers:
                if number % REQUESTS_BETWEEN_CHANGES == 0:
                    with changing:
                        hashes.add(change_engine(server, number // REQUESTS_BETWEEN_CHANGES, versions))
                outcomes[number] = send(connection, number, *plan[number])
            connection.close()

        started = time.monotonic()
        for each in [threads.submit(client) for _ in range(CLIENTS)]:
            each.result()
        seconds = time.monotonic() - started
        server.chat(model="base", max_tokens=1, seed=-10)
        server.wait_idle()
        assert process.num_fds() <= descriptors + 2
        server.process.terminate()
        assert server.process.wait(30) == 0 and "Traceback" not in server.log()

    rows = defaultdict(list)
    with server.stats_path.open() as file:
        for row in map(json.loads, file):
            kept = {key: row[key] for key in ("item_index", "status", "actor_hash", "adapter_hash", "model")}
            rows[row["seed"] // SEEDS_PER_REQUEST].append(kept)
    for number, (_, body, choices) in enumerate(plan):
        indexes = sorted(row["item_index"] for row in rows[number])
        assert indexes == list(range(choices)) or (outcomes[number] == "unknown" and not indexes), number
        ending = "failed" if body["seed"] % SEEDS_PER_REQUEST == FAILING_SEED_DIGIT else "ok"
        allowed = {ending} if outcomes[number] in ("answered", "failed") else {ending, "cancelled"}
        assert {row["status"] for row in rows[number]} <= allowed
        assert len({(row["actor_hash"], row["adapter_hash"]) for row in rows[number]}) <= 1
        assert {row["model"] for row in rows[number]} <= {body["model"]}
    adapters = defaultdict(set)
    for row in (row for own in rows.values() for row in own):
        adapters[row["model"]].add(row["adapter_hash"])
    assert adapters["base"] == {None} and len(adapters["fixed"]) == 1
    assert len(adapters["replaced"]) >= REQUESTS // REQUESTS_BETWEEN_CHANGES
    assert {row["actor_hash"] for own in rows.values() for row in own} >= hashes - {None}
    statuses = Counter(row["status"] for number in range(REQUESTS) for row in rows[number])
    memory = [size / MIB for size in logged_memory(server.log())]
    quarter = len(memory) // 4
    quarters = [round(statistics.median(memory[start * quarter :][:quarter])) for start in range(4)]
    print(f"{REQUESTS} requests in {seconds:.0f} s: {dict(Counter(outcomes.values()))}")
    print(f"rows: {dict(statuses)}; median MiB by quarter: {quarters}")
    assert statuses["cancelled"] > REQUESTS / 100 and statuses["failed"]
    assert quarters[3] - quarters[1] < 10  # The first quarter warms the allocators up.
