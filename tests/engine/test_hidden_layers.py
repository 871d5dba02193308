"""Rules that ask for their own hidden layers."""

import pytest
import torch
import transformers
from acdir_server.networks.families.llada import LLaDAConfig
from acdir_server.networks.loader.footprint import pass_footprint
from acdir_server.networks.models.transformer import Transformer
from safetensors.torch import load_file

from acdir_server import Engine
from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.remask import Rule, certain_verdict
from acdir_server.errors import UsageError
from acdir_server.training.probe import Probe
from tests.backends.test_masked_lm import ARCHITECTURES, write_model
from tests.engine.naive import canvases
from tests.engine.strategies import job_of
from tests.tiny import CONFIG, FAMILIES, MASK, write_family

PROMPT = [10, 20, 30]
CANVAS = {"gen_length": 8, "block_length": 8, "block_steps": 4, "ignore_eos": True, "trace": True}


class Watcher(Rule):
    def __init__(self, layers):
        self.needs_hidden, self.seen = layers, {}

    def judge(self, window):
        present = window.visible.present[0]
        self.seen[window.passes[0]] = window.visible.hidden[0, present]
        return certain_verdict(window.noise, 0 * window.allowed.sum(-1))


class Projecting(Rule):
    """Remasks by scores that depend on every layer, and on the layers' order."""

    capturable = True

    def __init__(self, layers):
        self.needs_hidden = layers

    def judge(self, window):
        states = window.visible.hidden.float().tanh().mean(-1)
        scores = sum((index + 1) * state for index, state in enumerate(states.unbind(-1)))
        return certain_verdict(scores, window.allowed.sum(-1).clamp(max=1))


def assert_states(folder, layers, hidden_states, shift=0, **options):
    """`hidden_states` maps ids [1, length] to transformers' tuple."""
    rules = {f"rule_{index}": Watcher(each) for index, each in enumerate(layers)}
    with Engine(folder, rules=rules, **{"device": "cpu", **options}) as engine:
        results = engine.run([job_of(engine, PROMPT, CANVAS | {"remask_method": name}) for name in rules])
    for rule, result in zip(rules.values(), results, strict=True):
        checked = [canvas for _, canvas in canvases(result)][1:]
        assert len(checked) == len(rule.seen) > 2
        for canvas, got in zip(checked, rule.seen.values(), strict=True):
            states = hidden_states(torch.tensor([PROMPT + canvas]))
            rows = [len(PROMPT) + place - shift for place, token in enumerate(canvas) if token != MASK]
            expected = torch.stack([states[layer][0, rows] for layer in rule.needs_hidden], dim=1)
            torch.testing.assert_close(got, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("placement", [{}, {"device": None, "devices": "cpu,cpu"}])
def test_a_transformers_states_are_those_of_hugging_face_in_each_rules_order(tmp_path, placement):
    write_family(tmp_path, "dream", num_hidden_layers=5)
    sizes = {name: value for name, value in FAMILIES["dream"][0].items() if name != "architectures"}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**sizes | {"num_hidden_layers": 5})).eval()
    model.requires_grad_(False).load_state_dict(load_file(tmp_path / "model.safetensors"))

    def hidden_states(ids):
        bidirectional = torch.zeros(1, 1, ids.shape[1], ids.shape[1])
        return model(ids, attention_mask=bidirectional, output_hidden_states=True).hidden_states

    assert_states(tmp_path, [(4, -1, 0, 1, 2), [-3], (5, -6)], hidden_states, shift=1, **placement)


def test_a_masked_lms_states_are_those_of_hugging_face(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "bert", {"num_hidden_layers": 4})
    model = write_model(tmp_path)
    assert_states(tmp_path, [(3, -1, 1, 0)], lambda ids: model(ids, output_hidden_states=True).hidden_states)


def test_the_built_in_critic_and_training_keep_their_three_layers_and_memory_counts_the_rest(checkpoint):
    def observe(**rules):
        with Engine(checkpoint, critic_ckpt_path=checkpoint / "critic", rules=rules, device="cpu") as engine:
            request = CANVAS | {"count_logit_bias": "0,9,9"}
            jobs = [job_of(engine, PROMPT, request | {"remask_method": name}) for name in ("count_set", *rules)]
            result, ids = engine.run(jobs)[0], torch.tensor([PROMPT])
            hidden = Probe(engine)(ids, ids, ids > 0, ids, with_hidden=True).hidden
            return result, hidden, engine.models

    (plain, plain_hidden, plain_models), (result, hidden, models) = observe(), observe(own=Projecting((2, 0, 1, 2)))
    assert result.canvas_ids == plain.canvas_ids and result.stats["remask_count"] == plain.stats["remask_count"] > 0
    assert torch.equal(hidden, plain_hidden)
    assert (plain_models.actor.extra_layers, models.actor.extra_layers) == ((), (2,))
    (before,), (after,) = plain_models.footprints.values(), models.footprints.values()
    assert before.activation_per_token == pass_footprint(CONFIG, torch.float32).activation_per_token
    assert after.activation_per_token == models.actor.activation_bytes_per_token > before.activation_per_token
    assert after.state_per_token >= before.state_per_token + 4 * CONFIG.d_model


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(EngineConfig, "fetch_weights", lambda config: pytest.fail("the weights were loaded"))


@pytest.mark.parametrize(
    ("layers", "told"),
    [((0, 4), "layer 4, and this actor has 3"), ([-5], "to -4"), (-1, "tuple"), ((1.0,), "tuple"), ("all", "tuple")],
)
def test_a_bad_layer_is_refused_before_the_weights_load(checkpoint, no_weights, layers, told):
    with pytest.raises(UsageError, match=told):
        Engine(checkpoint, rules={"own": Watcher(layers)}, device="cpu")


def test_a_family_with_its_own_forward_refuses_further_layers(checkpoint, no_weights, monkeypatch):
    class Own(Transformer):
        def forward(self, batch, stages=()):
            raise NotImplementedError

    monkeypatch.setattr(LLaDAConfig, "model_class", lambda config: Own)
    with pytest.raises(UsageError, match=r"keeps only the hidden layers \(0, 1, 3\)"):
        Engine(checkpoint, rules={"own": Watcher((2,))}, device="cpu")


def test_a_masked_lm_refuses_a_layer_of_another_shape(tmp_path, no_weights, monkeypatch):
    write_model(tmp_path)
    forward = transformers.BertForMaskedLM.forward

    def pooling(*arguments, **keywords):
        output = forward(*arguments, **keywords)
        first, middle, last = output.hidden_states
        output.hidden_states = first, middle[:, ::2], last
        return output

    monkeypatch.setattr(transformers.BertForMaskedLM, "forward", pooling)
    with pytest.raises(UsageError, match=r"hidden layer 1\. .* choose from \[0, 2\]"):
        Engine(tmp_path, rules={"own": Watcher((1,))}, device="cpu")


@pytest.mark.gpu
def test_cuda_graphs_give_each_rule_its_own_layers(checkpoint, monkeypatch):
    rules = {"wide": Projecting((2, -1, 0, 1, 2)), "narrow": Projecting((2,))}
    options = {"critic_ckpt_path": checkpoint / "critic", "rules": rules, "actor_forward_dtype": "float32"}
    options |= {"max_batch_tokens": 96, "max_batch_size": 8}
    requests = [CANVAS | {"remask_method": name, "count_logit_bias": "0,9,9"} for name in (*rules, "count_set")]
    with Engine(checkpoint, kernels="triton", **options) as tuned, Engine(checkpoint, device="cpu", **options) as plain:
        monkeypatch.setattr(Projecting, "judge_in_graph", None)  # A check that runs outside its graph now fails.
        got, expected = (each.run([job_of(each, PROMPT, request) for request in requests]) for each in (tuned, plain))
        assert tuned.engine_thread.load().graph_passes > 0
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.canvas_ids == theirs.canvas_ids
        scores = [[each["score"] for step in one.trace for each in step["remasks"]] for one in (ours, theirs)]
        assert scores[0] and scores[0] == pytest.approx(scores[1], abs=1e-2)
