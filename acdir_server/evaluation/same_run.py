"""Checking that two sets of options, or two replies, belong to the same run."""

import functools
import json
from typing import Any

from pydantic_core import to_jsonable_python

from acdir_server.config.identity import has_plugin_critic
from acdir_server.errors import UsageError
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings, RequestSettings
from acdir_server.settings.in_force import HASHES, SERVED, in_force, may_use_critic, uses_gate_or_judge

OTHER_PROBLEMS = "the problems differ"
# The bundled critic's fingerprints in release 0.1, each with a commit that holds that critic.
_EARLIER_DEMO_CRITICS = {"67308e7b84d80ac2": "9241f53", "1421786acbce8a4e": "238a251"}
_SCHEDULE = ("gen_length", "steps", "block_steps")


def differences(stored: dict[str, Any], run: dict[str, Any], across_shards: bool = False) -> list[str]:
    """Describe each difference between two `run.json`. The scorer's version is ignored: replies can be rescored."""
    old, new = ({**each["problems"], **each["settings"]} for each in (stored, json.loads(json.dumps(run))))
    names = (old.keys() | new.keys()) - {"scorer_version", *(["url"] if across_shards else [])}
    names -= {name for name in HASHES if name not in old or name not in new}
    if stored["format_version"] == 1:  # Version 1 lacked this option; `restore_former_defaults` sets it.
        names -= {"add_special_tokens"}
    if ("url" in old) != ("url" in new):
        names = {"url"}
    elif "url" not in old:
        # A local run lists every setting, so a missing one was added by an upgrade. A URL run lists only named ones.
        old, new = _defaults() | old, _defaults() | new
        if old["max_tries"] == new["max_tries"] == 1:  # A critic may store a `retry`, which one try never reads.
            names -= {"retry"}
    return [
        OTHER_PROBLEMS if name == "problems_sha256" else _change(name, old.get(name), new.get(name))
        for name in sorted(names)
        if old.get(name) != new.get(name)
    ]


def _change(name: str, old: Any, new: Any) -> str:
    change = f"{name} was {old!r}, now {new!r}"
    if name != "critic_fingerprint" or old not in _EARLIER_DEMO_CRITICS:
        return change
    return (
        f"{change} (the run began with the demo critic of an earlier ACDiR, which has since been replaced: in a clone "
        f"of ACDiR, run `git archive {_EARLIER_DEMO_CRITICS[old]}:acdir_server/demo/critic --prefix old-critic/ | tar "
        "-x`, and give that folder as --critic_ckpt_path)"
    )


@functools.cache
def _defaults() -> dict[str, Any]:
    fields = {**EngineOptions.model_fields, **RequestSettings.model_fields}
    del fields["plugins"]  # In `run.json` this key holds the plug-ins' hashes, if any.
    return {name: to_jsonable_python(field.get_default(call_default_factory=True)) for name, field in fields.items()}


def with_hashes(earlier: dict[str, Any], row: dict[str, Any]) -> dict[str, Any]:
    """Return the stats that later replies must match: the first row, plus the first hashes seen in any row."""
    return {name: row[name] for name in HASHES if name in row} | earlier if earlier else row


def check_served(earlier: dict[str, Any], row: dict[str, Any]) -> None:
    """Refuse a reply made with other settings than the earlier ones, as after a server's restart with other flags."""
    if "remask_method" in earlier:  # Rows of earlier versions lack the newer settings.
        later = DecodingSettings.model_fields.keys() - {"add_special_tokens"}  # Off in Dream's earlier rows.
        earlier = {name: _defaults()[name] for name in later} | {"chat_template_hash": None} | earlier
    names = [name for name in SERVED if name in earlier and name in row and earlier[name] != row[name]]
    if names:
        old, new = in_force(earlier), in_force(row)
        names = [name for name in names if old.get(name) != new.get(name)]
    if "gen_length" in names:
        # A long prompt shortens the canvas. In that case the row with the shorter canvas has the longer total.
        short, long = sorted((earlier, row), key=lambda each: each["gen_length"])
        if sum(short.get(name, 0) - long.get(name, 0) for name in ("prompt_tokens", "gen_length")) >= 0:
            names = [name for name in names if name not in _SCHEDULE]
    if not may_use_critic(in_force(row)):
        names = [name for name in names if name not in ("critic_fingerprint", "critic_hash")]
    # Beside a plug-in's critic, earlier releases gave the loaded critic's fingerprint even if that did not decide.
    if has_plugin_critic(row) and not (uses_gate_or_judge(row) and earlier.get("critic_fingerprint")):
        names = [name for name in names if name != "critic_fingerprint"]
    if all("schema_version" in each for each in (earlier, row)) and "actor_fingerprint" in earlier | row:
        names = [name for name in names if name != "model"]  # Unlike the hashes, the id varies by path and release.
    if names:
        told = "; ".join(_change(name, earlier[name], row[name]) for name in names)
        raise UsageError(
            f"These replies come from other settings than the earlier ones: {told}. "
            "Restore the server's flags or the device, or choose another --output."
        )
