"""Loads the models that an `EngineConfig` names onto their devices."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.decoding.policy import Policy
from acdir_server.decoding.remask import Rule
from acdir_server.engine.loading.backends import load_actor
from acdir_server.engine.loading.devices import choose_devices, choose_dtype, choose_kernels
from acdir_server.engine.loading.fit import fit, merging_device
from acdir_server.engine.loading.hidden_layers import HiddenLayers
from acdir_server.engine.loading.methods import build_policies, build_rules, rules_of_critic
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.networks.critic.config import CriticConfig
from acdir_server.networks.critic.network import Critic
from acdir_server.networks.critic.store import load_critic, random_critic
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.loader.checkpoint import read_json
from acdir_server.networks.loader.footprint import Footprint
from acdir_server.networks.loader.placement import Placement
from acdir_server.networks.lora.adapter_files import NEEDS_FLOAT32
from acdir_server.networks.models.base import Model
from acdir_server.networks.models.transformer import Transformer
from acdir_server.networks.transformer_config import TransformerConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    actor: Model
    rules: Mapping[str, Rule]
    kernels: PlainKernels
    device: torch.device
    dtype: torch.dtype
    backend: str
    hidden_layers: HiddenLayers
    policies: Mapping[str, Policy] = field(default_factory=dict)
    footprints: Mapping[torch.device, Footprint] = field(default_factory=dict)  # If empty, the actor's estimates apply.
    later_devices: tuple[torch.device, ...] = ()  # The devices of the other pipeline stages.

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return self.device, *self.later_devices

    @property
    def fuses_checks(self) -> bool:
        """Whether checks use Triton. True for a `Transformer` without graphs too, so offloading changes no verdict."""
        return self.uses_graphs or (isinstance(self.actor, Transformer) and self.kernels.capturable)

    @property
    def uses_graphs(self) -> bool:
        return self.device.type == "cuda" and self.actor.capturable

    def synchronize(self) -> None:
        """Wait for the devices, which may still run a pass that was started ahead."""
        for gpu in (device for device in self.devices if device.type == "cuda"):
            torch.cuda.synchronize(gpu)


def load_models(config: EngineConfig, rules: Mapping[str, Rule] | None = None) -> Models:
    """Load the actor last, so that other failures come before the slow step. `rules` replace built-in ones."""
    options, devices = config.options, choose_devices(config.options)
    device, dtype = devices[0], choose_dtype(options.actor_forward_dtype, devices[0])
    if not options.actor_forward_dtype and dtype != torch.float32:
        refuse_to_round_merged_adapter(config.actor_folder, options.ckpt_path)
    placement, footprints = None, dict[torch.device, Footprint]()
    if isinstance(model_config := config.actor_config, TransformerConfig):
        shares, footprints = fit(config, model_config, devices)
        tried = {each: choose_kernels(options, each, dtype, model_config.head_size, model_config) for each in devices}
        kernels = tried[device]
    else:
        kernels = choose_kernels(options, device, dtype, None)
    critic = _critic(config, device)
    others = {  # The default critic is loaded once.
        name: _load_critic(config, each.path, each.config).to(device)
        for name, each in config.critics.items()
        if each.path != config.critic_path
    }
    for each in filter(None, (critic, *others.values())) if dtype != torch.float32 else ():
        kernels.prepare_critic(each)
    all_rules, policies = build_rules(config, critic, device, dtype, rules), build_policies(config)
    for name, each in others.items():
        all_rules |= rules_of_critic(config, name, build_rules(config, each, device, dtype))
    hidden = HiddenLayers(config.card, all_rules)
    if isinstance(model_config, TransformerConfig):
        if hidden.extra:  # The first fit came before the rules, which need a device that has room.
            shares, footprints = fit(config, model_config, devices, len(hidden.extra))
        placement = Placement([replace(each, kernels=tried[each.device]) for each in shares], config.calibrates)
        if config.adapter_folder and not placement.keeps_all_home:
            placement.merging_device = merging_device(model_config, dtype, device, options.max_memory_gib)
    try:
        actor, backend = load_actor(config, kernels, device, dtype, hidden, placement)
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"The weights do not fit in the free memory of {' and '.join(map(str, devices))}. Stop what else runs "
            "there, or pick another --device."
        ) from error
    if backend != "hf":  # Other backends do not split a long pass, so the footprints do not apply.
        footprints = {}
    return Models(actor, all_rules, kernels, device, dtype, backend, hidden, policies, footprints, tuple(devices[1:]))


def refuse_to_round_merged_adapter(folder: Path, name: str | None) -> None:
    if read_json(folder / "config.json").get(NEEDS_FLOAT32):
        raise UsageError(
            f"{name} holds a merged adapter that rounding to bfloat16 would spoil. Give "
            "--actor_forward_dtype float32, or serve the base model with --adapter_path."
        )


def _critic(config: EngineConfig, device: torch.device) -> Critic | None:
    if config.critic_path is None or config.critic_config is None:
        return None
    try:
        critic = _load_critic(config, config.critic_path, config.critic_config)
    except CheckpointError as error:
        if not config.critic_is_optional:
            raise
        log.warning("Serving without a critic. %s", error)
        config.remask_methods.discard("count_set")
        config.unmask_policies.discard("critic")
        config.judges.discard("count_set")
        return None
    return critic.to(device)


def _load_critic(config: EngineConfig, path: Path, critic_config: CriticConfig) -> Critic:
    return random_critic(critic_config) if config.options.random_weights else load_critic(path)
