"""Everything that can be resolved and checked before weights load: files, special tokens, context and defaults."""

import logging
import os
import re
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from acdir_server.config.chat_template import read_chat_template
from acdir_server.config.critic_defaults import set_aside, stored_settings
from acdir_server.config.drafter import find_drafter
from acdir_server.config.plugin_critic import critic_plugin
from acdir_server.config.plugins import load_plugins, of_kind
from acdir_server.decoding.policies import policy_names
from acdir_server.decoding.rules import rule_names
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.critic.config import HOW_TO_TRAIN, CriticConfig, weights_path
from acdir_server.networks.loader.actor_config import read_actor_config
from acdir_server.networks.loader.checkpoint import (
    ALL_FILES,
    TEXT_FILES,
    VOCABULARY_FILES,
    Commits,
    locate,
    read_json,
    tensor_shapes,
)
from acdir_server.networks.lora.adapter_files import find_adapter, has_tokenizer
from acdir_server.networks.lora.vocabulary import table_rows
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions
from acdir_server.settings import DIFFUSION_SETTINGS, REFUSED_UNDER, DecodingSettings, Length, explain
from acdir_server.text.grammar.compiler import GrammarCompiler
from acdir_server.text.special_ids import SpecialIds, special_ids
from acdir_server.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

DEMO_ACTOR = Path(__file__).parents[1] / "demo" / "actor"
DEMO_CRITIC = Path(__file__).parents[1] / "demo" / "critic"
DEMO_SCHEDULE = {"tokens_per_step": 2}  # The bundled critic was trained on this schedule.
ACTOR_ONLY_ID = "acdir:actor-only"  # An alias of any server without a critic, as on the research server.
FAST_MODE_VARIABLE = "LLADA_LMDEPLOY_FAST_MODE"
_ALGORITHM_DEFAULTS = {"autoregressive": {"block_length": 1, "block_steps": 1}, "self_speculation": {"block_steps": 1}}


class CheckpointDefaults(DecodingSettings):
    """The object `acdir` in a checkpoint's generation_config.json."""

    max_gen_length: Length | None = None


class EngineConfig:
    """An engine's validated options. Built-in families need no torch here, so a bad start fails fast."""

    def __init__(self, options: EngineOptions, commits: Commits | None = None) -> None:
        """Pass another config's `commits` to read the same revision of each hub repository."""
        if sys.platform == "win32":
            raise UsageError("ACDiR runs models on Linux, not on native Windows. Use WSL 2 or the Docker image.")
        self.options = options = options.with_preset()
        self.is_demo = not options.ckpt_path
        self._files = TEXT_FILES if options.random_weights else ALL_FILES
        self.commits = dict(commits or {})
        self.actor_folder = self._checkpoint_files(TEXT_FILES)
        self.actor_config = self._base_config = read_actor_config(self.actor_folder)
        self.adapter_folder = find_adapter(options.adapter_path, self.commits) if options.adapter_path else None
        self.adapter_table_rows: dict[str, int] = {}
        if self.adapter_folder and isinstance(self.actor_config, TransformerConfig):
            self.adapter_table_rows = table_rows(self.actor_config, self.adapter_folder)
            self.actor_config = replace(self.actor_config, embedding_size=max(self.adapter_table_rows.values()))
        self.card: ActorCard = self.actor_config.card
        self._family = self.actor_config if isinstance(self.actor_config, TransformerConfig) else None
        self.family_name = self._family.family if self._family else self.card.architecture  # For error messages.
        self.drafter = find_drafter(options, self._family, self.commits)
        if self.drafter:
            self.card = self.drafter.drafting_card(self.card)
        if self._family and self._family.stored_in_fp8 and "quantization" not in options.model_fields_set:
            self.options = options = options.model_copy(update={"quantization": "fp8"})
        self.backend = self._backend()
        self.calibrates = True  # False while resuming an evaluation of 0.1, whose int4 rounded to nearest.
        self.context = self._context()
        self.given_template = read_chat_template(options.chat_template) if options.chat_template else None
        self.tokenizer = self._tokenizer()
        if self.tokenizer.plain_turn_end:
            log.warning(
                "The tokenizer lacks the chat template's %s, so chat writes its markers as text and stops at that one. "
                "This suits a fine-tune that was trained so. Give a base model raw prompts, at /v1/completions.",
                self.tokenizer.plain_turn_end,
            )
        self.special: SpecialIds = special_ids(options, self.card, self.tokenizer, self._family, self.actor_folder)
        self.grammars = GrammarCompiler(self.tokenizer, self.card.vocab_size, self.special.ends, self.special.mask)
        self.plugins = load_plugins(options.plugins)
        self.rule_plugins = of_kind(self.plugins, "rule", ["actor_only", *rule_names()])
        self.policy_plugins = of_kind(self.plugins, "policy", policy_names())
        self.critic_plugin: str | None = None  # The plug-in that loads `critic_path`, if that is no ACDiR critic.
        self.critic_settings: dict[str, Any] = {}  # The defaults that the critic stores.
        self.critic_path, self.critic_config = self._critic()
        self.model_id = options.model_id or f"acdir:{self._model_name()}"
        self.remask_methods = {"actor_only", *rule_names(), *self.rule_plugins}
        self.remask_methods -= set() if self.critic_config else {"count_set"}
        self.unmask_policies = {*policy_names(), *self.policy_plugins}
        self.unmask_policies -= set() if self.critic_config and self.critic_config.gate_layers else {"critic"}
        # The methods that may judge whole answers. Whether a plug-in judges is known only after its `build`.
        self.judges = {
            *self.rule_plugins,
            *(["count_set"] if self.critic_config and self.critic_config.judges_answers else []),
        }

        own = self._checkpoint_defaults()
        self.max_gen_length = options.max_gen_length or own.max_gen_length or self.context
        # The sources of a request's defaults, in rising precedence.
        self.layers: list[dict[str, Any]] = [
            {"remask_method": "count_set" if self.critic_config else self.critic_plugin or "actor_only"},
            dict(self.card.defaults),
            DEMO_SCHEDULE if self.actor_folder.resolve() == DEMO_ACTOR.resolve() else {},
            own.named(DecodingSettings),
            self.critic_settings,
            _environment(),
            options.named(DecodingSettings) | ({"temperature": 0.0} if options.no_sample else {}),
        ]
        self.layers[1] |= self._version_defaults()

    def defaults(self, request: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Return the merged layers, without the critic's settings that the flags or the request's fields set aside."""
        aside = set_aside(self.critic_settings, {**self.layers[-1], **(request or {})})
        layers = self.layers_under((request or {}).get("algorithm"), aside)
        return {name: value for layer in layers for name, value in layer.items()}

    def layers_under(self, algorithm: str | None, aside: Collection[str] = ()) -> list[dict[str, Any]]:
        """Return the layers without the critic's settings in `aside`, and without those for another algorithm.

        The flags stay whole under the default algorithm, so that one which does not fit is refused at the start.
        """
        layers = [_without(layer, aside) if layer is self.critic_settings else layer for layer in self.layers]
        if len(self.card.algorithms) == 1:
            return layers
        default = next(layer["algorithm"] for layer in reversed(layers) if "algorithm" in layer)
        if (algorithm := algorithm or default) not in REFUSED_UNDER:
            return layers
        for index, given in enumerate(self.layers[: -1 if algorithm == default else None]):
            unused = DIFFUSION_SETTINGS if given is self.critic_settings else REFUSED_UNDER[algorithm]
            layers[index] = _without(given, unused)
        return [_ALGORITHM_DEFAULTS[algorithm], *layers]

    def fetch_weights(self) -> Path:
        """Download the actor's weights if need be, check every tensor's presence and shape, and return the folder."""
        if self.options.random_weights:
            return self.actor_folder
        folder = self._checkpoint_files(ALL_FILES)
        self._base_config.check_weights(folder)
        return folder

    @property
    def is_local(self) -> bool:
        return self.is_demo or Path(str(self.options.ckpt_path)).expanduser().exists()

    def _checkpoint_files(self, patterns: tuple[str, ...]) -> Path:
        name = self.options.ckpt_path or str(DEMO_ACTOR)
        return locate(name, "checkpoint", patterns, self.options.revision, self.commits)

    def _backend(self) -> str:
        """Return the backend to try. `auto` becomes `hf` if the options rule LMDeploy out."""
        options, backend, family, obstacle = self.options, self.options.actor_forward_backend, self._family, None
        for name, neutral in (("quantization", "none"), ("rope_scaling", 1), ("devices", ()), ("offload", [])):
            if not family and getattr(options, name) != neutral:
                raise UsageError(f"--{name} is not for masked LMs like {self.family_name}. Leave the flag out.")
        if self.card.sliding_window and "cache" in options.offload:
            raise UsageError(f"{self.family_name}'s sliding layers cannot offload their cache. Leave `cache` out.")
        if not (family and family.runs_on_lmdeploy):
            obstacle = f"it runs only LLaDA, and this actor is {self.family_name}"
        elif options.quantization != "none":
            obstacle = f"it has no --quantization {options.quantization}"
        elif options.offload or len(options.devices) > 1:
            obstacle = f"it has no --{'offload' if options.offload else 'devices'}"
        if obstacle and backend == "lmdeploy":
            raise UsageError(f"The lmdeploy backend cannot run: {obstacle}. Use --actor_forward_backend hf.")
        if obstacle and backend == "auto":
            log.warning("Using the hf backend instead of LMDeploy: %s.", obstacle)
        return "hf" if obstacle else backend

    def _tokenizer(self) -> Tokenizer:
        options, family = self.options, self._family
        files = (*TEXT_FILES, *VOCABULARY_FILES)
        if options.tokenizer_path:
            folder = locate(options.tokenizer_path, "tokenizer", files, commits=self.commits)
        elif self.adapter_folder and has_tokenizer(self.adapter_folder):
            folder = self.adapter_folder
            log.info("Using the tokenizer and chat template that lie with the adapter.")
        elif (self.actor_folder / "tokenizer.json").exists():
            folder = self.actor_folder
        else:
            folder = self._checkpoint_files(files)
        load = partial(Tokenizer, wrap_ids=options.random_weights, template=self.given_template)
        if family:
            return load(folder, bpe_split=family.bpe_split, end_tokens=family.end_tokens, raw_bos=self.card.raw_bos)
        if (folder / "tokenizer.json").exists():
            return load(folder)
        from acdir_server.networks.loader.masked_lm_store import convert_tokenizer

        with tempfile.TemporaryDirectory() as converted:
            convert_tokenizer(folder, Path(converted))
            return load(Path(converted))

    def _context(self) -> int:
        family, trained = self._family, self.card.context
        context = self.options.max_model_len or min(trained, (family and family.default_context) or trained)
        if context > trained and not (family and "rope_scaling" in self.options.model_fields_set):
            remedy = "Lower it, or give --rope_scaling: above 1 it stretches the positions." if family else "Lower it."
            raise UsageError(
                f"--max_model_len {context} is beyond the {trained} tokens that the model was trained on. {remedy}"
            )
        if context <= self.card.canvas_length:
            raise UsageError(f"--max_model_len must hold a prompt and a canvas of {self.card.canvas_length}. Raise it.")
        return context

    def _critic(self) -> tuple[Path | None, CriticConfig | None]:
        options = self.options
        name = options.critic_ckpt_path
        if name is None and self.is_demo:
            name = str(DEMO_CRITIC)
        if not name:
            return None, None
        try:
            path = locate(name, "critic", self._files, commits=self.commits)
            self.critic_plugin = critic_plugin(path, self.rule_plugins, options)
            if self.critic_plugin:
                return path, None
            config = CriticConfig.read(path)
            config.check_fits(self.card, name)
            if not options.random_weights:
                _check_critic_weights(path)
            self.critic_settings = stored_settings(config, path)
        except CheckpointError as error:
            if not self.critic_is_optional:
                raise
            log.warning("Serving without a critic. %s", error)
            return None, None
        if options.time_embed_dim not in (0, config.time_embed_dim):
            raise UsageError(
                f"--time_embed_dim is {options.time_embed_dim}, and the critic's is {config.time_embed_dim}. "
                "Leave the flag out."
            )
        return path, config

    @property
    def critic_is_optional(self) -> bool:
        return self.options.named().get("remask_method") == "actor_only"

    def _model_name(self) -> str:
        options = self.options
        if self.critic_path:
            return _base_name(options.critic_ckpt_path or "demo-critic")
        return "+".join(_base_name(path) for path in (options.ckpt_path or "demo", options.adapter_path) if path)

    def _version_defaults(self) -> Mapping[str, Any]:
        """Return the defaults of the version that the checkpoint's path or its config's `_name_or_path` names."""
        versions = self.card.version_defaults
        if not (versions and self._family):
            return {}
        named_in_config = str(self._family.source.get("_name_or_path", ""))
        for name in (
            *reversed(Path(self.options.ckpt_path or "").parts),
            str(self.actor_folder.resolve()),
            named_in_config,
        ):
            found = [each for each in versions if _names_version(name, self.family_name, each)]
            if len(found) == 1:
                return versions[found[0]]
        flags = {name for defaults in versions.values() for name in defaults}
        if not any(flags & layer.keys() for layer in self.layers[2:]):
            choices = [
                f"for {version}, give " + " ".join(f"--{name} {value}" for name, value in defaults.items())
                for version, defaults in versions.items()
                if defaults
            ]
            log.warning(
                "Is %s version %s? Neither its name nor its files tell. It gets the sampler of %s; %s.",
                self.options.ckpt_path,
                " or ".join(versions),
                next(iter(versions)),
                "; ".join(choices),
            )
        return {}

    def _checkpoint_defaults(self) -> CheckpointDefaults:
        path = self.actor_folder / "generation_config.json"
        try:
            return CheckpointDefaults.model_validate(read_json(path).get("acdir", {}) if path.exists() else {})
        except ValidationError as error:
            raise CheckpointError(f"Correct the object `acdir` in {path}: {explain(error)}.") from error


def _without(layer: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in layer.items() if name not in names}


def _base_name(path: str) -> str:
    return Path(os.path.abspath(os.path.expanduser(path))).name


def _names_version(name: str, family: str, version: str) -> bool:
    """Return whether a name such as LLaDA2.1-mini or llada-2_1-sft contains the family and then this version."""
    pattern = re.escape(family.rstrip("0123456789")) + "[-_ v]*" + version.replace(".", "[._]?") + r"(?![0-9b])"
    return re.search(pattern, name, re.IGNORECASE) is not None


def _check_critic_weights(path: Path) -> None:
    try:
        tensor_shapes(weights_path(path))
    except CheckpointError as error:
        raise CheckpointError(f"{error} Or: {HOW_TO_TRAIN}") from error


def _environment() -> dict[str, Any]:
    try:
        return DecodingSettings.model_validate({"llada_fast_mode": os.environ.get(FAST_MODE_VARIABLE) or None}).named()
    except ValidationError as error:
        raise UsageError(f"Correct or unset ${FAST_MODE_VARIABLE}: {explain(error)}.") from error
