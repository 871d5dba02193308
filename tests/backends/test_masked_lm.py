"""Tiny masked language models of several architectures, against transformers' own forward pass."""

import json

import pytest
import torch
import transformers
from acdir_server.networks.critic.config import CriticConfig, actor_fit
from acdir_server.networks.critic.store import random_critic, save_critic
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import CheckpointError, RequestError, UsageError
from acdir_server.options import EngineOptions
from acdir_server.planner import Raw
from tests.backends.adapters import edit_json, edit_tensors, write_adapter
from tests.engine.strategies import job_of, requests
from tests.engine.test_judge import Recording, replayed
from tests.tiny import EOS, EOT, MASK, write_tokenizer

SIZES = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 1}
SIZES |= {"intermediate_size": 48, "max_position_embeddings": 96, "initializer_range": 0.3}
SIZES |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), EOS)
ARCHITECTURES = {
    "bert": {},
    "roberta": {},  # Its positions start after the padding id.
    "modernbert": {"local_attention": 8},
    "esm": {"mask_token_id": MASK},  # Its head's bias lies beside the layer.
    "albert": {"embedding_size": 16},  # Its head is narrower than its layers.
    "convbert": {"embedding_size": 32},  # Its convolutions read padding.
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16},  # It never calls its output embedding.
}


def write_model(folder, kind="bert"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind])
    model = transformers.AutoModelForMaskedLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.3)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


@torch.no_grad()
def fill(model, prompt, length):
    """One token a pass, the most confident first."""
    ids = torch.tensor([*prompt, *[MASK] * length])
    for _ in range(length):
        probabilities = model(ids[None]).logits[0].softmax(-1)
        probabilities[:, MASK] = 0
        confidence, tokens = probabilities.max(-1)
        place = (confidence * (ids == MASK)).argmax()
        ids[place] = tokens[place]
    return ids[len(prompt) :].tolist()


def assert_serves(model, folder, **options):
    prompts = [list(range(40, 40 + length)) for length in (3, 19, 20, 20, 23)]
    with Engine(folder, **{"device": "cpu", **options}) as engine:
        results = engine.generate_many(list(map(Raw, prompts)), gen_length=5, steps=5, ignore_eos=True)
    assert [result.canvas_ids for result in results] == [fill(model, prompt, 5) for prompt in prompts]


@pytest.fixture
def bert(tmp_path):
    write_model(tmp_path / "bert")
    return tmp_path / "bert"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modernbert")
    write_model(folder, "modernbert")
    card = EngineConfig(EngineOptions(ckpt_path=folder)).card
    save_critic(random_critic(CriticConfig(actor_fit(card), width=16, heads=2)), folder / "critic")
    with Engine(folder, critic_ckpt_path=folder / "critic", device="cpu") as engine:
        yield engine


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_batch_of_mixed_lengths_decodes_as_the_model_does_alone(tmp_path, kind):
    assert_serves(write_model(tmp_path, kind), tmp_path)


@pytest.mark.parametrize("mode", ["full_window", "truncate_future"])
def test_an_answer_is_replayed_with_the_models_own_probabilities(tmp_path, mode):
    model = write_model(tmp_path)
    with Engine(tmp_path, rules={"recording": Recording()}, remask_method="recording", device="cpu") as engine:
        result = replayed(engine, [50, 51], Raw([40, 41]), gen_length=4, block_length=4, fast_mode=mode)
    probabilities = model(torch.tensor([[40, 41, *[MASK] * 4]])).logits[0, 2:].softmax(-1)
    likeliest = probabilities[range(4), [50, 51, EOT, EOS]].max().item()
    assert result.trace[0]["commits"][0]["confidence"] == pytest.approx(likeliest, rel=1e-3)
    assert (result.token_ids, result.judged.answer_score) == ([50, 51], pytest.approx(0.25))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_it_decodes_the_same_on_a_gpu(tmp_path, kind):
    assert_serves(write_model(tmp_path, kind), tmp_path, device="cuda", actor_forward_dtype="float32", max_batch_size=8)


@settings(max_examples=5)
@given(batch=st.lists(requests, min_size=2, max_size=4), mode=st.sampled_from(["full_window", "truncate_future"]))
def test_neighbours_change_no_answer_under_any_settings(engine, batch, mode):
    jobs = [job_of(engine, prompt, {**given, "llada_fast_mode": mode, "gen_length": 6}) for prompt, given in batch]
    assert [each.canvas_ids for each in engine.run(jobs)] == [engine.run([job])[0].canvas_ids for job in jobs]


def test_chat_and_the_critic_work(engine):
    result = engine.generate("hello", gen_length=8, count_logit_bias="0,30,30", ignore_eos=True)
    assert result.stats["remask_count"] > 0 and MASK not in result.canvas_ids


def test_a_wordpiece_model_serves_and_refuses_only_structured_output(bert):
    edit_json(bert / "tokenizer.json", decoder={"type": "WordPiece", "prefix": "##", "cleanup": True})
    with Engine(bert, device="cpu") as engine:
        assert len(engine.generate("hello", gen_length=4, ignore_eos=True).canvas_ids) == 4
        with pytest.raises(RequestError, match="does not work with this model's tokenizer"):
            engine.generate("hello", gen_length=4, guided_choice=["yes"])


def test_the_context_ends_where_the_positions_do(tmp_path):
    write_model(tmp_path, "roberta")
    with Engine(tmp_path, device="cpu") as engine:
        assert len(engine.generate(Raw([5] * 93), ignore_eos=True).canvas_ids) == 1
        with pytest.raises(RequestError, match="context length is 94"):
            engine.generate(Raw([5] * 94))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["query", "dense"], "use_dora": True},
        {"target_modules": ["value"], "modules_to_save": ["decoder"]},
        {"target_modules": ["decoder"]},
    ],
    ids=["dora", "own-head", "tied-head"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_an_adapter_is_served_and_merged_as_in_peft(tmp_path, options):
    base, adapter, output = (tmp_path / name for name in ("base", "adapter", "output"))
    merged = write_adapter(write_model(base), adapter, **options)
    assert_serves(merged, base, adapter_path=adapter)
    assert main(["merge", f"--ckpt_path={base}", f"--adapter_path={adapter}", f"--output={output}"]) == 0
    assert_serves(merged, output)


def test_a_tokenizer_stored_as_a_word_list_is_read(bert):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (bert / name).unlink()
    with pytest.raises(CheckpointError, match=r"no tokenizer\.json"):
        EngineConfig(EngineOptions(ckpt_path=bert))
    (bert / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "##s"]))
    with Engine(bert, device="cpu") as engine:
        prompt = engine.generate(Raw("Hello"), max_tokens=1).job.prompt
        assert (prompt.ids, prompt.suffix_ids, engine.config.special.mask) == ((2, 5), (3,), 4)
        clamped = engine.generate(Raw("Hello"), max_tokens=9999, steps=1, llada_fast_mode="truncate_future")
        assert len(clamped.canvas_ids) == engine.config.context - 3  # [SEP] is no user's suffix.
        for token, text in ((5, " hello hello"), (6, "ss")):  # The reply continues the prompt's words.
            *deltas, result = engine.stream(Raw("Hello"), max_tokens=2, logit_bias={token: 100})
            assert result.text == "".join(delta.text for delta in deltas) == text
        with pytest.raises(RequestError, match="no chat template"):
            engine.generate("hello")


@pytest.mark.parametrize("mode", ["block_cache", "dual_cache"])
def test_a_cached_mode_is_refused(engine, mode):
    with pytest.raises(RequestError, match=f"modernbert actor has no cache for {mode}. Use full_window"):
        engine.generate("hello", llada_fast_mode=mode)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "fast"}, "no cache for dual_cache"),
        ({"actor_forward_backend": "lmdeploy"}, "runs only LLaDA"),
        ({"quantization": "fp8"}, "--quantization is not for masked LMs"),
        ({"rope_scaling": 2}, "--rope_scaling is not for masked LMs"),
        ({"max_model_len": 97}, "beyond the 96 tokens"),
    ],
)
def test_a_flag_for_llada_stops_the_start(bert, options, message):
    with pytest.raises(UsageError, match=message):
        Engine(bert, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, r"autoregressive model \(.*gpt2\)"),
        ({"model_type": "bart"}, r"autoregressive model \(.*bart\)"),
        ({"model_type": "t5"}, r"autoregressive model \(.*t5\)"),
        ({"is_decoder": True}, r"autoregressive model \(.*bert\)"),
        ({"model_type": "own", "auto_map": {"AutoModelForMaskedLM": "code.Model"}}, "unknown architecture"),
        ({"num_attention_heads": 5}, "cannot build"),
        ({"intermediate_size": 40}, "wrong shapes"),
        ({"num_hidden_layers": 3}, "lacks .*layer.2"),
        ({"num_hidden_layers": 1}, "unknown tensors: .*layer.1"),
    ],
)
def test_another_kind_of_model_is_refused(bert, changes, message):
    edit_json(bert / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        Engine(bert, device="cpu")


def test_other_heads_are_left_out_but_its_own_is_needed(tmp_path):
    model = write_model(tmp_path)
    others = ("bert.pooler.dense.bias", "cls.seq_relationship.bias")
    edit_tensors(tmp_path / "model.safetensors", dict.fromkeys(others, torch.ones(2)))
    assert_serves(model, tmp_path)
    edit_tensors(tmp_path / "model.safetensors", {"cls.predictions.transform.dense.weight": None})
    with pytest.raises(CheckpointError, match="masked-LM head"):
        Engine(tmp_path, device="cpu")


@pytest.mark.slow
def test_train_critic_works_on_it(bert, tmp_path):
    problems = [{"question": f"{number} + 1?", "answer": f"So\n#### {number + 1}"} for number in range(12)]
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(each) + "\n" for each in problems))
    flags = {"ckpt_path": bert, "data": tmp_path / "sums.jsonl", "output": tmp_path / "critic", "scorer": "exact"}
    flags |= {"gen_length": 8, "rollouts": 4, "supervised_steps": 2, "supervised_batch": 4, "device": "cpu"}
    assert main(["train-critic", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    with Engine(bert, critic_ckpt_path=tmp_path / "critic", device="cpu") as engine:
        stats = engine.generate("1 + 1?", ignore_eos=True, remask_method="count_set", unmask_policy="critic").stats
    assert stats["policy_decisions"] > 0 and stats["completion_tokens"] == 8
