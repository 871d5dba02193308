"""Named adapters and critics over HTTP, in evaluations, and on replicas."""

import asyncio
import json
import os
import shutil

import openai
import pytest

from acdir_server.cluster import link
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.adapter_operations import LoadAdapter, UnloadAdapter
from acdir_server.errors import CheckpointError
from acdir_server.jobs import Result
from acdir_server.options import EngineOptions
from tests.api.harness import CHAT, LOGLIKELIHOOD, Server, chat_body, error_of
from tests.backends.named_adapters import write_lora
from tests.cluster.test_service import Wire, cluster_of, jobs_of
from tests.evaluation.harness import predictions_of, write_sums

pytestmark = pytest.mark.slow
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
SHORT = {"max_tokens": 8, "gen_length": 8, "ignore_eos": True}
on_ray = pytest.mark.skipif(not os.environ.get("ACDIR_TEST_RAY"), reason=".ci/checks/ray.sh runs it")


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    return {name: write_lora(checkpoint, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="module", params=[[], pytest.param(["--replicas", 2], marks=on_ray)], ids=["local", "ray"])
def served(request, checkpoint, adapters, tmp_path_factory):
    """The server's paths are relative to its working directory."""
    folder = tmp_path_factory.mktemp("served")
    shutil.copytree(adapters["a"], folder / "a")
    shutil.copytree(checkpoint / "critic", folder / "critic")
    stored = shutil.copytree(checkpoint / "critic", folder / "plain") / "config.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"settings": {"use_chat_template": False}}))
    flags = ["--ckpt_path", checkpoint, "--model_id", "base", "--enable_admin", "--enable-lora", "--max-loras", 2]
    flags += ["--lora-modules", "org/a=a", "--critics", "c=critic", "plain=plain", "--critic_ckpt_path", ""]
    with Server(folder, *flags, *request.param, cwd=folder) as running:
        yield running


def test_model_chooses_an_adapter_on_every_route(served):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
    assert [(each.id, getattr(each, "parent", None)) for each in client.models.list()] == [
        ("base", None),
        ("org/a", "base"),
    ]
    assert client.models.retrieve("org/a").id == "org/a"
    bodies = {
        CHAT: chat_body(**SHORT),
        "/v1/completions": {"prompt": "x", **SHORT},
        "/v1/responses": {"input": "x", **SHORT},
        LOGLIKELIHOOD: {"items": [{"context": "x", "continuation": "y"}]},
    }
    for path, body in bodies.items():
        assert [served.ask(path, body | {"model": name})["model"] for name in ("org/a", "base")] == ["org/a", "base"]
        assert error_of(served.post(path, body | {"model": "org/b"}), 404)["code"] == "model_not_found"
    assert {chunk["model"] for chunk in served.stream(CHAT, chat_body(model="org/a", **SHORT))} == {"org/a"}
    adapted, base = (served.choice(model=name, critic="c", **SHORT) for name in ("org/a", None))
    assert adapted["message"] != base["message"]
    (row,) = served.rows(request_id=adapted["acdir"]["request_id"])
    assert (row["model"], row["critic"], row["remask_method"]) == ("org/a", "c", "count_set")
    assert row["adapter_hash"] and row["critic_hash"] and base["acdir"]["adapter_hash"] is None
    assert error_of(served.post(CHAT, chat_body(model="base", critic="d")))["param"] == "critic"


def test_tokenize_renders_a_chat_with_the_named_critics_settings(served):
    usual, plain = (served.ask("/tokenize", chat_body(critic=name))["tokens"] for name in (None, "plain"))
    assert (
        plain == served.chat(model="base", critic="plain", return_token_ids=True, **SHORT)["prompt_token_ids"] != usual
    )
    assert error_of(served.post("/tokenize", chat_body(critic="d")))["param"] == "critic"


def test_acdir_chat_and_the_playground_choose_by_name(served, capsys):
    def chat(*flags):
        return main(["chat", "hi", "--gen_length", "8", *flags]), *capsys.readouterr()

    for flags, row in ((["--model", "org/a"], {"model": "org/a"}), (["--critic", "c"], {"critic": "c"})):
        status, answer, _ = chat("--url", served.url, "--seed", "77", *flags)
        assert status == 0 and answer.strip() and served.rows(seed=77, **row)
        assert "needs --url" in chat(*flags)[2]
    assert "Use base, org/a" in chat("--url", served.url, "--model", "org/b")[2]
    assert "No critic is called 'd'" in chat("--url", served.url, "--critic", "d")[2]
    chosen = {"model": "org/a", "critic": "c"}
    plain, about = (served.http.get("/playground/about", params=each).json() for each in ({}, chosen))
    assert (plain["model"], plain["defaults"]["remask_method"]) == ("base", "actor_only")
    assert (about["model"], about["defaults"]["remask_method"]) == ("org/a", "count_set")


def test_the_routes_load_replace_and_unload(served, adapters, tmp_path):
    def texts(model):
        return {each["message"]["content"] for each in served.chat(model=model, n=4, **SHORT)["choices"]}

    load = {"lora_name": "b", "lora_path": str(adapters["b"])}
    assert served.post(LOAD, load).text == "Success: LoRA adapter 'b' added successfully."
    assert len(texts("b")) == 1 and texts("b") != texts("org/a")
    assert "load_inplace" in error_of(served.post(LOAD, load))["message"]
    assert "slots" in error_of(served.post(LOAD, load | {"lora_name": "c"}))["message"]
    load["load_inplace"] = True
    for bad in (str(tmp_path), str(tmp_path / "missing"), "", "/a\0b", "~nobody-here/a", "/" + "x" * 300):
        error_of(served.post(LOAD, load | {"lora_path": bad}))
    assert served.post(LOAD, load | {"lora_path": str(adapters["a"])}).status_code == 200
    assert texts("b") == texts("org/a")
    assert served.post(UNLOAD, {"lora_name": "b"}).status_code == 200
    error_of(served.post(UNLOAD, {"lora_name": "b"}), 404)
    error_of(served.post(CHAT, chat_body(model="b")), 404)
    error_of(served.http.get("/v1/models/b"), 404)


def test_an_evaluation_chooses_by_name_here_and_on_a_server(served, checkpoint, adapters, tmp_path, capsys):
    task = ["--data", write_sums(tmp_path / "sums.jsonl", 2), "--gen_length", 8]
    local = ["--ckpt_path", checkpoint, "--device", "cpu"]
    named = [*local, "--lora_modules", *(f"{name}={path}" for name, path in adapters.items())]
    named += ["--critics", f"c={checkpoint / 'critic'}", "--critic_ckpt_path", ""]

    def run(output, *flags, status=0):
        assert main(list(map(str, ["eval", *task, "--output", tmp_path / output, *flags]))) == status
        return [each["text"] for each in predictions_of(tmp_path / output)]

    here = run("here", *named, "--model", "a", "--critic", "c")
    assert here == run("there", "--url", served.url, "--model", "org/a", "--critic", "c")
    assert here != run("other", *named, "--model", "b", "--critic", "c")
    assert here == run("here", *local, "--adapter_path", adapters["a"], "--critic_ckpt_path", checkpoint / "critic")
    run("here", *named, "--model", "b", "--critic", "c", status=2)
    assert "adapter_hash was" in capsys.readouterr().err
    run("here", *named, "--model", "z", status=2)
    assert "'z' is not served" in capsys.readouterr().err


def test_a_matrix_sweeps_adapters(checkpoint, adapters, tmp_path):
    shutil.copytree(adapters["a"], tmp_path / "a")
    (tmp_path / "matrix.toml").write_text(
        f'output = "{tmp_path / "out"}"\n'
        f'[defaults]\nckpt_path = "{checkpoint}"\ndevice = "cpu"\ngen_length = 8\nmodel = "a"\n'
        f'lora_modules = {{a = "a", b = "{adapters["b"]}"}}\n'
        f'[tasks.sums]\ndata = "{write_sums(tmp_path / "sums.jsonl", 1)}"\n'
        '[settings.first]\n[settings.second]\nmodel = "b"\n'
    )
    assert main(["matrix", str(tmp_path / "matrix.toml")]) == 0
    files = sorted((tmp_path / "out").glob("*/*/predictions.jsonl"))
    assert [predictions_of(file.parent)[0]["stats"]["model"] for file in files] == ["a", "b"]


def test_a_restarted_replica_gets_the_last_adapters_and_no_other_bytes(checkpoint, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(link, "_PAUSE_S", 0.005)
    options = EngineOptions(ckpt_path=checkpoint, device="cpu", lora_modules={"a": adapters["a"]})
    path = str(shutil.copytree(adapters["b"], tmp_path / "b"))

    async def scenario():
        config = EngineConfig(options)
        async with cluster_of(config, 1) as (service, _):
            await service.operate(UnloadAdapter("a"))
            await service.operate(LoadAdapter("b", path))
            (result,) = [each async for each in service.submit(jobs_of(config, model="b")) if isinstance(each, Result)]
            entries = service._log._entries
        assert len(entries) == 1
        restarted = Wire(EngineConfig(options))
        await restarted("open", "")
        write_lora(checkpoint, tmp_path / "b", 7)
        _, failure = await restarted("operate", entries)
        assert isinstance(failure, CheckpointError) and "changed" in str(failure)
        shutil.copytree(adapters["b"], path, dirs_exist_ok=True)
        greeting, failure = await restarted("operate", entries)
        await restarted.service.close()
        assert failure is None and list(greeting.facts["adapters"]) == ["b"]
        assert greeting.facts["adapters"]["b"]["adapter_hash"] == result.stats["adapter_hash"]

    asyncio.run(scenario())
