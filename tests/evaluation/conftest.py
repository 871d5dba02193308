import os
from types import SimpleNamespace

import pytest

from acdir_server.commands import main
from tests.evaluation.harness import Endpoint, predictions_of, write_lines


@pytest.fixture(scope="module", autouse=True)
def plain_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("ACDIR_", "LLADA_", "TORCHELASTIC_")) or name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
                patch.delenv(name)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture
def acdir(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in the test's folder. It must end with `status`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        ended = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert ended == status, output.err
        return output

    return run


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr("acdir_server.client.retries._FIRST_PAUSE_S", 0.001)
    with Endpoint() as running:
        yield running


@pytest.fixture(scope="module")
def whole_run(checkpoint, tmp_path_factory):
    """An undisturbed run that samples and remasks. A third of its references are the model's own replies."""
    folder = tmp_path_factory.mktemp("whole")
    data = folder / "data.jsonl"
    model = ["--ckpt_path", checkpoint, "--critic_ckpt_path", checkpoint / "critic", "--device", "cpu"]
    decoding = ["--gen_length", 16, "--block_length", 8, "--temperature", 0.7, "--count_logit_bias", "0,30,30"]
    decoding += ["--max_total_remask_per_sample", 6]
    task = ["--data", data, "--scorer", "contains", "--seed", 7]

    def run(answers, name):
        rows = [{"question": f"Question {index}" + "?" * index, "answer": text} for index, text in enumerate(answers)]
        write_lines(data, rows)
        assert main(list(map(str, ["eval", *task, *decoding, *model, "--output", folder / name]))) == 0
        return predictions_of(folder / name)

    replies = run(["never"] * 12, "first")
    run([each["text"] if each["index"] % 3 == 0 else "never" for each in replies], "whole")
    return SimpleNamespace(
        folder=folder / "whole", task=task, decoding=decoding, model=model, flags=[*task, *decoding, *model]
    )
