"""The adapters that requests choose by name, and the slots that an engine keeps for them."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from acdir_server.errors import CheckpointError, RequestError, UsageError
from acdir_server.networks.loader.checkpoint import Commits, first_line
from acdir_server.networks.lora.adapter_files import find_adapter, has_tokenizer
from acdir_server.networks.lora.module_files import LoraFiles
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import MAX_LORAS, EngineOptions
from acdir_server.settings.named_paths import by_name, checked_name

log = logging.getLogger(__name__)

_USUAL_RANK = 16


@dataclass(frozen=True)
class LoraModule:
    name: str
    path: str  # As it was given.
    files: LoraFiles
    pinned_hash: str | None = None  # If it was loaded while serving: the files' hash, which every replica must find.

    def warn_of_tokenizer(self) -> None:
        if has_tokenizer(self.files.folder):
            log.warning("The adapter %s gets the server's tokenizer and chat template, not its folder's.", self.name)


class LoraModules:
    """`served` is replaced whole when an adapter is loaded or unloaded, so any thread may read it."""

    def __init__(
        self, options: EngineOptions, family: TransformerConfig | None, base_ids: Collection[str], commits: Commits
    ) -> None:
        """`base_ids` are the names under which requests get the model without an adapter."""
        self._family, self._base_ids, self._has_weights = family, base_ids, not options.random_weights
        given = by_name(options.lora_modules)
        self.slots = options.max_loras or len(given) or int(options.enable_lora)
        _check_options(options, family, self.slots)
        self.served = {name: self._read(name, path, commits) for name, path in given.items()}
        self.max_rank = options.max_lora_rank or max([_USUAL_RANK, *(each.files.rank for each in self.served.values())])
        for module in self.served.values():
            self._check_rank(module)
            module.warn_of_tokenizer()

    def resolve(self, model: str | None) -> str | None:
        """Return the adapter that a request's `model` names, or None for the base model."""
        if model is None or model in self._base_ids:
            return None
        if model not in (served := self.served):
            known = ", ".join([next(iter(self._base_ids)), *served])
            raise RequestError(f"The model {model[:140]!r} is not served. Use {known}.", "model", "model_not_found")
        return model

    def read(self, name: str, path: str) -> LoraModule:
        """Find and check an adapter that is to be loaded while the engine runs."""
        if not self.slots:
            raise UsageError("This engine has no slot for an adapter. Start it with --enable_lora or --max_loras.")
        module = self._read(name, path, {})
        self._check_rank(module)
        return module

    def _read(self, name: str, path: str, commits: Commits) -> LoraModule:
        assert self._family
        try:
            checked_name(name)
        except ValueError as error:
            raise UsageError(f"{error}.") from error
        if name in self._base_ids:
            raise UsageError(f"{name} is the base model's name. Give the adapter another.")
        if not path.strip():
            raise UsageError(f"The adapter {name} has no path. Give its folder or hub id.")
        try:
            folder = find_adapter(path, commits) if self._has_weights else Path(path)
            return LoraModule(name, path, LoraFiles.read(folder, self._family, self._has_weights))
        except (OSError, RuntimeError) as error:  # RuntimeError is for an unknown ~user, or a loop of links.
            raise CheckpointError(
                f"The adapter {name} cannot be read ({first_line(error)}). Check its path."
            ) from error

    def _check_rank(self, module: LoraModule) -> None:
        if (rank := module.files.rank) > self.max_rank:
            raise UsageError(
                f"The adapter {module.name} has rank {rank}, and a slot holds {self.max_rank}. "
                f"Start with --max_lora_rank {rank}."
            )


def _check_options(options: EngineOptions, family: TransformerConfig | None, slots: int) -> None:
    if not slots:
        if options.max_lora_rank:
            raise UsageError("--max_lora_rank sizes the adapters' slots. Give --lora_modules or --enable_lora too.")
        return
    if not options.enable_lora and "enable_lora" in options.model_fields_set:
        raise UsageError("--lora_modules and --max_loras need adapters' slots. Leave --no-enable_lora out.")
    if not family:
        raise UsageError("A masked LM has no slots for adapters. Give one adapter as --adapter_path.")
    if options.adapter_path:
        raise UsageError(
            "--adapter_path would change the base model of every adapter that is chosen by name. Give it in "
            "--lora_modules too, or serve the result of `acdir merge`."
        )
    if (count := len(options.lora_modules)) > min(slots, MAX_LORAS):
        raise UsageError(
            f"--lora_modules names {count} adapters, and each needs a slot of its own. "
            f"Raise --max_loras, up to {MAX_LORAS}, or name fewer."
        )
