"""The decoding defaults of release 0.1, under which the evaluations and training runs that it began are finished."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.settings import USUAL_GEN_LENGTH


def restore_former_defaults(config: EngineConfig) -> None:
    """Lay the former defaults below the checkpoint's own and the flags. Call it before building the `Planner`."""
    card, named = config.card, config.defaults()
    former = {"edit_threshold": None, **card.defaults} if card.version_defaults else {}
    if card.block_causal:
        former["gen_length"] = USUAL_GEN_LENGTH
    if card.schedule == "dream":
        former["add_special_tokens"] = False
        if named.get("llada_fast_mode", "full_window") == "full_window":
            former["block_length"] = 0
    elif card.defaults.keys().isdisjoint(("steps", "block_steps")):
        former["tokens_per_step"] = 2
    config.layers.insert(2, former)
    config.calibrates = False
    config.card = replace(card, steps_per_block=False)


def former_fields(about: Mapping[str, Any], fields: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request fields that make an upgraded server decode as it did.

    `about` is its `/playground/about`, `fields` are the run's own, and `row` is the stats row of a stored reply.
    """
    family, named = about.get("family"), about.get("defaults", {}) | dict(fields)
    if family is None:  # Another maker's server, or one that was not upgraded.
        return {}
    former: dict[str, Any] = {"add_special_tokens": False} if family == "Dream" else {}
    if "samples" in fields:  # Likelihoods.
        return former
    if family == "Dream":
        one_block = row["block_length"] == row["gen_length"] if row else named["block_length"] == 32
        if one_block and named["llada_fast_mode"] == "full_window":
            former["block_length"] = 0
    elif family in ("SDAR", "LLaDA2"):
        former |= {"max_tokens": USUAL_GEN_LENGTH} if named["gen_length"] == USUAL_GEN_LENGTH else {}
        if family == "LLaDA2":
            former["confidence_threshold"] = row.get("confidence_threshold", 0.95)
            former["edit_threshold"] = 1 if row.get("edit_threshold") is None else row["edit_threshold"]
            former |= {"block_steps": row["block_steps"]} if row else {}
    elif not (named["steps"] or named["block_steps"]):
        former["tokens_per_step"] = 2
    return former
