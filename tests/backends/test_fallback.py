"""What `lmdeploy` and `auto` do where LMDeploy cannot run."""

import sys

import pytest

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions


@pytest.fixture
def without_lmdeploy(monkeypatch):
    for name in ("lmdeploy", *(name for name in sys.modules if name.startswith("lmdeploy."))):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "acdir_server.networks.models.lmdeploy_llama", raising=False)


def test_lmdeploy_says_how_to_install_it_before_it_reads_weights(checkpoint, without_lmdeploy, monkeypatch):
    monkeypatch.setattr(EngineConfig, "fetch_weights", None)
    with pytest.raises(UsageError, match=r"does not import .*pip install '\.\[lmdeploy\]'"):
        Engine(checkpoint, actor_forward_backend="lmdeploy", device="cpu")


def test_auto_says_why_and_serves_with_hf(checkpoint, without_lmdeploy, caplog):
    with Engine(checkpoint, actor_forward_backend="auto", device="cpu") as engine:
        assert engine.generate("hello", gen_length=2).stats["backend"] == "hf"
    assert "instead of LMDeploy: it does not import" in caplog.text


def test_fp8_rules_it_out(checkpoint, caplog):
    options = {"ckpt_path": checkpoint, "quantization": "fp8"}
    assert EngineConfig(EngineOptions(actor_forward_backend="auto", **options)).backend == "hf"
    assert "no --quantization fp8" in caplog.text
    with pytest.raises(UsageError, match="no --quantization fp8"):
        EngineConfig(EngineOptions(actor_forward_backend="lmdeploy", **options))
