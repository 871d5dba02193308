"""The settings that a critic stores are defaults: above the checkpoint's, and below flags, presets and requests."""

import json

import pytest

from acdir_server.config.engine_config import EngineConfig
from acdir_server.errors import CheckpointError
from acdir_server.options import EngineOptions
from acdir_server.planner import Planner
from acdir_server.settings import RequestSettings
from tests.engine.full_critic import write_full_critic

STORED = {"unmask_policy": "critic", "confidence_threshold": 0.7, "max_tries": 4, "retry": "backtrack"}
STORED |= {"remask_method": "actor_only", "block_length": 8, "gen_length": 16}
ACTORS_POLICY = {"unmask_policy": "confidence", "confidence_threshold": 0.85}


@pytest.fixture(scope="module")
def critic(checkpoint, tmp_path_factory):
    return write_full_critic(checkpoint, tmp_path_factory.mktemp("critic"))


@pytest.fixture
def planner(checkpoint, critic):
    """Call it with the changes to the critic's config.json, and with flags."""
    file = critic / "config.json"
    text = file.read_text()

    def load(changes, **flags):
        file.write_text(json.dumps(json.loads(text) | changes))
        return Planner(EngineConfig(EngineOptions(ckpt_path=checkpoint, critic_ckpt_path=critic, **flags)))

    yield load
    file.write_text(text)


@pytest.mark.parametrize(
    ("named", "changed"),
    [
        ({}, {}),
        ({"max_tries": 1, "block_length": 4}, {}),
        ({"confidence_threshold": 0.2}, {}),
        ({"unmask_policy": "critic"}, {}),
        ({"remask_method": "count_set"}, {}),
        ({"unmask_policy": "threshold"}, {"confidence_threshold": 0.85}),
        ({"block_steps": 2}, ACTORS_POLICY),
        ({"remask_method": "actor_only"}, ACTORS_POLICY | {"max_tries": 1}),
        ({"remask_method": "random"}, ACTORS_POLICY | {"max_tries": 1}),
        ({"remask_method": "actor_only", "unmask_policy": "critic"}, {"max_tries": 1}),
    ],
)
def test_a_flag_and_a_field_replace_the_same_stored_settings(planner, named, changed):
    by_flag = planner({"settings": STORED}, **named).jobs(["hi"], RequestSettings())
    by_field = planner({"settings": STORED}).jobs(["hi"], RequestSettings(**named))
    for (job,) in (by_flag, by_field):
        assert job.settings.model_dump(include=set(STORED | named)) == STORED | changed | named


@pytest.mark.parametrize(
    ("flags", "fields", "changed"),
    [
        ({"max_tries": 2}, {"max_tries": 3}, {}),
        ({"unmask_policy": "entropy"}, {"unmask_policy": "critic"}, {}),
        ({"remask_method": "actor_only"}, {"remask_method": "count_set"}, {}),
        ({"preset": "fast"}, {}, {"unmask_policy": "threshold", "confidence_threshold": 0.9}),
        (
            {"preset": "original", "gen_length": 16},
            {"block_length": 8},
            ACTORS_POLICY | {"remask_method": "count_set", "max_tries": 1},
        ),
    ],
)
def test_a_request_beats_flags_and_presets_and_can_bring_stored_settings_back(planner, flags, fields, changed):
    (job,) = planner({"settings": STORED}, **flags).jobs(["hi"], RequestSettings(**fields))
    assert job.settings.model_dump(include=set(STORED)) == STORED | changed | fields


def test_a_baseline_sets_aside_the_settings_of_a_critic_that_remasks_by_default(planner):
    served = planner({"settings": {"unmask_policy": "threshold", "confidence_threshold": 0.3}})
    assert served.merge(RequestSettings()).confidence_threshold == 0.3
    assert served.merge(RequestSettings(remask_method="actor_only")).unmask_policy == "confidence"


def test_judging_takes_only_the_stored_canvas(planner):
    (job,) = planner({"settings": STORED}).judging_jobs("hi", ["ho"], RequestSettings())
    replay = {"unmask_policy": "threshold", "confidence_threshold": 0.99, "max_tries": 1, "retry": "restart"}
    assert job.settings.model_dump(include=set(STORED)) == STORED | replay | {"remask_method": "count_set"}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"settings": []}, "valid dictionary"),
        ({"settings": {"max_trys": 2}}, "max_trys"),
        ({"settings": {"seed": 2}}, "seed"),
        ({"settings": {"retry": "again"}}, "retry"),
        ({"settings": {"unmask_policy": "critic"}, "gate_layers": 0}, "needs a gate"),
        ({"settings": {"max_tries": 2}, "judge_layers": 0}, "needs a judge"),
    ],
)
def test_bad_settings_name_their_file_and_do_not_stop_a_baseline(planner, changes, reason):
    with pytest.raises(CheckpointError, match=f"`settings` in .*config.json: .*{reason}"):
        planner(changes)
    assert planner(changes, remask_method="actor_only").config.critic_config is None
