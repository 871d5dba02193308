"""The documented Python names, used as the docs and the example plug-ins use them.

Import only documented paths here: this file must pass unedited when internals move.
"""

import inspect
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from acdir_server.metrics.scorers import Score
from acdir_server.networks.card import ActorCard
from acdir_server.networks.config_file import ConfigFile
from acdir_server.networks.critic import AnswerVerdict, Critic, Verdict
from acdir_server.networks.layers.linear import LinearMethod
from acdir_server.networks.tensor_names import TensorNames
from acdir_server.networks.transformer_config import TransformerConfig

from acdir_server import Engine, options, settings
from acdir_server.decoding.policy import Candidates, Policy
from acdir_server.decoding.remask import Rule, Window, certain_verdict
from acdir_server.errors import CheckpointError, GenerationError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from acdir_server.text import truncate_repetition

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples" / "plugins"
QUESTION = "What is 12 + 30?"
CANVAS = {"gen_length": 4, "block_length": 4, "block_steps": 4, "ignore_eos": True}
HARNESS_MODULES = [
    *(f"lm_eval{part}" for part in ("", ".__main__", ".models", ".api.instance", ".api.model", ".api.registry")),
    "opencompass.models.base_api",
]
INSTALLED_PLUGIN = """
from pydantic import BaseModel

from acdir_server.decoding.policy import Policy
from acdir_server.decoding.remask import Rule, certain_verdict

seen = {}

class Options(BaseModel):
    level: int = 1

class Watching(Rule):
    needs_hidden = True

    def judge(self, window):
        seen["window"] = window
        seen["verdict"] = certain_verdict(window.noise, 0 * window.allowed.sum(-1))
        return seen["verdict"]

class Rightmost(Policy):
    def priority(self, candidates):
        seen["candidates"] = candidates
        return candidates.position.float()

    def share(self, scheduled, card):
        seen["card"] = card
        return 2 * scheduled

    def also_commit(self, candidates):
        return candidates.position == 0

def build(critic):
    seen["critic"] = critic
    return Watching()

policy = Rightmost()
"""


class RejectsAnswers(Rule):
    judges_answers = True
    needs_distribution = False

    def judge(self, window):
        return certain_verdict(window.noise, count=0 * window.allowed.sum(-1))

    def judge_answer(self, window):
        return AnswerVerdict(logit=torch.full((len(window.noise),), -9.0), token_scores=window.noise)


class Raises(Rule):
    def judge(self, window):
        raise ValueError("a faulty rule")


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """The demo, with two example plug-ins, one that an entry point declares, and two rules from Python."""
    site = tmp_path_factory.mktemp("site")
    (site / "installed_plugin.py").write_text(INSTALLED_PLUGIN)
    (metadata := site / "installed_plugin-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: installed-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[acdir.plugins]\ninstalled = installed_plugin\n")
    plugins = [EXAMPLES / "second_thoughts.py", EXAMPLES / "leaning_left.py"]
    rules = {"rejects": RejectsAnswers(), "raises": Raises()}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        loaded = Engine(ckpt_path=None, plugins=plugins, rules=rules, device="cpu", remask_method="actor_only")
    with loaded as entered:
        yield entered


@pytest.fixture(scope="module")
def seen(engine):
    """What the engine handed to the installed plug-in during one request, and the request's result."""
    chosen = {"remask_method": "installed", "unmask_policy": "installed", "plugin_options": {"level": 3}}
    result = engine.generate(QUESTION, **CANVAS, **chosen, trace=True)
    return SimpleNamespace(**sys.modules["installed_plugin"].seen, result=result)


def test_generate_generate_many_and_stream(engine):
    result = engine.generate(QUESTION, **CANVAS)
    assert isinstance(result.text, str) and result.text
    assert (len(result.canvas_ids), result.stats["forward_passes"]) == (4, 4)
    assert "".join(event.text for event in engine.stream(QUESTION, **CANVAS) if isinstance(event, Delta)) == result.text
    samples = engine.generate_many([QUESTION, [{"role": "user", "content": QUESTION}]], n=2, seed=1, **CANVAS)
    assert [sample.canvas_ids for sample in samples] == [result.canvas_ids] * 4


def test_raw_takes_text_or_ids_and_a_suffix(engine):
    results = engine.generate_many([Raw("12 +"), Raw([20, 21]), Raw("12 +", " = 42"), Raw([20], suffix="42")], **CANVAS)
    assert [len(result.canvas_ids) for result in results] == [4] * 4


def test_loglikelihood(engine):
    (scored,) = engine.loglikelihood([("So 12 + 30 =", [20, 21])], samples=128, seed=1)
    assert (scored.loglikelihood < 0, scored.std_error, scored.tokens) == (True, 0, 2)


def test_judge(engine):
    (judged,) = engine.judge("What is 12 + 30?", ["42"], gen_length=4)
    assert 0 <= judged.answer_score <= 1 and "".join(each.token for each in judged.tokens) == "42"
    assert all(0 <= each.score <= 1 for each in judged.tokens)


def test_a_generation_error_has_the_results(engine):
    with pytest.raises(GenerationError, match="a faulty rule") as raised:
        engine.generate_many([QUESTION], n=2, remask_method="raises", **CANVAS)
    assert [len(result.canvas_ids) for result in raised.value.results] == [4, 4]


def test_truncate_repetition():
    assert truncate_repetition("They met. They agreed. They agreed. They agreed.") == "They met. They agreed."


def test_settings_and_options_name_the_keywords():
    assert settings.RequestSettings(gen_length=8, n=2).n == 2
    assert settings.ScoringSettings(samples=4).samples == 4
    assert options.EngineOptions(ckpt_path="folder", gen_length=8).gen_length == 8


def test_the_example_rule_and_policy_run_with_their_options(engine):
    chosen = {"remask_method": "second_thoughts", "unmask_policy": "leaning_left"}
    result = engine.generate(QUESTION, **CANVAS, **chosen, plugin_options={"slope": 0.05, "max_entropy": 0})
    assert result.stats["plugin_options"] == {"slope": 0.05, "max_entropy": 0}
    assert result.stats["remask_count"] > 0


def test_a_rule_gets_the_critic_and_every_documented_member_of_its_window(seen):
    window, shape = seen.window, seen.window.allowed.shape
    assert isinstance(seen.critic, Critic) and isinstance(window, Window) and isinstance(seen.verdict, Verdict)
    for name in ("allowed", "entropy", "runner_up", "runner_up_probability", "noise"):
        assert getattr(window, name).size() == shape, name
    for name in ("present", "probability", "commit_probability", "agrees", "age", "distance"):
        assert getattr(window.visible, name).size() == shape, name
    for array in (window.tokens, window.positions):
        assert isinstance(array, np.ndarray) and array.shape == shape
    assert (len(shape), window.visible.hidden.shape[:2], window.options.level) == (2, shape, 3)


def test_a_policy_gets_every_documented_member_of_its_candidates(seen):
    candidates, shape = seen.candidates, seen.candidates.position.shape
    assert isinstance(candidates, Candidates) and isinstance(seen.card, ActorCard)
    for name in ("token", "confidence", "entropy", "top_probability", "runner_up", "runner_up_probability", "noise"):
        assert getattr(candidates, name).size() == shape, name
    assert candidates.running_sum(values=candidates.entropy, priority=candidates.confidence).shape == shape
    assert (len(shape), candidates.options.level) == (1, 3)


def test_a_policys_priority_share_and_also_commit_decide_a_step(seen):
    assert sorted(commit["position"] for commit in seen.result.trace[0]["commits"]) == [0, 2, 3]


def test_a_rule_that_judges_answers_serves_max_tries(engine):
    result = engine.generate(QUESTION, **CANVAS, remask_method="rejects", max_tries=2)
    assert result.stats["answer_score"] < 0.01 and result.stats["forward_passes"] >= 8


def test_the_switches_of_rules_and_policies_have_their_defaults():
    assert (Rule.needs_hidden, Rule.judges_answers) == (False, False)
    for base in (Rule, Policy):
        assert (base.capturable, base.needs_distribution) == (False, True)


def test_the_example_scorer_runs_under_python_dash_m(tmp_path, monkeypatch):
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"question": QUESTION, "answer": "1000"}))
    flags = ["--plugins", EXAMPLES / "within.py", "--scorer", "within", "--plugin_options", '{"tolerance": 1}']
    flags += ["--data", data, "--device", "cpu", "--gen_length", 16, "--output", tmp_path / "out"]
    monkeypatch.setattr(sys, "argv", ["acdir", "eval", *map(str, flags)])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("acdir_server", run_name="__main__")
    assert json.loads((tmp_path / "out" / "predictions.jsonl").read_text())["correct"]
    assert (Score(0.0).extracted, Score(1.0, extracted="42").extracted) == (None, "42")


def test_a_family_is_a_subclass_of_transformer_config(tmp_path):
    class BlockQwenConfig(TransformerConfig):
        family = "BlockQwen"
        architectures = ("BlockQwenForMaskedLM",)
        model_type = "block_qwen"
        end_tokens = ("<|im_end|>",)
        tensor_names = TensorNames(head="output")

        @classmethod
        def fields_from(cls, file):
            file.require({"attention_bias": False})
            return file.llama_sizes() | {"qkv_bias": True}

    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size", "rope_theta")
    values = dict.fromkeys((*sizes, "max_position_embeddings"), 4)
    (tmp_path / "config.json").write_text(json.dumps(values))
    config = BlockQwenConfig(**BlockQwenConfig.fields_from(ConfigFile(tmp_path)))
    assert (config.d_model, config.qkv_bias, config.decoding(), config.bpe_split) == (4, True, {}, None)
    assert (TransformerConfig.end_tokens, TransformerConfig.tensor_names) == ((), TensorNames())
    assert TransformerConfig.fields_from(ConfigFile(tmp_path)) == ConfigFile(tmp_path).llama_sizes()
    (tmp_path / "config.json").write_text(json.dumps(values | {"attention_bias": True}))
    with pytest.raises(CheckpointError, match="attention_bias"):
        BlockQwenConfig.fields_from(ConfigFile(tmp_path))


@pytest.mark.parametrize(
    ("dataclass", "names"),
    [
        (
            TransformerConfig,
            "d_model n_layers n_heads mlp_hidden_size embedding_size mask_token_id eos_token_id max_sequence_length "
            "rope_theta rms_norm_eps key_value_heads head_dim rotary_dim qkv_bias qk_norm tied_head experts "
            "other_end_ids",
        ),
        (
            TensorNames,
            "embedding final_norm head layer attention_norm qkv qk_norms attention_out mlp_norm mlp mlp_parts router "
            "router_bias expert shared_expert",
        ),
        (ActorCard, "block_causal logit_shift fast_modes schedule defaults"),
    ],
    ids=["TransformerConfig", "TensorNames", "ActorCard"],
)
def test_the_fields_that_a_family_sets(dataclass, names):
    assert set(names.split()) <= inspect.signature(dataclass).parameters.keys()


def test_a_weight_format_is_a_subclass_of_linear_method():
    class Unchanged(LinearMethod):
        pass

    layer, rows, method = torch.nn.Linear(4, 3), torch.ones(2, 4), Unchanged()
    method.prepare(layer)
    torch.testing.assert_close(method.multiply(method.as_input(rows), layer), layer(rows))


@pytest.mark.parametrize(
    ("path", "keywords"),
    [
        ("lm_eval.ACDiRLM", "num_concurrent is_greedy max_gen_toks"),
        ("opencompass.ACDiR", "meta_template extra_body max_workers answer_after"),
    ],
    ids=["lm-eval", "opencompass"],
)
def test_the_harness_classes_take_their_documented_keywords(monkeypatch, path, keywords):
    """The harnesses are not installed here, so their modules are mocked. tests/clients runs the real ones."""
    harness = Mock(LM=object, BaseAPIModel=object, Instance=object, register_model=lambda name: lambda model: model)
    for name in HARNESS_MODULES:
        monkeypatch.setitem(sys.modules, name, harness)
    module, name = path.split(".")
    model = runpy.run_module(f"acdir_server.harnesses.{module}")[name]
    documented = {"base_url", "api_key", "samples", "cfg_scale", "scoring_seed", *keywords.split()}
    assert documented <= inspect.signature(model).parameters.keys()
