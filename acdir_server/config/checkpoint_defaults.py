"""The request defaults that a checkpoint brings, in its files or by the version in its name."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acdir_server.errors import CheckpointError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.loader.checkpoint import read_json
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.settings import DecodingSettings, Length, explain

log = logging.getLogger(__name__)


class CheckpointDefaults(DecodingSettings):
    """The object `acdir` in a checkpoint's generation_config.json."""

    max_gen_length: Length | None = None


def read_checkpoint_defaults(folder: Path) -> CheckpointDefaults:
    path = folder / "generation_config.json"
    try:
        return CheckpointDefaults.model_validate(read_json(path).get("acdir", {}) if path.exists() else {})
    except ValidationError as error:
        raise CheckpointError(f"Correct the object `acdir` in {path}: {explain(error)}.") from error


def version_defaults(
    card: ActorCard, family: TransformerConfig | None, ckpt_path: str | None, folder: Path, given: Collection[str]
) -> Mapping[str, Any]:
    """Return the defaults of the version that the checkpoint's path or its config's `_name_or_path` names.

    If neither does, log a warning, unless the `given` settings include one in which the versions differ.
    """
    versions = card.version_defaults
    if not (versions and family):
        return {}
    named_in_config = str(family.source.get("_name_or_path", ""))
    for name in (*reversed(Path(ckpt_path or "").parts), str(folder.resolve()), named_in_config):
        found = [each for each in versions if _names_version(name, family.family, each)]
        if len(found) == 1:
            return versions[found[0]]
    flags = {name for defaults in versions.values() for name in defaults}
    if flags.isdisjoint(given):
        choices = [
            f"for {version}, give " + " ".join(f"--{name} {value}" for name, value in defaults.items())
            for version, defaults in versions.items()
            if defaults
        ]
        log.warning(
            "Is %s version %s? Neither its name nor its files tell. It gets the sampler of %s; %s.",
            ckpt_path,
            " or ".join(versions),
            next(iter(versions)),
            "; ".join(choices),
        )
    return {}


def _names_version(name: str, family: str, version: str) -> bool:
    """Return whether a name such as LLaDA2.1-mini or llada-2_1-sft contains the family and then this version."""
    pattern = re.escape(family.rstrip("0123456789")) + "[-_ v]*" + version.replace(".", "[._]?") + r"(?![0-9b])"
    return re.search(pattern, name, re.IGNORECASE) is not None
