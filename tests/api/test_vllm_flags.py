"""`acdir serve MODEL`, vLLM's spellings, `--config` and `--chat_template`, short of a running server."""

import argparse
import json
import shlex
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from acdir_server.api.options import ServerOptions
from acdir_server.cluster.options import ClusterOptions
from acdir_server.commands import main, serve, vllm_flags
from acdir_server.commands.config_file import read_config_file
from acdir_server.commands.flags import read_flags
from acdir_server.config import identity
from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading import devices
from acdir_server.errors import UsageError
from acdir_server.evaluation.same_run import check_served
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings

serve.add_arguments(PARSER := argparse.ArgumentParser())
TEMPLATE = "{% for turn in messages %}\nQ: {{ turn.content }}\n{% endfor %}\nA:\n"


def gather(line):
    return serve.gather_flags(PARSER.parse_args(shlex.split(line)))


def parse(line):
    args = gather(line)
    options = [read_flags(args, model) for model in (EngineOptions, ServerOptions, ClusterOptions)]
    return {name: getattr(each, name) for each in options for name in each.model_fields_set}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("org/model --port 1", "--ckpt_path org/model --port 1"),
        ("--port 1 org/model", "--ckpt_path org/model --port 1"),
        ("--model org/model --tokenizer t", "--ckpt_path org/model --tokenizer_path t"),
        ("m --served-model-name a --dtype half", "--ckpt_path m --model_id a --actor_forward_dtype float16"),
        ("--dtype float", "--actor_forward_dtype float32"),
        ("--max-num-seqs 8 --max_num_batched_tokens=64", "--max_batch_size 8 --max_batch_tokens 64"),
        ("-dp 2 --enforce-eager --load-format dummy", "--replicas 2 --kernels torch --random_weights"),
        ("--dtype auto --data-parallel-size 1 --no-enforce-eager --kernels triton", "--kernels triton"),
        ("""--default-chat-template-kwargs '{"a": 1}'""", """--chat_template_kwargs '{"a": 1}'"""),
    ],
)
def test_their_spellings_set_our_flags(theirs, ours):
    assert parse(theirs) == parse(ours) != {}


def test_every_alias_names_a_field_and_every_remedy_a_flag():
    fields = {*EngineOptions.model_fields, *ServerOptions.model_fields, *ClusterOptions.model_fields}
    assert {alias.target for alias in vllm_flags.ALIASES.values()} <= fields
    assert not fields & {*vllm_flags.ALIASES, *vllm_flags.DEMANDS, *vllm_flags._REFUSED}
    remedies = [*vllm_flags._REFUSED.values(), *(demand.remedy for demand in vllm_flags.DEMANDS.values())]
    assert {word.strip("-.,") for text in remedies for word in text.split() if word.startswith("--")} <= fields


def test_a_share_is_of_the_smallest_gpu(monkeypatch):
    monkeypatch.setattr(devices, "choose_devices", lambda options: list(map(torch.device, options.devices)))
    sizes = [SimpleNamespace(total_memory=gib * 2**30) for gib in (80, 40)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: sizes[gpu.index])
    assert parse("--devices cuda:0,cuda:1,cpu --gpu-memory-utilization 0.75")["max_memory_gib"] == 30


def test_flags_that_already_hold_are_taken_and_logged(caplog, family_checkpoint):
    caplog.set_level("INFO")
    flags = "--trust-remote-code -tp 1 --kv-cache-dtype auto --enable-prefix-caching --enable-auto-tool-choice"
    flags += " --tool-call-parser hermes"
    vllm_flags.check_demands(vars(gather(flags)), EngineConfig(EngineOptions(ckpt_path=family_checkpoint("sdar"))))
    assert caplog.text.count("changes nothing") == 6 and "--tensor-parallel-size 1" in caplog.text


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("one --model two", "Two models"),
        ("one two", "two is not an option"),
        ("''", "It is empty"),
        ("--no_sample true", "A switch takes no value"),
        ("--max-num-seqs 2 --max_batch_size 3", "--max-num-seqs sets --max_batch_size"),
        ("--served-model-name a b", "Give one name"),
        ("--tensor-parallel-size 2", "--devices cuda:0,cuda:1"),
        ("--tool-call-parser llama3_json", "The chat template decides"),
        ("--kv-cache-dtype fp8", "--offload cache"),
        ("--enable-prefix-caching", "Bidirectional models cannot"),
        ("--no-enable-request-id-headers", "--no-enable-request-id-headers is not supported"),
        ("--gpu-memory-utilization 0.5 --device cpu", "--max_memory_gib"),
        ("--gpu-memory-utilization 0.5 -dp 2", "GPUs may differ"),
        ("--gpu-memory-utilization 90", "up to 1"),
        ("--gpu-memory-utilization nan", "up to 1"),
        ("--load-format gguf", "safetensors"),
        ("--block-size 16", "64 tokens"),
        ("--download-dir=/models", "HF_HUB_CACHE"),
        ("--chat-template ''", "is empty"),
        ("--chat-template '{{ messages }}'", "not the template's text"),
        ("--config nowhere.yaml", "cannot be read"),
    ],
)
def test_what_cannot_be_done_gets_a_remedy(bad_start, flags, told):
    assert told in bad_start(*shlex.split(flags))


def test_other_commands_point_to_our_flag(capsys):
    assert main(["chat", "--served-model-name", "a"]) == 2 and "Did you mean --model_id?" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_reads_as_flags_and_the_command_line_wins(tmp_path, encoding):
    lines = [
        *("# A comment.", "model: org/é", "port: 8000", "api-key: 0123", "served_model_name: no", "max-num-seqs: 4"),
        *("enforce-eager: true", "use-chat-template: false", "no-add_special_tokens: false", "dtype: half"),
        *("count_logit_bias: [0, -1, 0.5]", "allowed-hosts: [a.org, b.org]", "offload: cache"),
        *("chat_template_kwargs:", "  enable_thinking: false"),
    ]
    (file := tmp_path / "config.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    same = (
        "--port 8000 --api_key 0123 --model_id no --kernels torch --add_special_tokens --count_logit_bias 0,-1,0.5 "
        """--allowed_hosts a.org b.org --offload cache --chat_template_kwargs '{"enable_thinking": false}'"""
    )
    rest = "--ckpt_path org/é --max_batch_size 4 --no-use_chat_template --actor_forward_dtype float16"
    assert parse(f"--config {file}") == parse(f"{same} {rest}")
    wins = "other --max_batch_size 2 --use_chat_template --dtype auto"
    assert parse(f"{wins} --config {file}") == parse(f"--config {file} {wins}") == parse(f"{wins} {same}")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("port: 1\nblock_lenght: 8", "line 2: --block_lenght is not an option. Did you mean --block_length?"),
        ("block-size: 16", "64 tokens"),
        ("tensor-parallel-size: 2", "no tensor parallelism"),
        ("api-key:", "has no value"),
        ("max-model-len: 1\nmax_model_len: 2", "An earlier line"),
        ("host: [a, b]", "not a list"),
        ("no_sample: perhaps", "true or false"),
        ("steps: many", "--steps 'many'"),
        ("config: other.yaml", "only on the command line"),
        ("- port", "holds no flags"),
        ("port: [", "not valid YAML"),
        ("plugin_options: {a: !!python/name:os.getcwd ''}", "line 1"),
    ],
)
def test_a_bad_config_file_is_explained(bad_start, tmp_path, text, told):
    (file := tmp_path / "config.yaml").write_text(text)
    assert told in bad_start("--config", file)


@settings(max_examples=60)
@given(
    st.sampled_from(["port", "offload", "no_sample", "enforce-eager", "plugin_options", "devices", "[a]", "dtype"]),
    st.text("[]{}:,&*!a1 \n-'", max_size=10),
)
def test_any_config_file_gives_flags_or_a_usage_error(tmp_path_factory, key, value):
    (file := tmp_path_factory.getbasetemp() / "any.yaml").write_text(f"{key}: {value}")
    try:
        flags = read_config_file(str(file), PARSER)
    except UsageError as error:
        assert str(file) in str(error) and "\n" not in str(error)
    else:
        assert flags and json.dumps(flags)


def test_a_chat_template_file_shapes_the_prompt_and_the_identity(tmp_path):
    def load(content):
        (file := tmp_path / "template.jinja").write_bytes(content)
        config = EngineConfig(EngineOptions(chat_template=file))
        prompt = Planner(config).jobs(["2 + 2?"], RequestSettings())[0].prompt
        return config.tokenizer.decode(prompt.ids, skip_special=False), identity.fingerprints(config)

    prompt, hashes = load(TEMPLATE.encode())
    assert prompt == "Q: 2 + 2?\nA:"
    assert load(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig")) == (prompt, hashes)
    assert load(TEMPLATE.replace("A:", "B:").encode())[1] != hashes
    for older_row in ({}, identity.fingerprints(EngineConfig(EngineOptions()))):
        with pytest.raises(UsageError, match="chat_template_hash was None"):
            check_served({"remask_method": "actor_only", **older_row}, {"remask_method": "actor_only", **hashes})
    for content, told in [(b"", "never uses"), (b"\xff", "UTF-8"), (b"\n{% for %}", "line 2")]:
        with pytest.raises(UsageError, match=told):
            load(content)


@pytest.mark.slow
def test_an_evaluation_does_not_resume_under_another_template(tmp_path, capsys):
    (file := tmp_path / "template.jinja").write_text(TEMPLATE)
    command = ["eval", "--task", "demo", "--limit", "1", "--gen_length", "8", "--output", str(tmp_path / "out")]
    assert main([*command, "--chat_template", str(file)]) == 0
    file = file.rename(tmp_path / "moved.jinja")
    assert main([*command, "--chat_template", str(file)]) == 0
    file.write_text(TEMPLATE + "So")
    for flags in (["--chat_template", str(file)], []):
        assert main([*command, *flags]) == 2 and "chat_template_hash" in capsys.readouterr().err
