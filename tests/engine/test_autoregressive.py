"""Llama, Qwen2 and Qwen3 checkpoints, as transformers saves them, against transformers' own results."""

import json
import math
import re
from collections import Counter

import pytest
import torch
from acdir_server.networks.families import read_family_config
from rich.console import Console
from safetensors.torch import load_file, save_file

from acdir_server import Engine
from acdir_server.api.playground import unavailable_settings
from acdir_server.chat.canvas import MASK, Canvas
from acdir_server.commands import main
from acdir_server.errors import CheckpointError, RequestError
from acdir_server.jobs import Delta
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.engine.test_lookahead import run
from tests.tiny import EOS, EOT, write_tokenizer

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32}),
}
PROMPTS = [[5], list(range(10, 40)), list(range(10, 80)), list(range(10, 150))]


def write_model(folder, kind):
    import transformers

    name, extra = KINDS[kind]
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 264}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = getattr(transformers, f"{name}Config")(**sizes, **extra, eos_token_id=EOS, initializer_range=0.2)
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}ForCausalLM")(config).eval().requires_grad_(False)
    for parameter in (each for each in model.parameters() if each.dim() == 1):
        parameter.add_(torch.randn_like(parameter) / 4)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def greedy(model, prompt, count):
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=[EOS, EOT])
    return [token for token in ids[0, len(prompt) :].tolist() if token not in (EOS, EOT)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = write_model(folder, "llama3")
    with Engine(folder, device="cpu", max_batch_tokens=64) as engine:
        yield engine, model


def test_judging_is_refused(served):
    with pytest.raises(RequestError, match="needs a diffusion model"):
        served[0].judge("Hi", ["Ho"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_greedy_tokens_are_transformers_alone_and_in_a_batch(tmp_path, kind, device):
    model = write_model(tmp_path, kind)
    expected = [greedy(model, prompt, 70) for prompt in PROMPTS]
    with Engine(tmp_path, device=device, actor_forward_dtype="float32", max_batch_tokens=64) as engine:
        together = engine.generate_many([Raw(prompt) for prompt in PROMPTS], max_tokens=70)
        alone = [engine.generate(Raw(prompt), max_tokens=70) for prompt in PROMPTS]
        sampled = engine.generate(Raw([5]), max_tokens=4, temperature=1, top_p=0.9, top_logprobs=2, min_p=0.1)
        [scored] = engine.loglikelihood([(PROMPTS[1], expected[1][:9])], is_greedy=True)
    assert [each.token_ids for each in together] == [each.token_ids for each in alone] == expected
    assert [each.stats["cached_tokens"] for each in alone] == [len(prompt) - 1 for prompt in PROMPTS]
    assert (alone[0].stats["algorithm"], sampled.status, scored.is_greedy) == ("autoregressive", "ok", True)


def test_a_pass_that_is_started_ahead_changes_no_token(served):
    engine, model = served
    jobs = [engine.planner.jobs([Raw(prompt)], RequestSettings(max_tokens=70))[0] for prompt in PROMPTS]
    events = run(engine, [(3 * index, job) for index, job in enumerate(jobs)], looks_ahead=True)
    assert [each[-1].token_ids for each in events] == [greedy(model, prompt, 70) for prompt in PROMPTS]


def test_samples_and_log_probabilities_follow_the_softmax_over_every_token(served):
    engine, model = served
    logprobs = model(torch.tensor([PROMPTS[1]])).logits[0, -1].log_softmax(-1)
    request = {"max_tokens": 1, "ignore_eos": True, "temperature": 0.7, "top_k": 4, "top_logprobs": 3, "seed": 1}
    results = engine.generate_many([Raw(PROMPTS[1])], n=400, **request)
    top, counts = logprobs.topk(4), Counter(each.token_ids[0] for each in results)
    shares = [counts[token] / 400 for token in top.indices.tolist()]
    assert sum(shares) == pytest.approx(1) and shares == pytest.approx((top.values / 0.7).softmax(0).tolist(), abs=0.07)
    [first] = results[0].logprobs
    assert first.logprob == pytest.approx(logprobs[first.token_id].item(), abs=1e-4)
    assert [token for token, _ in first.top] == top.indices[:3].tolist()
    for token in (0, 263):  # No column is taken for a mask.
        assert engine.generate(Raw([5]), max_tokens=1, logit_bias={token: 100}).token_ids == [token]


def test_stops_streams_and_lengths(served):
    engine, letters = served[0], {"logit_bias": dict.fromkeys(range(64, 90), 50)}
    *deltas, whole = engine.stream("hi", max_tokens=30, **letters)
    assert all(isinstance(each, Delta) for each in deltas) and len(deltas) == 30
    assert ("".join(each.text for each in deltas), whole.finish_reason) == (whole.text, "length")
    stopped = engine.generate("hi", stop=whole.text[10:13], **letters)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(whole.text[10:13])[0], "stop")
    assert len(engine.generate("hi", min_tokens=5, logit_bias={EOS: 100}).token_ids) == 5
    assert len(engine.generate("hi", **letters).token_ids) == 256 - 3


def test_a_form_holds_and_its_forced_tokens_take_no_pass(served):
    result = served[0].generate("hi", guided_regex=r"Number: [0-9]{3}!", temperature=1)
    assert re.fullmatch(r"Number: [0-9]{3}!", result.text) and result.finish_reason == "stop"
    assert result.stats["forward_passes"] == 4
    schema = {
        "type": "object",
        "properties": {"a": {"type": "boolean"}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert json.loads(served[0].generate("hi", guided_json=schema, max_tokens=60).text).keys() == {"a"}


def test_likelihoods_are_exact_and_options_of_one_token_share_a_pass(served):
    engine, model = served
    context, continuations = PROMPTS[2], [[7], [8], [7, 8, 9], [7, 8, 3], list(range(90, 190))]

    def exact(tokens):
        logprobs = model(torch.tensor([context + tokens])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        return logprobs[range(len(tokens)), tokens].sum().item()

    found = engine.loglikelihood([(context, tokens) for tokens in continuations])
    assert [each.loglikelihood for each in found] == pytest.approx(list(map(exact, continuations)), abs=2e-3)
    assert {each.std_error for each in found} == {0} and all(math.isfinite(each.loglikelihood) for each in found)
    before = engine.engine_thread.load().passes
    engine.loglikelihood([(context, [token]) for token in range(4)])
    assert engine.engine_thread.load().passes == before + 1


@pytest.mark.parametrize(
    "fields",
    [
        {"algorithm": "diffusion"},
        {"block_length": 32},
        {"steps": 8},
        {"unmask_policy": "entropy"},
        {"cfg_scale": 1},
        {"confidence_threshold": 0.5},
        {"remask_rate": 0.5},
    ],
)
def test_a_setting_of_diffusion_is_refused(served, fields):
    with pytest.raises(RequestError) as refusal:
        served[0].generate("hi", **fields)
    assert refusal.value.param == next(iter(fields))


def test_a_rows_settings_can_be_sent_again(served):
    first = served[0].generate("hi", max_tokens=9, temperature=1)
    again = {name: value for name, value in first.stats.items() if name in RequestSettings.model_fields}
    assert served[0].generate("hi", **again).token_ids == first.token_ids


def test_a_diffusion_model_has_no_such_algorithm(engine):
    with pytest.raises(RequestError, match=r"LLaDA has no algorithm 'autoregressive'\. Use diffusion"):
        engine.generate("hi", algorithm="autoregressive")


def test_another_architecture_with_llamas_model_type_is_not_served_as_one(served, tmp_path):
    config = json.loads((served[0].config.actor_folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForMaskedDiffusion"]}))
    with pytest.raises(CheckpointError, match="LlamaForMaskedDiffusion"):
        Engine(tmp_path)


def test_stored_rotary_frequencies_are_skipped(tmp_path):
    model, weights = write_model(tmp_path, "llama"), tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    weights.unlink()
    save_file(tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}, weights)
    with Engine(tmp_path, device="cpu") as engine:
        assert engine.generate(Raw([5]), max_tokens=4).token_ids == greedy(model, [5], 4)


def test_a_stored_head_that_contradicts_the_tie_is_refused(tmp_path):
    write_model(tmp_path, "llama")
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    embedding = tensors["model.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": embedding.clone()}, weights)
    Engine(tmp_path, device="cpu").close()
    save_file(tensors | {"lm_head.weight": -embedding}, weights)
    with pytest.raises(CheckpointError, match="set tie_word_embeddings to false"):
        Engine(tmp_path, device="cpu")


def read_config(served, folder, changes):
    config = json.loads((served[0].config.actor_folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": None} | changes))
    return read_family_config(folder)


@pytest.mark.parametrize(
    ("changes", "theta", "is_scaled"),
    [
        ({}, 1e4, False),
        ({"rope_scaling": {"rope_type": "default"}, "rope_theta": 1e6}, 1e6, False),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_theta": 1e4}, 1e6, False),
        ({"rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 32}, "rope_theta": 5e5}, 5e5, True),
        ({"architectures": ["Qwen2ForCausalLM"], "attention_bias": True}, 1e4, False),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(served, tmp_path, changes, theta, is_scaled):
    config = read_config(served, tmp_path, changes)
    assert (config.rope_theta, bool(config.llama3_rope)) == (theta, is_scaled)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_parameters": {"type": "linear", "factor": 4.0}}, "linear"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "yarn"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_a_config_that_would_give_other_tokens_is_refused(served, tmp_path, changes, named):
    with pytest.raises(CheckpointError, match=named):
        read_config(served, tmp_path, changes)


def test_the_terminal_follows_a_reply_that_is_taller_than_it(served):
    result = served[0].generate("hi", max_tokens=200, logit_bias={70: 100}, trace=True)
    canvas, console = Canvas(), Console(width=20, height=6)
    for step in result.trace[:150]:
        canvas.apply(step)
    with console.capture() as shown:
        console.print(canvas)
    assert result.text[0] + MASK in shown.get()


def test_the_playground_offers_no_setting_of_diffusion(served):
    unavailable = unavailable_settings(served[0].config).keys()
    assert {"remask_method", "unmask_policy", "block_length", "block_steps"} <= unavailable
    assert not {"gen_length", "temperature", "seed"} & unavailable


def test_commands_for_diffusion_refuse_it(served, tmp_path, capsys):
    model = ["--ckpt_path", str(served[0].config.actor_folder), "--device", "cpu"]
    assert main(["bench", *model]) == 2 and "for diffusion models" in capsys.readouterr().err
    assert main(["train-critic", *model, "--task", "demo", "--output", str(tmp_path / "critic")]) == 2
    assert "has no masks" in capsys.readouterr().err
