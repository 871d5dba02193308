"""New weights for a running engine. The reference is always an engine that started with those weights."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from acdir_server import Engine
from acdir_server.engine.loading import host_memory
from acdir_server.engine.operation import Operation
from acdir_server.errors import CheckpointError, EngineStoppedError, RequestError, UsageError
from acdir_server.jobs import Result
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.api.harness import wait_for
from tests.backends.named_adapters import write_lora
from tests.golden import checkpoints, gemma, nemotron
from tests.tiny import write_family
from tests.weights import weights_of, write_retrained, write_weights

PROMPT = Raw([110 + index % 40 for index in range(70)])  # More than a page, so that a causal model caches a prefix.
HEAD = "model.transformer.ff_out.weight"
SMALL = {"max_model_len": 256, "max_batch_size": 4}
slow, gpu = pytest.mark.slow, pytest.mark.gpu


@dataclass(eq=False)
class Answer:
    ids: list[int]
    logprobs: list[float]

    def __eq__(self, other):
        """A cached prefix changes the last digits."""
        return self.ids == other.ids and self.logprobs == pytest.approx(other.logprobs, abs=1e-4)


def generate(engine, **settings):
    few_passes = {"max_denoising_steps": 2} if engine.config.card.canvas_length else {"gen_length": 4}
    return engine.generate(PROMPT, max_tokens=4, ignore_eos=True, top_logprobs=1, seed=1, **few_passes | settings)


def answer(engine, **settings):
    result = generate(engine, **settings)
    return Answer(result.canvas_ids, [each.logprob for each in result.logprobs])


def row_of(engine):
    return generate(engine).stats


def write_any(name, folder, family_checkpoint):
    if name == "bert":
        from tests.backends.test_masked_lm import write_model

        write_model(folder)
    elif name == "tied":
        write_family(folder, "sdar", tie_word_embeddings=True)
    elif name in ("gemma", "nemotron"):
        folder.mkdir()
        {"gemma": gemma, "nemotron": nemotron}[name].write_checkpoint(folder)
    else:
        return family_checkpoint(name)
    return folder


@pytest.fixture(scope="module")
def retrained(checkpoint, tmp_path_factory):
    return write_retrained(checkpoint, tmp_path_factory.mktemp("retrained") / "new")


@pytest.fixture
def own_engine(checkpoint):
    with Engine(checkpoint, device="cpu", **SMALL) as engine:
        yield engine


ON_GPU = {"device": "cuda", "max_batch_tokens": 128}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llada", {}),
        ("sdar", {"quantization": "int8", "offload": ["weights", "cache"]}),
        pytest.param("tied", {"offload": ["weights"]}, marks=slow),
        pytest.param("llada2", {"quantization": "int4"}, marks=slow),
        pytest.param("dream", {"actor_forward_dtype": "bfloat16"}, marks=slow),
        pytest.param("gemma", {"quantization": "fp8"}, marks=slow),
        pytest.param("nemotron", {}, marks=slow),
        pytest.param("bert", {"max_model_len": 96}, marks=slow),
        pytest.param("sdar", ON_GPU, marks=gpu),
        pytest.param("llada", ON_GPU | {"quantization": "fp8"}, marks=gpu),
        pytest.param("llada2", ON_GPU | {"quantization": "int4"}, marks=gpu),
        pytest.param("llada", ON_GPU | {"offload": ["weights"]}, marks=gpu),
        pytest.param("llada", {"device": None, "devices": ["cuda:0", "cpu"]}, marks=gpu),
    ],
)
def test_updates_and_sleep_give_the_answers_of_a_fresh_engine(family, options, family_checkpoint, tmp_path):
    first, options = write_any(family, tmp_path / "first", family_checkpoint), {"device": "cpu", **SMALL, **options}
    second = write_retrained(first, tmp_path / "second")
    with Engine(second, **options) as fresh:
        new, new_row = answer(fresh), row_of(fresh)
    with Engine(first, **options) as engine:
        old, old_row, runner = answer(engine), row_of(engine), engine.engine_thread.core.runner
        assert old != new
        assert engine.update_weights(second) == new_row["actor_hash"] != old_row["actor_hash"]
        row = row_of(engine)
        assert all(row[key] == new_row[key] for key in ("actor", "actor_hash", "actor_fingerprint"))
        assert row["cached_tokens"] == 0 and answer(engine) == new
        assert engine.engine_thread.core.runner is runner  # Its graphs were not captured again.
        del runner
        for level in (1, 2):
            engine.sleep(level)
            engine.wake_up()
            assert answer(engine) == new
        engine.sleep(2)
        engine.wake_up(["weights"])
        digest = engine.update_weights(weights_of(first))
        engine.wake_up(["kv_cache"])
        assert answer(engine) == old
        assert row_of(engine).items() >= {"actor": "tensors", "actor_hash": digest}.items()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_named_adapters_stay_through_updates_and_sleep(checkpoint, retrained, tmp_path, device):
    adapter, options = write_lora(checkpoint, tmp_path / "a", seed=1), {"device": device, "enable_lora": True, **SMALL}
    with Engine(retrained, **options) as fresh:
        fresh.load_lora_adapter("a", adapter)
        wanted = answer(fresh, model="a")
    with Engine(checkpoint, offload=["weights"] * (device == "cpu"), **options) as engine:
        engine.load_lora_adapter("a", adapter)
        engine.update_weights(retrained)
        engine.sleep(2)
        with pytest.raises(RequestError, match="weights are asleep"):
            engine.load_lora_adapter("b", adapter)
        engine.wake_up()
        assert answer(engine, model="a") == wanted != answer(engine)


@slow
def test_a_checkpoint_in_fp8_is_read_again_with_its_scales(shared):
    folder = next(shared.glob("diffusion_gemma/**/tiny-diffusion-gemma-fp8"))
    with Engine(folder, device="cpu", **SMALL) as engine:
        usual = answer(engine)
        engine.sleep(2)
        engine.wake_up()
        assert answer(engine) == usual
        engine.update_weights(weights_of(folder))
        assert answer(engine) == usual


def test_some_tensors_change_only_those(own_engine, checkpoint, retrained, tmp_path):
    new, buffer = weights_of(retrained), torch.empty(10**5, dtype=torch.float64)
    names = [name for name in new if "k_proj" in name or name == HEAD]
    write_weights(shutil.copytree(checkpoint, tmp_path / "mixed"), weights_of(checkpoint) | {n: new[n] for n in names})
    hashes = {row_of(own_engine)["actor_hash"]}
    for part in (names[:2], names[2:]):
        pairs = ((name, buffer[: new[name].numel()].view(new[name].shape).copy_(new[name])) for name in part)
        hashes.add(own_engine.update_weights(pairs))
    with Engine(tmp_path / "mixed", device="cpu", **SMALL) as fresh:
        assert answer(own_engine) == answer(fresh) and len(hashes) == 3


def test_a_refused_update_leaves_the_old_weights(own_engine, checkpoint, retrained, family_checkpoint, tmp_path):
    old, old_hash, new = answer(own_engine), row_of(own_engine)["actor_hash"], weights_of(retrained)
    last = max(name for name in new if "blocks.2" in name)
    with_nan = new | {last: new[last].index_fill(0, torch.tensor(1), torch.nan)}

    def damaged(name, file, change):
        path = shutil.copytree(retrained, tmp_path / name) / file
        path.write_bytes(change(path.read_bytes()))
        return path.parent

    def with_json(**changes):
        return lambda data: json.dumps(json.loads(data) | changes).encode()

    write_weights(shutil.copytree(retrained, tmp_path / "nan"), with_nan)
    write_weights(shutil.copytree(retrained, tmp_path / "lacking"), {HEAD: new[HEAD]})
    cases = [
        (tmp_path / "absent", "is no folder"),
        ("", "is no folder"),
        ("a\0b", "is no folder"),
        ("x" * 5000, "cannot be read"),
        ("owner/name", "is no folder"),
        (tmp_path, "config.json is missing"),
        (tmp_path / "nan", "NaN or infinite values in layer 2"),
        (tmp_path / "lacking", "lacks"),
        (family_checkpoint("sdar"), "holds another model: the family is SDAR, not LLaDA"),
        (damaged("rope", "config.json", with_json(rope_theta=7)), "rope_theta is 7"),
        (damaged("cut", "model.safetensors", lambda data: data[:-1]), "no whole safetensors file"),
        (damaged("tokens", "tokenizer.json", lambda data: data.replace(b'"a":', b'"aa":')), "another vocabulary"),
        (with_nan, f"NaN or infinite values in {last}"),
        (new | {"stray": new[HEAD]}, "unknown tensors: stray"),
        (new | {HEAD: new[HEAD][:1]}, "wrong shapes"),
        ({HEAD: new[HEAD].numpy()}, "whole torch tensors"),
        ({}, "no tensors"),
    ]
    for weights, said in cases:
        with pytest.raises(CheckpointError, match=said):
            own_engine.update_weights(weights)
    assert answer(own_engine) == old and row_of(own_engine)["actor_hash"] == old_hash


def test_an_update_that_cannot_work_is_refused(own_engine, checkpoint, retrained, monkeypatch):
    quantised = Engine(checkpoint, device="cpu", quantization="int8", **SMALL)
    with quantised, pytest.raises(CheckpointError, match="give all its tensors"):
        quantised.update_weights({HEAD: weights_of(retrained)[HEAD]})
    monkeypatch.setattr(host_memory, "free_host_bytes", lambda: 1000)
    with pytest.raises(UsageError, match="GiB of host memory"):
        own_engine.update_weights(retrained)


@slow
def test_weights_with_a_merged_adapter_are_neither_updated_nor_dropped(tmp_path):
    (base := tmp_path / "base").mkdir()
    (adapter := tmp_path / "adapter").mkdir()
    checkpoints.write_checkpoint(base, "llada")
    checkpoints.write_adapter(adapter)
    with Engine(base, adapter_path=adapter, device="cpu", **SMALL) as engine:
        for call in (lambda: engine.update_weights(base), lambda: engine.sleep(2)):
            with pytest.raises(UsageError, match="--adapter_path is merged"):
                call()


class Pause(Operation):
    def __init__(self, error=None):
        self.began, self.may_end, self.error = threading.Event(), threading.Event(), error

    def apply(self, core):
        self.began.set()
        assert self.may_end.wait(60)
        if self.error:
            raise self.error


def submit(engine, listener, **settings):
    request = RequestSettings(**{"gen_length": 8, "ignore_eos": True, "seed": 1} | settings)
    jobs = engine.planner.jobs([PROMPT], request)
    engine.engine_thread.submit(jobs, lambda event: isinstance(event, Result) and listener(event))
    return jobs[0].request_id


def test_earlier_requests_finish_on_the_old_weights_and_later_ones_wait(own_engine, retrained):
    thread, results, may_go_on = own_engine.engine_thread, [], threading.Event()
    old = own_engine.generate(PROMPT, gen_length=8, ignore_eos=True)
    submit(own_engine, lambda result: may_go_on.wait(60), gen_length=1)
    submit(own_engine, results.append, n=9)  # More than a batch holds.
    with ThreadPoolExecutor() as pool:
        update = pool.submit(own_engine.update_weights, retrained)
        wait_for(lambda: not thread._no_operation.is_set())
        submit(own_engine, results.append, n=2)
        thread.cancel(submit(own_engine, results.append))
        may_go_on.set()
        new_hash = update.result()
    new = own_engine.generate(PROMPT, gen_length=8, ignore_eos=True)
    wait_for(lambda: len(results) == 12)
    answered = [(each.stats["actor_hash"], each.canvas_ids) for each in results if each.status == "ok"]
    assert answered == [(old.stats["actor_hash"], old.canvas_ids)] * 9 + [(new_hash, new.canvas_ids)] * 2
    assert old.canvas_ids != new.canvas_ids and thread.load().waiting == 0


def test_files_that_change_while_the_engine_drains_are_not_served(own_engine, checkpoint, retrained, tmp_path):
    folder, may_go_on, old = shutil.copytree(retrained, tmp_path / "new"), threading.Event(), answer(own_engine)
    submit(own_engine, lambda result: may_go_on.wait(60), gen_length=1)
    with ThreadPoolExecutor() as pool:
        update = pool.submit(own_engine.update_weights, folder)
        wait_for(lambda: not own_engine.engine_thread._no_operation.is_set())
        write_weights(folder, {name: 2 * tensor for name, tensor in weights_of(checkpoint).items()})
        may_go_on.set()
        with pytest.raises(CheckpointError, match="has changed since"):
            update.result()
    assert answer(own_engine) == old


@pytest.mark.parametrize(("error", "status"), [(KeyError(), "ok"), (EngineStoppedError(), "failed")])
def test_a_request_that_waits_for_a_failing_operation_gets_its_result(own_engine, error, status):
    pause, results = Pause(error), []
    with ThreadPoolExecutor() as pool:
        operation = pool.submit(own_engine.engine_thread.operate, pause)
        assert pause.began.wait(60)
        submit(own_engine, results.append)
        pause.may_end.set()
        assert isinstance(operation.exception(), type(error))
    assert [result.status for result in wait_for(lambda: results)] == [status]


def test_closing_ends_an_operation_that_waits_and_the_requests_behind_it(own_engine):
    results = []
    submit(own_engine, results.append, gen_length=160, n=200)
    with ThreadPoolExecutor() as pool:
        operation = pool.submit(own_engine.engine_thread.operate, Pause())
        wait_for(lambda: not own_engine.engine_thread._no_operation.is_set())
        submit(own_engine, results.append)
        own_engine.close()
        assert isinstance(operation.exception(), EngineStoppedError)
    assert [result.status for result in results] == ["cancelled"] * 201
