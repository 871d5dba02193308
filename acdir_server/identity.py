"""What tells one served model from another, in every stats row. Names alone do not: two critics may both be `final`."""

import hashlib
from pathlib import Path
from typing import Any

from acdir_server.setup import Setup

_SAMPLES, _SAMPLE_BYTES = 64, 2**14


def identity(setup: Setup) -> dict[str, Any]:
    """Call this once the weights are on disk."""
    import torch

    options = setup.options
    return {
        "family": setup.family_name,
        "actor": options.ckpt_path or "demo",
        "adapter": options.adapter_path or None,
        "critic": (options.critic_ckpt_path or "demo") if setup.critic_path else None,
        "tokenizer": options.tokenizer_path or None,
        **fingerprints(setup),
        "plugins": plugin_fingerprints(setup),
        "random_weights": options.random_weights,
        "rope_scaling": options.rope_scaling,
        "torch_version": str(torch.__version__),
    }


def fingerprints(setup: Setup) -> dict[str, str | None]:
    paths = {"actor": setup.actor_folder, "critic": setup.critic_path, "adapter": setup.adapter_folder}
    return {f"{name}_fingerprint": fingerprint(path) for name, path in paths.items()}


def plugin_fingerprints(setup: Setup) -> dict[str, str]:
    """Of the plug-ins that can change an answer, which scorers cannot."""
    return {name: each.sha256[:16] for name, each in sorted((setup.rule_plugins | setup.policy_plugins).items())}


def fingerprint(path: Path | None) -> str | None:
    """Tells a retrained model from the one that lay at the same path, by evenly spaced samples of its files.

    Evaluation folders and training state store it, so it must not change between versions.
    """
    if path is None:
        return None
    digest = hashlib.sha256()
    patterns = ("*.safetensors", "*config.json", "tokenizer.json", "*.jinja")
    for file in [path] if path.is_file() else sorted(file for pattern in patterns for file in path.glob(pattern)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                stream.seek(offset)
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
