"""Decides whether `--critic_ckpt_path` goes to a plug-in's `build`, as any critic that is not ACDiR's own does."""

from collections.abc import Mapping
from pathlib import Path

from acdir_server.config.plugins import Plugin
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.networks.critic.config import CONFIG_FILE, FORMAT, HOW_TO_TRAIN, WEIGHTS_FILE, config_path
from acdir_server.networks.loader.checkpoint import read_json
from acdir_server.options import EngineOptions


def critic_plugin(path: Path, rule_plugins: Mapping[str, Plugin], options: EngineOptions) -> str | None:
    """Return the first plug-in that takes `path`, or None if ACDiR is to read the critic itself."""
    readable = path.is_dir() or path.suffix in (".safetensors", ".json")
    name = next((name for name, plugin in rule_plugins.items() if "path" in plugin.build_parameters), None)
    if name is None and not readable:
        raise CheckpointError(
            f"{path} is no ACDiR critic, which is {WEIGHTS_FILE} beside {CONFIG_FILE}, and ACDiR reads no pickles. "
            "Add --plugins with a file whose build(critic, path) loads it, as in docs/guides/plugins.md. "
            f"Or: {HOW_TO_TRAIN}"
        )
    if name is None or (readable and _describes_acdir_critic(config_path(path))):
        return None
    if options.named().get("remask_method") == "count_set":
        raise UsageError(f"count_set needs an ACDiR critic, and {path} is a plug-in's. Give --remask_method {name}.")
    if options.time_embed_dim:
        raise UsageError(f"--time_embed_dim checks an ACDiR critic, and {path} is a plug-in's. Leave the flag out.")
    return name


def _describes_acdir_critic(file: Path) -> bool:
    return file.is_file() and read_json(file).get("format") == FORMAT
