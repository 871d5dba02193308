"""The hashes that identify a served model in every stats row. Names are not enough: two critics may both be `final`."""

import contextlib
import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from acdir_server.config.engine_config import EngineConfig
from acdir_server.config.lora_modules import LoraModule
from acdir_server.jobs import Job
from acdir_server.metrics.files import replace_file
from acdir_server.networks.critic.config import config_path, weights_path
from acdir_server.networks.loader.checkpoint import TEXT_FILES, TOKENIZER_FILES, VOCABULARY_FILES, locate, weight_files
from acdir_server.networks.lora.adapter_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from acdir_server.networks.lora.drafter_files import DRAFTER_CONFIG

_DRAFTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, DRAFTER_CONFIG)
_SAMPLES, _SAMPLE_BYTES = 64, 2**14
_FILES_AT_ONCE = 8
_PLUGIN_CRITIC = "plugin:"
_CACHED_FROM_BYTES = 2**24  # Smaller files are read every time.
_SETTLED_NS = 3 * 10**9  # A newer file could be rewritten within the resolution of its timestamps.
_known_digests: dict[str, str] = {}  # By `_stamp`. Used when the disk cache cannot be written.


def identity(config: EngineConfig, rules: Mapping[str, object]) -> dict[str, Any]:
    """Return the keys that name an engine's models, for `row_identity`. `rules` are its remask rules, by name."""
    import torch

    options = config.options
    return {
        "family": config.family_name,
        "actor": options.ckpt_path or "demo",
        "adapter": options.adapter_path or None,
        "critic": (options.critic_ckpt_path or "demo") if config.critic_path else None,
        **({"drafter": options.drafter_path or config.drafter.folder.name} if config.drafter else {}),
        "tokenizer": options.tokenizer_path or None,
        "chat_template": options.chat_template or None,
        **fingerprints(config),
        "plugins": plugin_fingerprints(config),
        "plugin_weights": _plugin_weight_hashes(config, rules),
        "critics": {name: critic_identity(name, each.path) for name, each in config.critics.items()},
        "random_weights": options.random_weights,
        "rope_scaling": options.rope_scaling,
        "reasoning_parser": options.reasoning_parser,
        "torch_version": str(torch.__version__),
    }


def row_identity(engine_facts: Mapping[str, Any], job: Job) -> dict[str, Any]:
    """Return the engine's keys for one stats row. A plug-in's rule with weights of its own is that row's critic."""
    row, settings, remask_method = dict(engine_facts), job.settings, job.settings.remask_method
    adapters, critics = row.pop("adapters", {}), row.pop("critics", {})
    if settings.model:  # An adapter that was unloaded before the job began has only its name.
        row |= adapters.get(settings.model, {"model": settings.model})
    row |= critics.get(settings.critic, {})
    if own := row.pop("plugin_weights", {}).get(remask_method):
        uses_loaded_critic = job.needs_judge or job.settings.unmask_policy == "critic"
        loaded = row["critic_fingerprint"] if uses_loaded_critic else None
        row |= {"critic": _PLUGIN_CRITIC + remask_method, "critic_hash": own, "critic_fingerprint": loaded}
    return row


def adapter_identity(module: LoraModule) -> dict[str, Any]:
    """Return a named adapter's keys in a stats row. Its hashes are those that `--adapter_path` would give it."""
    folder = module.files.folder
    hashes = {"adapter_fingerprint": fingerprint(folder), "adapter_hash": _adapter_hash(folder)}
    return {"model": module.name, "adapter": module.path, **hashes}


def critic_identity(name: str, path: Path) -> dict[str, Any]:
    return {"critic": name, "critic_fingerprint": fingerprint(path), "critic_hash": critic_hash(path)}


def has_plugin_critic(row: Mapping[str, Any]) -> bool:
    return str(row.get("critic")).startswith(_PLUGIN_CRITIC)


def _plugin_weight_hashes(config: EngineConfig, rules: Mapping[str, object]) -> dict[str, str]:
    """Hash the tensors in each plug-in's rule and globals, and the files at its `path`.

    Skip a plug-in that got no path and holds only the loaded critic's tensors.
    """
    import torch

    loaded = {each.data_ptr() for each in _tensors(getattr(rules.get("count_set"), "critic", None))}
    hashes = {}
    for name in config.rule_plugins.keys() & rules.keys():
        held = _tensors([vars(rules[name]), vars(config.rule_plugins[name].module)])
        dense = [each for each in held if each.layout == torch.strided and each.numel() and not each.is_meta]
        # A rule may hold its weights where `_tensors` does not look, as in a closure. The files' hash covers those.
        got_path = config.critic_plugin and "path" in config.rule_plugins[name].build_parameters
        if got_path or any(each.data_ptr() not in loaded for each in dense):
            digest = hashlib.sha256(str(_served_critic_hash(config)).encode() if got_path else b"")
            for tensor in dense:
                digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
            hashes[name] = digest.hexdigest()[:16]
    return hashes


def _tensors(value: object, depth: int = 5) -> Iterator[Any]:
    """Yield the tensors in a value, and in the modules, dictionaries and lists that it holds."""
    import torch

    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each, depth - 1)


def fingerprints(config: EngineConfig) -> dict[str, str | None]:
    """Return each part's sampled `_fingerprint` and full `_hash`. Earlier releases stored only fingerprints."""
    paths = {"actor": config.actor_folder, "critic": config.critic_path, "adapter": config.adapter_folder}
    return {f"{name}_fingerprint": fingerprint(path) for name, path in paths.items()} | _hashes(config)


def _hashes(config: EngineConfig) -> dict[str, str | None]:
    options, actor, adapter = config.options, config.actor_folder, config.adapter_folder
    tokenizer = options.tokenizer_path and locate(options.tokenizer_path, "tokenizer", (*TEXT_FILES, *VOCABULARY_FILES))
    drafter_files = [config.drafter.folder / file for file in _DRAFTER_FILES] if config.drafter else []
    return {
        **({"drafter_hash": _hash_of(drafter_files)} if drafter_files else {}),
        "actor_hash": actor_hash(actor, not options.random_weights),
        "critic_hash": _served_critic_hash(config),
        "adapter_hash": _adapter_hash(adapter) if adapter else None,
        "tokenizer_hash": _hash_of(_tokenizer_files(tokenizer) if tokenizer else []),
        "chat_template_hash": config.given_template and hashlib.sha256(config.given_template.encode()).hexdigest()[:16],
    }


def _adapter_hash(folder: Path) -> str | None:
    return _hash_of([folder / ADAPTER_CONFIG, folder / ADAPTER_WEIGHTS, *_tokenizer_files(folder)])


def _served_critic_hash(config: EngineConfig) -> str | None:
    """Hash ACDiR's critic, or a plug-in's: its file, or its folder without hidden files and bytecode."""
    path = config.critic_path
    if not (path and config.critic_plugin):
        return critic_hash(path)
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return _hash_of(
        file
        for file in files
        if not any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)
    )


def actor_hash(folder: Path, with_weights: bool = True) -> str | None:
    return _hash_of(_actor_files(folder, with_weights))


def actor_stamps(folder: Path) -> tuple[str, ...]:
    """Return values that change when a file behind `actor_hash` is written."""
    return tuple(map(_stamp, filter(Path.is_file, _actor_files(folder, True))))


def _actor_files(folder: Path, with_weights: bool) -> list[Path]:
    weights = weight_files(folder) if with_weights else []
    return [folder / "config.json", folder / "generation_config.json", *weights, *_tokenizer_files(folder)]


def critic_hash(path: Path | None) -> str | None:
    return _hash_of([config_path(path), weights_path(path)] if path else [])


def _tokenizer_files(folder: Path) -> list[Path]:
    """Return the tokenizer's files. With a tokenizer.json, older vocabulary files are unread, and may not be cached."""
    older = {"vocab.json", *VOCABULARY_FILES}
    patterns = {*TOKENIZER_FILES, *older} - (older if (folder / "tokenizer.json").exists() else set())
    return sorted({file for pattern in patterns for file in folder.glob(pattern)})


def _hash_of(files: Iterable[Path]) -> str | None:
    """Return a hash of every byte of the files that exist. Stored runs hold the result, so it must not change."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        digests = list(pool.map(_cached_digest, filter(Path.is_file, files)))
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()[:16] if digests else None


def _cached_digest(file: Path) -> str:
    """Return the file's SHA-256. A large file is read once, until its size or times change."""
    status, stamp = file.stat(), _stamp(file)
    if status.st_size < _CACHED_FROM_BYTES or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return _digest(file)
    if stamp in _known_digests:
        return _known_digests[stamp]
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", digest := _cache_entry(stamp).read_text()):
            return digest
    digest = _known_digests[stamp] = _digest(file)  # A concurrent write changes the file's stamp.
    with contextlib.suppress(OSError, ValueError):
        replace_file(_cache_entry(stamp), digest)
    return digest


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _stamp(file: Path) -> str:
    """Return the file's cache key. It includes ctime, because a copy can restore mtime but not ctime."""
    status = file.stat()
    facts = (file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _cache_entry(stamp: str) -> Path:
    from huggingface_hub import cached_assets_path  # Slow to import.

    return cached_assets_path("acdir", subfolder="file_hashes") / stamp


def plugin_fingerprints(config: EngineConfig) -> dict[str, str]:
    """Return the source hashes of the plug-ins. Scorers are excluded: they cannot change an answer."""
    plugins = config.rule_plugins | config.policy_plugins | config.sampler_plugins
    return {name: each.sha256[:16] for name, each in sorted(plugins.items())}


def fingerprint(path: Path | None) -> str | None:
    """Return a hash of evenly spaced samples of a model's files.

    Evaluation folders and training state of earlier releases hold only this hash, so it must not change.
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
