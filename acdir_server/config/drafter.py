"""Finds the drafting adapter that `--drafter_path` names, or else the checkpoint's own."""

from acdir_server.errors import UsageError
from acdir_server.networks.loader.checkpoint import Commits, locate
from acdir_server.networks.lora.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_adapter
from acdir_server.networks.lora.drafter_files import DRAFTER_CONFIG, Drafter
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions


def find_drafter(options: EngineOptions, family: TransformerConfig | None, commits: Commits) -> Drafter | None:
    name, has_weights = options.drafter_path, not options.random_weights
    if name == "none":
        return None
    if name:
        if not (family and "autoregressive" in family.card.algorithms):
            raise UsageError("Only a model that decodes autoregressively can verify drafts. Leave --drafter_path out.")
        folder = find_adapter(name, commits)
        locate(name, "drafter", (DRAFTER_CONFIG, f"checkpoint-*/{DRAFTER_CONFIG}"), commits=commits)
        return Drafter.read(folder, family, has_weights)
    if not (family and family.own_drafter and options.ckpt_path):
        return None
    files = [f"{family.own_drafter}/{file}" for file in (ADAPTER_CONFIG, *[ADAPTER_WEIGHTS] * has_weights)]
    folder = locate(options.ckpt_path, "checkpoint", files, options.revision, commits) / family.own_drafter
    return Drafter.read(folder, family, has_weights) if folder.exists() else None
