"""The critic's network and its stored form."""

import dataclasses
import itertools
import json

import pytest
import torch
from acdir_server.networks.critic.inputs import VisibleSet
from acdir_server.networks.critic.store import load_critic, random_critic, save_critic

from acdir_server.errors import CheckpointError


def visible_set(rows, width, actor_width=64):
    torch.manual_seed(0)
    probabilities = torch.rand(2, rows, width)
    return VisibleSet(
        present=torch.ones(rows, width, dtype=torch.bool),
        hidden=torch.randn(rows, width, 3, actor_width),
        probability=probabilities[0],
        commit_probability=probabilities[1],
        agrees=probabilities[0] > 0.5,
        age=torch.randint(1, 9, (rows, width)).float(),
        distance=torch.randint(3, (rows, width)).float(),
        time=torch.rand(rows),
    )


@pytest.fixture
def critic(actor):
    return load_critic(actor / "critic")


def first_five(seen):
    given = {name: each for name, each in vars(seen).items() if each is not None}
    return VisibleSet(**{name: each[:1, :5] if each.dim() > 1 else each[:1] for name, each in given.items()})


def test_padding_and_neighbours_do_not_change_a_verdict(critic):
    padded = visible_set(3, 9)
    padded.present[0, 5:] = False
    for own, in_batch in zip(critic(first_five(padded)), critic(padded), strict=True):
        torch.testing.assert_close(own[0].exp(), in_batch[0, : own.shape[1]].exp())


@pytest.mark.parametrize("name", ["answer_head", "judge"])
def test_padding_and_neighbours_do_not_change_an_answers_score(critic, name):
    head = getattr(random_critic(dataclasses.replace(critic.config, answer_layers=2, judge_layers=2)), name)
    padded = visible_set(3, 9)
    padded = dataclasses.replace(padded, embedding=padded.hidden[:, :, 0], gate_score=torch.rand(3, 9))
    padded.present[0, 5:] = False
    torch.testing.assert_close(head(first_five(padded)).logit[0], head(padded).logit[0])


def test_a_version_1_critic_loads_without_an_answer_head(critic, tmp_path):
    save_critic(critic, tmp_path)
    released = ("format", "actor", "width", "layers", "heads", "time_embed_dim", "safe_confidence", "training")
    config = {key: critic.config.as_json()[key] for key in released}
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 1}))
    loaded = load_critic(tmp_path)
    assert loaded.answer_head is None and not loaded.config.judges_answers
    torch.testing.assert_close(loaded.state_dict(), critic.state_dict(), atol=0, rtol=0)


def test_the_counts_start_from_the_odds_of_the_allowed_tokens(critic):
    seen, allowed = visible_set(1, 5), torch.tensor([[True, False, True, True, False]])
    with torch.no_grad():
        critic.heads.weight[1:] = critic.heads.bias[1:] = 0
        critic.shift_counts(0.5)
        scores, counts, _ = critic(seen, allowed)
    odds = (scores[allowed] + 0.5).exp().tolist()
    expected = [1, sum(odds), sum(first * second for first, second in itertools.combinations(odds, 2))]
    assert counts[0].exp().tolist() == pytest.approx(expected, rel=1e-3)


def test_certainty_keeps_gradients_finite(critic):
    seen = dataclasses.replace(visible_set(2, 2), probability=torch.tensor([[0.0, 1.0]] * 2))
    sum(each.log_softmax(-1).sum() for each in critic(seen, torch.zeros(2, 2, dtype=torch.bool))).backward()
    assert all(each.grad.isfinite().all() for each in critic.parameters())


def test_a_stored_critic_loads_by_its_folder_or_either_file(critic, tmp_path):
    save_critic(critic, tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"config.json", "critic.safetensors"}
    for path in (tmp_path, *tmp_path.iterdir()):
        torch.testing.assert_close(load_critic(path).state_dict(), critic.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"format": "other"}, "does not describe"),
        ({"format_version": 4}, "Upgrade"),
        ({"answer_layers": -1}, "impossible sizes"),
        ({"answer_layers": 1}, "answer_head"),
        ({"gate_layers": -1}, "impossible sizes"),
        ({"judge_layers": 1}, "judge"),
        ({"accept_score": 90}, "from 0 to 1"),
        ({"heads": 5}, "impossible sizes"),
        ({"width": 64}, "train-critic"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(critic, tmp_path, change, told):
    save_critic(critic, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(critic.config.as_json() | change))
    with pytest.raises(CheckpointError, match=told):
        load_critic(tmp_path)


def test_a_pickle_is_never_read(critic, tmp_path):
    save_critic(critic, tmp_path)
    torch.save(critic.state_dict(), tmp_path / "critic.pt")
    with pytest.raises(CheckpointError, match="pickles are never read"):
        load_critic(tmp_path / "critic.pt")
