"""The stats file holds no user's text, and other users cannot read it."""

import hashlib
import json
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acdir_server.api.stored_row import without_user_text
from acdir_server.utils.stats_file import StatsFile
from tests.api.harness import CHAT, chat_body, error_of

SECRET = "diabetes"
SCHEMA = {"type": "object", "properties": {SECRET: {"type": "boolean"}}}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"structured_outputs": {"choice": [f"Ann has {SECRET}", "Ann is well"]}}, "structured_outputs"),
        ({"guided_regex": f"{SECRET}|no"}, "structured_outputs"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, "structured_outputs"),
        ({"stop": SECRET}, "stop"),
        ({"bad_words": [SECRET]}, "bad_words"),
    ],
)
def test_the_file_has_a_hash_where_the_reply_has_the_requests_text(tiny_server, fields, key):
    replied = tiny_server.choice(SECRET, gen_length=16, logit_bias={5: 1}, user=SECRET, **fields)["acdir"]
    (stored,) = tiny_server.rows(request_id=replied["request_id"])
    spelt = json.dumps(replied[key], sort_keys=True, separators=(",", ":"))
    assert SECRET in spelt and SECRET not in tiny_server.stats_path.read_text()
    assert stored == replied | {key: {"sha256": hashlib.sha256(spelt.encode()).hexdigest()}}
    assert mode_of(tiny_server.stats_path) == 0o600
    assert key in error_of(tiny_server.post(CHAT, chat_body(**{key: stored[key]})))["param"]


@given(
    key=st.sampled_from(["stop", "structured_outputs", "cache_salt", "chat_template_kwargs"]),
    value=st.recursive(
        st.sampled_from([SECRET, {SECRET: 1}]),
        lambda inner: st.tuples(st.integers(), inner).map(list) | st.fixed_dictionaries({"a": inner}),
        max_leaves=3,
    ),
)
def test_text_is_hidden_at_any_depth(key, value):
    stored = without_user_text({key: value, "plugin_options": {"words": value, "limit": [3, True]}})
    assert SECRET not in json.dumps(stored) and stored["plugin_options"]["limit"] == [3, True]


def test_only_an_error_that_may_quote_a_form_is_left_out():
    assert SECRET not in without_user_text({"structured_outputs": {"regex": "a"}, "error": f"at {SECRET}"})["error"]
    assert without_user_text({"structured_outputs": None, "error": "No memory."})["error"] == "No memory."


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o666, 0o600), (0o640, 0o640)])
def test_an_old_file_keeps_its_rows_and_is_closed_to_everyone_but_a_chosen_group(tmp_path, before, after):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"old": 1}\n')
    path.chmod(before)
    stats = StatsFile(path)
    stats.append({"new": 1}).result(30)
    assert (mode_of(path), path.read_text()) == (after, '{"old": 1}\n{"new": 1}\n')
    path.unlink()
    stats.append({"rotated": 1}).result(30)
    stats.close()
    assert mode_of(path) == 0o600
