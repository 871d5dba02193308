"""Everything that can be resolved and checked before weights load: files, special tokens, context and defaults."""

import copy
import logging
import os
import sys
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from acdir_server.config.chat_template import read_chat_template
from acdir_server.config.checkpoint_defaults import read_checkpoint_defaults, version_defaults
from acdir_server.config.critic_defaults import set_aside
from acdir_server.config.critics import CriticFiles, read_critic
from acdir_server.config.drafter import find_drafter
from acdir_server.config.lora_modules import LoraModules
from acdir_server.config.model_options import choose_backend, context_length
from acdir_server.config.plugin_critic import critic_plugin
from acdir_server.config.plugins import load_plugins, of_kind
from acdir_server.config.run_state import RunState, ServedCheckpoint
from acdir_server.decoding.policies import policy_names
from acdir_server.decoding.rules import rule_names
from acdir_server.errors import CheckpointError, RequestError, UsageError
from acdir_server.networks.card import ActorCard
from acdir_server.networks.critic.config import CriticConfig
from acdir_server.networks.loader.actor_config import read_actor_config
from acdir_server.networks.loader.checkpoint import (
    ALL_FILES,
    TEXT_FILES,
    VOCABULARY_FILES,
    Commits,
    locate,
)
from acdir_server.networks.lora.adapter_files import find_adapter, has_tokenizer
from acdir_server.networks.lora.vocabulary import table_rows
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions
from acdir_server.settings import DecodingSettings, explain
from acdir_server.settings.algorithms import ALGORITHMS, DIFFUSION_SETTINGS, refused_under
from acdir_server.settings.named_paths import by_name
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


class EngineConfig:
    """An engine's validated options. Built-in families need no torch here, so a bad start fails fast."""

    def __init__(self, options: EngineOptions, commits: Commits | None = None) -> None:
        """Pass another config's `commits` to read the same revision of each hub repository."""
        if sys.platform == "win32":
            raise UsageError("ACDiR runs models on Linux, not on native Windows. Use WSL 2 or the Docker image.")
        self.options = options = options.with_preset()
        critics = by_name(options.critics)
        if critics and options.critic_ckpt_path is None:
            self.options = options = options.model_copy(update={"critic_ckpt_path": next(iter(critics.values()))})
        self.is_demo = not options.ckpt_path
        self._files = TEXT_FILES if options.random_weights else ALL_FILES
        self.commits = dict(commits or {})
        self.actor_folder = self._checkpoint_files(TEXT_FILES)
        checkpoint = ServedCheckpoint(options.ckpt_path or "demo", str(self.actor_folder.resolve()))
        self.state = RunState(None if options.random_weights else checkpoint)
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
        self.backend = choose_backend(options, self._family, self.card)
        self.calibrates = True  # False while resuming an evaluation of 0.1, whose int4 rounded to nearest.
        self.context = context_length(options, self._family, self.card)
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
        self.sampler_plugins = of_kind(self.plugins, "sampler", ALGORITHMS)
        self.critic_plugin: str | None = None  # The plug-in that loads `critic_path`, if that is no ACDiR critic.
        self.critic_settings: dict[str, Any] = {}  # The defaults that the critic stores.
        self.critic_path, self.critic_config = self._critic()
        self.model_id = options.model_id or f"acdir:{self._model_name()}"
        self.critics = {name: self._named_critic(path) for name, path in critics.items()}
        base_ids = (self.model_id, *([] if self.critic_path else [ACTOR_ONLY_ID]))
        self.adapters = LoraModules(options, self._family, base_ids, self.commits)
        self.remask_methods = {"actor_only", *rule_names(), *self.rule_plugins}
        self.remask_methods -= set() if self.critic_config else {"count_set"}
        self.unmask_policies = {*policy_names(), *self.policy_plugins}
        self.unmask_policies -= set() if self.critic_config and self.critic_config.gate_layers else {"critic"}
        # The methods that may judge whole answers. Whether a plug-in judges is known only after its `build`.
        self.judges = {
            *self.rule_plugins,
            *(["count_set"] if self.critic_config and self.critic_config.judges_answers else []),
        }

        own = read_checkpoint_defaults(self.actor_folder)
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
        given = {name for layer in self.layers[2:] for name in layer}
        self.layers[1] |= version_defaults(self.card, self._family, options.ckpt_path, self.actor_folder, given)

    def with_critic(self, name: str) -> Self:
        """Return this config as it would be with one of `critics` as `--critic_ckpt_path`."""
        if name not in self.critics:
            remedy = f"Use {', '.join(self.critics)}" if self.critics else "Start with --critics NAME=PATH"
            raise RequestError(f"No critic is called {name[:140]!r}. {remedy}, or leave critic out.", "critic")
        view, (path, critic, stored) = copy.copy(self), self.critics[name]
        view.critic_path, view.critic_config, view.critic_settings = path, critic, stored
        layers = (stored if layer is self.critic_settings else layer for layer in self.layers[1:])
        view.layers = [{"remask_method": "count_set"}, *layers]
        view.remask_methods = self.remask_methods | {"count_set"}
        view.unmask_policies = self.unmask_policies - {"critic"} | ({"critic"} if critic.gate_layers else set())
        view.judges = self.judges - {"count_set"} | ({"count_set"} if critic.judges_answers else set())
        return view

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
        default = next((layer["algorithm"] for layer in reversed(layers) if "algorithm" in layer), "diffusion")
        algorithm = algorithm or default
        is_one_of_several = len(self.card.algorithms) > 1 and algorithm in _ALGORITHM_DEFAULTS
        if not (is_one_of_several or algorithm in self.sampler_plugins):
            return layers
        for index, given in enumerate(self.layers[: -1 if algorithm == default else None]):
            unused = DIFFUSION_SETTINGS if given is self.critic_settings else refused_under(algorithm)
            layers[index] = _without(given, unused)
        return [_ALGORITHM_DEFAULTS.get(algorithm, {}), *layers]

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
            _, config, self.critic_settings = read_critic(path, name, self.card, not options.random_weights)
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

    def _named_critic(self, given: str) -> CriticFiles:
        if self.critic_plugin:
            raise UsageError(
                f"--critics cannot serve beside the critic of the plug-in {self.critic_plugin}. Leave one out."
            )
        path = locate(given, "critic", self._files, commits=self.commits)
        return read_critic(path, given, self.card, not self.options.random_weights)

    @property
    def critic_is_optional(self) -> bool:
        return self.options.named().get("remask_method") == "actor_only"

    def _model_name(self) -> str:
        options = self.options
        if self.critic_path:
            return _base_name(options.critic_ckpt_path or "demo-critic")
        return "+".join(_base_name(path) for path in (options.ckpt_path or "demo", options.adapter_path) if path)


def _without(layer: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in layer.items() if name not in names}


def _base_name(path: str) -> str:
    return Path(os.path.abspath(os.path.expanduser(path))).name


def _environment() -> dict[str, Any]:
    try:
        return DecodingSettings.model_validate({"llada_fast_mode": os.environ.get(FAST_MODE_VARIABLE) or None}).named()
    except ValidationError as error:
        raise UsageError(f"Correct or unset ${FAST_MODE_VARIABLE}: {explain(error)}.") from error
