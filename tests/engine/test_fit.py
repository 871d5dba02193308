"""What is known from a config and the free memory alone: the split, and the flags that would make a model fit."""

import shlex

import pytest
import torch
from acdir_server.networks.families import read_family_config

from acdir_server.bench.options import SHAPES
from acdir_server.config.engine_config import DEMO_ACTOR, EngineConfig
from acdir_server.engine.loading.budget import GIB
from acdir_server.engine.loading.fit import fit, merging_device
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions


@pytest.fixture
def fit_on(monkeypatch):
    """Fit a shape on GPUs with so many GiB free. Its folder has no weights, so none can have been looked for."""

    def run(*gpus, shape="llada-8b", host=64, **options):
        def free(device):
            if gpus[device.index] is None:
                raise RuntimeError("busy")
            return [int(gpus[device.index] * GIB)]

        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "mem_get_info", free)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
        monkeypatch.setattr("acdir_server.engine.loading.budget.free_host_bytes", lambda: host * GIB)
        model = {"ckpt_path": SHAPES / shape, "tokenizer_path": DEMO_ACTOR, "random_weights": True}
        config = EngineConfig(EngineOptions(**model, **options))
        devices = config.options.devices or ["cuda:0" if gpus else "cpu"]
        return fit(config, config.actor_config, [torch.device(name) for name in devices])

    return run


def advice(fit_on, *gpus, **options):
    with pytest.raises(UsageError) as refusal:
        fit_on(*gpus, **options)
    return str(refusal.value).partition("any one of these: ")[2].rstrip(".").split("; ")


def as_options(flags):
    return {name: " ".join(values) for name, *values in map(shlex.split, flags.split("--")[1:])}


@pytest.mark.parametrize(
    ("gpus", "options", "named", "not_named"),
    [
        ([7.8], {}, ["--quantization int4", "--offload weights", "--devices cuda:0,cpu"], ["--quantization int8"]),
        ([15.2], {}, ["--quantization int8", "--quantization int4"], ["--offload cache"]),
        ([11.5, 11.5], {}, ["--devices cuda:0,cuda:1"], []),
        ([11.5], {"host": 4}, ["--quantization int4"], ["--offload weights", "--devices cuda:0,cpu"]),
        ([23.5], {"shape": "llada2-mini"}, ["--quantization int8"], []),
        ([22], {"shape": "diffusiongemma-26b"}, ["--quantization int4"], ["--quantization int8", "--offload cache"]),
        ([23.5], {"actor_forward_dtype": "float32"}, ["--actor_forward_dtype bfloat16"], []),
        ([79], {"max_memory_gib": 12}, ["--quantization int8", "a higher --max_memory_gib"], []),
        ([11.5], {"shape": "sdar-8b", "quantization": "int8"}, ["--quantization int4"], []),  # No room for a cache.
        ([7.5], {"device": "cuda:0"}, ["--offload weights"], ["--devices cuda:0,cpu"]),
        ([7.5, 23], {"devices": "cuda:0,cpu", "host": 4}, ["--devices cuda:0,cuda:1"], []),
        ([7.8, None], {}, ["--quantization int4"], ["--devices cuda:0,cuda:1"]),
        ([], {"host": 12}, ["--quantization int4"], ["--offload weights"]),
    ],
)
@pytest.mark.slow
def test_the_advice_names_flags_that_fit_and_no_others(fit_on, gpus, options, named, not_named):
    remedies = advice(fit_on, *gpus, **options)
    assert set(named) <= set(remedies) and not set(not_named) & set(remedies)
    for flags in (each for each in remedies if each.startswith("--")):
        assert fit_on(*gpus, **options | as_options(flags)).shares


def test_a_model_that_nothing_makes_fit_says_so(fit_on):
    with pytest.raises(UsageError, match=r"On cuda:0 the weights take 14\.9 GiB .* leaves 2\.0\. No flag"):
        fit_on(2, host=4)


def layers(split):
    return [len(share.layers) for share in split.shares]


def test_gpus_get_layers_by_their_free_memory_and_a_cpu_only_the_rest(fit_on):
    assert layers(fit_on(24, 24, devices="cuda:0,cuda:1")) == [14, 18]  # The first has the embedding and the head.
    assert layers(fit_on(24, 12, devices="cuda:0,cuda:1")) == [21, 11]
    assert layers(fit_on(80, devices="cuda:0,cpu")) == [31, 1]
    small, large = (layers(fit_on(gib, devices="cuda:0,cpu"))[0] for gib in (8, 12))
    assert 1 < small < large < 31
    assert layers(fit_on(80, devices="cuda:0,cpu", max_memory_gib=12))[0] in range(small, 31)
    assert layers(fit_on(devices="cpu,cpu")) == [16, 16]


def test_a_small_model_fits_a_crowded_card(fit_on):
    assert fit_on(0.5, shape=DEMO_ACTOR).shares and fit_on(80, shape=DEMO_ACTOR, max_memory_gib=1.7).shares


def test_an_adapter_is_merged_on_the_card_only_where_the_whole_model_fits_there(fit_on):
    config, gpu = read_family_config(SHAPES / "llada-8b"), torch.device("cuda:0")
    fit_on(80, host=4)
    assert merging_device(config, torch.bfloat16, gpu, None) == gpu
    with pytest.raises(UsageError, match="Run `acdir merge`"):
        merging_device(config, torch.bfloat16, gpu, 12)
    fit_on(12, quantization="int4")
    assert merging_device(config, torch.bfloat16, gpu, None).type == "cpu"
