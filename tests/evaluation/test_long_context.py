"""Needles, their map, and requests at the edge of a stretched context."""

import dataclasses
import json
import re
import shutil

import matplotlib.image
import pytest
import torch
from acdir_server.networks.loader.transformer_store import load_transformer
from matplotlib import colormaps

from acdir_server import Engine
from acdir_server.errors import RequestError
from acdir_server.metrics import niah
from acdir_server.planner import Raw
from tests.engine import naive
from tests.evaluation.harness import predictions_of, question_of, refusal, summary_of, write_lines

FAST_MODES = ["full_window", "block_cache", "dual_cache", "truncate_future"]
TRAINED, LIMIT, SCALING, CANVAS = 64, 150, 4, 12


@pytest.fixture(scope="module")
def short(checkpoint, tmp_path_factory):
    """The tiny model, said to be trained on a short context."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("short"), dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_sequence_length": TRAINED}))
    return folder


@pytest.fixture(scope="module", params=[(TRAINED, 1), (LIMIT, SCALING)], ids=["trained", "stretched"])
def engine(short, request):
    limit, scaling = request.param
    options = {"max_model_len": limit, "rope_scaling": scaling, "max_batch_tokens": 100, "block_length": 5}
    with Engine(short, critic_ckpt_path=short / "critic", device="cpu", **options) as running:
        yield running


def prompt_of(length):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(length)).tolist()


@pytest.mark.parametrize("mode", FAST_MODES)
@pytest.mark.slow
def test_up_to_the_limit_the_answer_is_right_and_one_above_is_refused(engine, short, mode):
    limit, scaling = engine.config.context, engine.config.options.rope_scaling
    model = load_transformer(short, torch.device("cpu"), torch.float32).requires_grad_(False)
    model.config = dataclasses.replace(model.config, rope_theta=model.config.rope_theta * scaling)
    settings = {"llada_fast_mode": mode, "gen_length": CANVAS, "ignore_eos": True, "remask_method": "actor_only"}
    prompts = [prompt_of(limit - CANVAS - 1), prompt_of(limit - CANVAS)]
    for cfg_scale in (0, 1):
        results = engine.generate_many(list(map(Raw, prompts)), cfg_scale=cfg_scale, **settings)
        for prompt, result in zip(prompts, results, strict=True):
            assert result.canvas_ids == naive.naive_canvas(model, prompt, result.job.settings)
    with pytest.raises(RequestError, match=f"maximum context length is {limit}") as error:
        engine.generate(Raw(prompt_of(limit - CANVAS + 1)), **settings)
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize("mode", FAST_MODES)
@pytest.mark.slow
def test_the_limit_does_not_change_what_the_critic_does(engine, short, mode):
    limit, scaling = engine.config.context, engine.config.options.rope_scaling
    settings = {"llada_fast_mode": mode, "count_logit_bias": "0,30,30", "force_remask_window": 3, "ignore_eos": True}
    prompt = Raw(prompt_of(limit - CANVAS))
    roomy = {"max_model_len": 2 * limit, "rope_scaling": scaling + 1e-9, "block_length": 5}
    with Engine(short, critic_ckpt_path=short / "critic", device="cpu", **roomy) as other:
        expected = other.generate(prompt, gen_length=CANVAS, **settings)
    clamped = engine.generate(prompt, max_tokens=1000, **settings)
    assert clamped.canvas_ids == expected.canvas_ids and clamped.stats["remask_count"] > 0


@pytest.mark.parametrize("mode", FAST_MODES)
@pytest.mark.slow
def test_eval_answers_at_the_limit_and_marks_the_rest_refused(acdir, short, mode):
    # A byte is a token, and the template adds one.
    write_lines("edge.jsonl", [{"input": "x" * (LIMIT - CANVAS - 1 + over), "outputs": ["7"]} for over in (-1, 0, 1)])
    flags = ["--ckpt_path", short, "--max_model_len", LIMIT, "--gen_length", CANVAS, "--llada_fast_mode", mode]
    flags = ["eval", "--task", "niah", "--data", "edge.jsonl", *flags, "--output", "run"]
    assert "--rope_scaling" in acdir(*flags, status=2).err
    acdir(*flags, "--rope_scaling", SCALING)
    below, at, above = predictions_of("run")
    assert [each["stats"]["prompt_tokens"] + each["stats"]["gen_length"] for each in (below, at)] == [LIMIT - 1, LIMIT]
    assert f"context length is {LIMIT}" in above["refusal"] and (above["text"], above["correct"]) == ("", False)


@pytest.mark.parametrize("count_tokens", [len, lambda text: len(text.split())], ids=["characters", "words"])
def test_a_haystack_fills_its_length_and_holds_one_needle_at_its_depth(count_tokens):
    items = niah.needles([2000, 32768], [0, 30, 100], 2, 5, count_tokens)
    assert len({item.references[0] for item in items}) == 12
    for item in items:
        assert 0 <= item.info["length"] - niah.ANSWER_TOKENS - count_tokens(item.question) < 50
        assert re.findall(r"\d+", item.question) == item.references
        depth = 100 * item.question.index(item.references[0]) / len(item.question)
        assert depth == pytest.approx(item.info["depth"], abs=6)


def forgetful(body):
    """It remembers the last 300 words, and takes no more than 1,000."""
    words = question_of(body).split()
    return refusal(400, "context_length_exceeded") if len(words) > 1000 else " ".join(words[-300:])


def test_the_map_shows_where_a_forgetful_model_fails(acdir, endpoint):
    endpoint.answer = forgetful
    flags = ["--lengths", 200, 500, 1000, 2000, "--depths", "0,50,100", "--repeats", 2]
    output = acdir("eval", "--task", "niah", *flags, "--url", endpoint.url, "--output", "run")
    assert re.search(r"50% \| +100 \| +100 \| +0 \| refused", output.out)
    _, _, grid = niah.map_grid(summary_of("run")["map"])
    expected = [[1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0]]
    assert [[cell["score"] for cell in row] for row in grid] == expected

    pixels = matplotlib.image.imread("run/map.png")
    found, missed = ((abs(pixels - colormaps["viridis"](end)).max(-1) < 0.01).sum() for end in (1.0, 0.0))
    assert found / missed == pytest.approx(6 / 3, rel=0.1)


def test_default_lengths_follow_the_servers_context(acdir, endpoint):
    endpoint.answer, endpoint.cards = forgetful, [{"id": "other", "max_model_len": 800}]
    acdir("eval", "--task", "niah", "--limit", 15, "--url", endpoint.url, "--output", "run")
    assert niah.map_grid(summary_of("run")["map"])[:2] == ([200, 400, 800], [0, 25, 50, 75, 100])


def test_rulers_files_get_part_marks_and_a_map(acdir, endpoint):
    endpoint.answer = forgetful
    hay = "hay " * 400
    rows = [
        {
            "index": 5,
            "input": f"111 {hay} 222?",
            "outputs": ["111", "222"],
            "length": 500,
            "answer_prefix": " They are",
        },
        {"index": 5, "input": f"{hay} 0333?", "outputs": ["0333"]},
    ]
    acdir(
        "eval", "--task", "niah", "--data", write_lines("ruler.jsonl", rows), "--url", endpoint.url, "--output", "run"
    )
    summary = summary_of("run")
    assert (summary["accuracy"], summary["score_mean"]) == (0.5, 0.75)
    assert [(cell["length"], cell["depth"], cell["score"]) for cell in summary["map"]] == [(512, 0, 0.5), (512, 100, 1)]
    assert predictions_of("run")[0]["question"].endswith("222? They are")
