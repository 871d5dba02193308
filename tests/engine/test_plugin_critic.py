"""A critic in another format, which a plug-in loads from `--critic_ckpt_path`."""

import runpy
from pathlib import Path

import pytest
import torch

from acdir_server import Engine
from acdir_server.commands import main
from acdir_server.errors import CheckpointError, GenerationError, UsageError
from tests.api.harness import CHAT, ROOT, Server, chat_body, wait_for
from tests.evaluation.harness import predictions_of, summary_of, write_lines, write_sums
from tests.tiny import CONFIG

EXAMPLE = ROOT / "examples" / "plugins" / "original_critic.py"
CANVAS = {"gen_length": 8, "block_length": 8, "block_steps": 4, "ignore_eos": True}
RECORDING = """
from acdir_server.decoding.rules.random import build as random_rule

def build({parameters}):
    rule = random_rule(None)
    rule.given = locals()
    return rule
"""


def write_critic(path, count=1, actor_width=CONFIG.d_model):
    """Weights with which the example's critic always asks for `count` remasks."""
    weights = runpy.run_path(str(EXAMPLE))["StandInCritic"](actor_width).state_dict()
    weights["count_head.bias"][count] = 1000
    torch.save(weights, path)
    return path


@pytest.fixture
def start(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda path, plugins=(EXAMPLE,), **options: Engine(
        checkpoint, critic_ckpt_path=path, plugins=list(plugins), device="cpu", **options
    )


def recording(name, parameters):
    Path(f"{name}.py").write_text(RECORDING.format(parameters=parameters))
    return f"{name}.py"


def test_the_examples_weights_decide_and_are_the_rows_critic(start):
    rows = []
    for count, options in (
        (0, {}),
        (1, {"actor_forward_dtype": "bfloat16"}),
        (1, {"remask_method": "original_critic"}),
    ):
        with start(write_critic("critic.pt", count), **options) as engine:
            rows.append(engine.generate("a", **CANVAS).stats)
    assert [row["remask_count"] > 0 for row in rows] == [False, True, True]
    assert {row["critic"] for row in rows} == {"plugin:original_critic"}
    assert len({row["critic_hash"] for row in rows}) == 3


def test_a_hostile_pickle_does_not_run(start, tmp_path):
    class Hostile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"encoder.0.weight": Hostile()}, "critic.pt")
    with pytest.raises(CheckpointError, match=r"critic.pt is no file of plain tensors. .*state_dict"):
        start("critic.pt")
    with pytest.raises(CheckpointError, match=r"Add --plugins .* build\(critic, path\)"):
        start("critic.pt", [recording("sizes_only", "critic, card"), recording("own_default", "critic, path='a'")])
    assert not (tmp_path / "ran").exists()
    torch.load("critic.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_bad_files_and_flags_name_the_remedy(start, tmp_path):
    with pytest.raises(CheckpointError, match=r"missing\.pt does not exist"):
        start(tmp_path / "missing.pt")
    with pytest.raises(CheckpointError, match=r"actor of width 64\. .*size mismatch for encoder.0.weight"):
        start(write_critic("narrow.pt", actor_width=32))
    torch.save(torch.ones(2), "tensor.pt")
    with pytest.raises(CheckpointError, match="does not fit"):
        start("tensor.pt")
    with pytest.raises(UsageError, match="Give --remask_method original_critic"):
        start("narrow.pt", preset="original")
    with pytest.raises(UsageError, match=r"--time_embed_dim .* Leave the flag out"):
        start("narrow.pt", time_embed_dim=32)
    with pytest.raises(UsageError, match=r"requires file, .* path, device, dtype, card"):
        start("narrow.pt", [recording("unknown", "critic, file")])


def test_build_gets_the_parameters_that_it_requires(start, checkpoint):
    plugins = [recording("new", "critic, card, dtype, *, device, path"), recording("old", "c, device='own', **more")]
    with start(checkpoint / "critic", [*plugins, EXAMPLE]) as engine:
        new, old = (engine.models.rules[name].given for name in ("new", "old"))
        assert (new["path"], new["device"].type, new["dtype"], new["card"].width) == (None, "cpu", torch.float32, 64)
        assert (old["c"], old["device"], old["more"]) == (new["critic"], "own", {})
        assert engine.generate("a", **CANVAS).stats["remask_method"] == "count_set"
        with pytest.raises(GenerationError, match="original_critic builds no rule"):
            engine.generate("a", remask_method="original_critic")


def test_the_hash_covers_a_folder_even_if_the_rule_shows_no_tensor(start, checkpoint):
    Path("weights/__pycache__").mkdir(parents=True)
    plugins, hashes = [recording("opaque", "critic, path")], []
    for name, content in (("a.bin", "1"), ("__pycache__/a.pyc", "1"), ("a.bin", "2")):
        Path("weights", name).write_text(content)
        with start("weights", plugins) as engine:
            assert engine.models.rules["opaque"].given["path"] == Path("weights")
            hashes.append(engine.generate("a", **CANVAS).stats["critic_hash"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_an_evaluation_resumes_only_with_the_same_weights(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = ["--ckpt_path", checkpoint, "--critic_ckpt_path", write_critic("critic.pt"), "--plugins", EXAMPLE]
    flags += ["--device", "cpu", "--gen_length", 4, "--data", write_sums("sums.jsonl", 2), "--output", "run"]
    command = ["eval", *map(str, flags)]
    assert main(command) == 0
    first = predictions_of("run")[0]
    write_lines("run/predictions.jsonl", [first])
    assert main(command) == 0 and summary_of("run")["settings"]["critic_hash"] == first["stats"]["critic_hash"]
    write_critic("critic.pt", count=0)
    assert main(command) == 2 and "critic_hash was" in capsys.readouterr().err


@pytest.mark.slow
def test_a_matrix_loads_each_settings_critic(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sums("sums.jsonl", 1)
    critics = {"keeps": write_critic("0.pt", 0), "remasks": write_critic("1.pt", 1), "ours": checkpoint / "critic"}
    Path("matrix.toml").write_text(
        f"[defaults]\nckpt_path = '{checkpoint}'\nplugins = ['{EXAMPLE}']\ndevice = 'cpu'\ngen_length = 4\n"
        + "[tasks.sums]\ndata = 'sums.jsonl'\n"
        + "".join(f"[settings.{name}]\ncritic_ckpt_path = '{path}'\n" for name, path in critics.items())
    )
    assert main(["matrix", "matrix.toml", "--output", "out"]) == 0
    keeps, remasks, ours = (predictions_of(f"out/sums/{name}")[0]["stats"] for name in critics)
    assert keeps["remask_count"] == 0 < remasks["remask_count"] and ours["remask_method"] == "count_set"


@pytest.mark.slow
def test_a_server_loads_the_flags_file_and_never_a_requests(checkpoint, tmp_path):
    flags = ["--critic_ckpt_path", write_critic(tmp_path / "critic.pt"), "--plugins", EXAMPLE]
    flags += ["--remask_method", "original_critic", "--preset", "original", "--gen_length", 32]
    with Server(tmp_path, "--ckpt_path", checkpoint, *flags) as server:
        assert server.post(CHAT, chat_body("a")).status_code == 200
        (row,) = wait_for(server.rows)
        assert row["critic"] == "plugin:original_critic" and row["critic_hash"] and row["remask_count"] > 0
        other = str(write_critic(tmp_path / "other.pt"))
        for fields in ({"critic_ckpt_path": other}, {"plugin_options": {"path": other}}):
            assert server.post(CHAT, chat_body("a", **fields)).status_code == 400
