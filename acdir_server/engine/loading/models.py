"""From checked options to models on a device."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from acdir_server.decoding.policy import Policy
from acdir_server.decoding.remask import Rule
from acdir_server.engine.loading.backends import load_actor
from acdir_server.engine.loading.devices import choose_device, choose_dtype, choose_kernels
from acdir_server.engine.loading.host_memory import free_host_bytes
from acdir_server.engine.loading.methods import build_policies, build_rules
from acdir_server.errors import CheckpointError, UsageError
from acdir_server.networks.actor import Actor
from acdir_server.networks.critic import Critic
from acdir_server.networks.critic_store import load_critic, random_critic
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.setup import Setup

log = logging.getLogger(__name__)

_LARGE_GIB = 4


@dataclass(frozen=True)
class Models:
    actor: Actor
    rules: Mapping[str, Rule]
    kernels: PlainKernels
    device: torch.device
    dtype: torch.dtype
    backend: str
    policies: Mapping[str, Policy] = field(default_factory=dict)

    @property
    def uses_graphs(self) -> bool:
        return self.device.type == "cuda" and self.actor.capturable


def load_models(setup: Setup, rules: Mapping[str, Rule] | None = None) -> Models:
    """The actor comes last: it takes longest, and everything else can fail before it. `rules` replace built-in ones."""
    options = setup.options
    device = choose_device(options.device)
    dtype = choose_dtype(options.actor_forward_dtype, device)
    config = setup.actor_config if isinstance(setup.actor_config, TransformerConfig) else None
    kernels = choose_kernels(options, device, dtype, config.head_size if config else None, config)
    if device.type == "cpu" and config:
        _check_cpu_will_do(setup, config, dtype)
    if (critic := _critic(setup, device)) and dtype != torch.float32:
        kernels.prepare_critic(critic)
    all_rules, policies = build_rules(setup, critic, rules), build_policies(setup)
    try:
        actor, backend = load_actor(setup, kernels, device, dtype)
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"The weights do not fit in the free memory of {device}. Stop what else runs there, or pick another "
            "--device."
        ) from error
    return Models(actor, all_rules, kernels, device, dtype, backend, policies)


def _check_cpu_will_do(setup: Setup, config: TransformerConfig, dtype: torch.dtype) -> None:
    """Before any download. A process that outgrows the machine's memory is killed without a word."""
    needed = sum(map(math.prod, config.tensor_shapes().values())) * dtype.itemsize / 2**30
    room = min(free_host_bytes() / 2**30, setup.options.max_memory_gib or math.inf)
    no_gpu = (
        "" if setup.options.device == "cpu" else f" Torch {torch.__version__} sees no GPU: check it and the driver."
    )
    if needed > room:
        raise UsageError(
            f"On the CPU the weights take {needed:.1f} GiB, and the free memory and --max_memory_gib allow {room:.1f}. "
            f"Use a GPU, more memory, or --actor_forward_dtype bfloat16.{no_gpu}"
        )
    if needed > _LARGE_GIB and no_gpu:
        log.warning("Loading %.0f GiB of weights on the CPU, where an answer takes many minutes.%s", needed, no_gpu)


def _critic(setup: Setup, device: torch.device) -> Critic | None:
    if setup.critic_path is None or setup.critic_config is None:
        return None
    try:
        critic = random_critic(setup.critic_config) if setup.options.random_weights else load_critic(setup.critic_path)
    except CheckpointError as error:
        if not setup.critic_is_optional:
            raise
        log.warning("Serving without a critic. %s", error)
        setup.remask_methods.discard("count_set")
        return None
    return critic.to(device)
