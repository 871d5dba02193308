"""Assigns layers to devices before any weights are fetched, or says which flags would make the model fit."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from acdir_server.config.engine_config import EngineConfig
from acdir_server.engine.loading.budget import BATCH_TOKENS, GIB, LOGITS_AND_CRITIC, Room, pass_bytes, room_on
from acdir_server.engine.loading.devices import LINEAR_METHODS, choose_dtype
from acdir_server.errors import UsageError
from acdir_server.networks.card import PAGE_SIZE
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.loader.footprint import HOST, Footprint, footprints, layer_bytes
from acdir_server.networks.loader.placement import Share
from acdir_server.networks.lora.slots import with_slots
from acdir_server.networks.lora.targets import layer_shapes
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions

log = logging.getLogger(__name__)

_LARGE_GIB = 4
_SHORT_REQUEST = 512  # Tokens. Without a memory limit, the server starts if this length fits; longer ones may fail.
_USEFUL_CACHE = 1024  # Tokens of KV cache that suggested flags must leave room for.
_SHORTER_CONTEXT = 2048
_MAX_SUGGESTIONS = 5


class Split(NamedTuple):
    shares: list[Share]  # Each share has plain kernels, which only carry the weight format.
    footprints: dict[torch.device, Footprint]


def fit(
    config: EngineConfig, model_config: TransformerConfig, devices: Sequence[torch.device], extra_layers: int = 0
) -> Split:
    """Split the model. `extra_layers` counts the hidden states that a pass keeps besides the card's."""
    options, fitter = config.options, _Fitter(config, model_config, devices[0], extra_layers)
    if len(devices) > model_config.n_layers:
        raise UsageError(
            f"--devices names {len(devices)}, and the model has {model_config.n_layers} layers. Name fewer."
        )
    split = fitter.split(options, devices)
    no_gpu = ""
    if devices[0] == HOST and not (options.device == "cpu" or options.devices):
        no_gpu = f" Torch {torch.__version__} sees no GPU: check it and the driver."
    for device, footprint in split.footprints.items():
        one_pass, room = fitter.least_pass_and_room(options, split, device)
        if footprint.weights + one_pass > room:
            needed = f"the weights take {footprint.weights / GIB:.1f} GiB"
            needed += f" and a pass {one_pass / GIB:.1f}" if one_pass else ""
            limited = options.max_memory_gib and device.type == devices[0].type
            bound = (
                f"--max_memory_gib {options.max_memory_gib:g} and the free memory leave"
                if limited
                else "the free memory leaves"
            )
            raise UsageError(
                f"On {'the CPU' if device == HOST else device} {needed}, but {bound} {max(room, 0) / GIB:.1f}.{no_gpu} "
                + fitter.advice(options, devices)
            )
    if no_gpu and (weights := split.footprints[HOST].weights / GIB) > _LARGE_GIB:
        log.warning("Loading %.0f GiB of weights on the CPU, where an answer takes many minutes.%s", weights, no_gpu)
    if len(devices) > 1:
        log.info("Layers: %s.", ", ".join(f"{len(share.layers)} on {share.device}" for share in split.shares))
    return split


def merging_device(
    model_config: TransformerConfig, dtype: torch.dtype, home: torch.device, limit_gib: float | None
) -> torch.device:
    """Return a device that holds the whole unconverted model, for merging an adapter before layers are moved."""
    needed = sum(map(math.prod, model_config.tensor_shapes().values())) * dtype.itemsize
    if home != HOST and needed + GIB < room_on(home, home, limit_gib).most:
        return home
    if needed > (room := room_on(HOST, home, None).most):
        raise UsageError(
            f"To merge the adapter, the whole model must fit in host memory. That takes {needed / GIB:.1f} GiB, and "
            f"{room / GIB:.1f} is free. Run `acdir merge` on a larger machine, and serve the result."
        )
    return HOST


class _Fitter:
    """Estimates the memory that a set of options needs, and compares the estimate with the free memory."""

    def __init__(
        self, config: EngineConfig, model_config: TransformerConfig, home: torch.device, extra_layers: int
    ) -> None:
        self._config, self._model_config, self._home = config, model_config, home
        self._extra_layers = extra_layers
        self._adapted = layer_shapes(model_config) if config.adapters.slots else {}
        self.room = functools.cache(self._room)
        self._layers = functools.cache(lambda name, dtype: layer_bytes(model_config, LINEAR_METHODS[name], dtype))

    def split(self, options: EngineOptions, devices: Sequence[torch.device]) -> Split:
        """Give each device one layer, then each further layer to the emptiest device, using a CPU only if GPUs fill."""
        model_config, dtype = self._model_config, choose_dtype(options.actor_forward_dtype, self._home)
        layers, kernels = self._layers(options.quantization, dtype), PlainKernels(LINEAR_METHODS[options.quantization])

        def split_of(counts: Sequence[int]) -> Split:
            stops = itertools.accumulate(counts)
            shares = [
                Share(device, kernels, range(stop - count, stop), options.offload * (device.type == self._home.type))
                for device, count, stop in zip(devices, counts, stops, strict=True)
            ]
            base, adapters = footprints(model_config, dtype, shares, layers, self._extra_layers), self._config.adapters
            own = with_slots(base, model_config, self._adapted, shares, dtype, adapters.slots, adapters.max_rank)
            return Split(shares, own)

        def rank(index: int) -> tuple[int, float, int]:
            device, split = devices[index], split_of([count + (i == index) for i, count in enumerate(counts)])
            # Reserve KV cache for one full-context request, and a layer on the first device, where layers load.
            need = self._need(options, split, device, self._context(options)) + max(layers) * (device == self._home)
            fill = need / max(self.room(device, options.max_memory_gib).planned, 1)
            return 2 if fill > 1 else int(device.type != self._home.type), fill, counts[index]

        counts = [1] * len(devices)
        while sum(counts) < model_config.n_layers:
            counts[min(range(len(devices)), key=rank) if len(devices) > 1 else 0] += 1
        return split_of(counts)

    def least_pass_and_room(self, options: EngineOptions, split: Split, device: torch.device) -> tuple[int, int]:
        """Return the bytes that startup requires beyond the weights, and the bytes available for both."""
        room, context = self.room(device, options.max_memory_gib), self._context(options)
        if self._config.card.block_causal and device != HOST:  # A block-causal model cannot run without a cache.
            return self._need(options, split, device, PAGE_SIZE) - split.footprints[device].weights, room.planned
        if options.max_memory_gib:
            return self._pass_bytes(options, split, device, context), room.most
        if device == HOST:
            return 0, room.most
        return self._pass_bytes(options, split, device, min(context, _SHORT_REQUEST)) - LOGITS_AND_CRITIC, room.most

    def advice(self, options: EngineOptions, devices: Sequence[torch.device]) -> str:
        fitting: list[dict[str, Any]] = []
        for change in sorted(self._changes(options, devices), key=len):
            is_new = not any(all(change.get(name) == value for name, value in known.items()) for known in fitting)
            if is_new and len(fitting) < _MAX_SUGGESTIONS and self._fits(options.model_copy(update=change), devices):
                fitting.append(change)
        remedies = [" ".join(_flag(name, value) for name, value in change.items()) for change in fitting]
        if options.max_memory_gib and self._fits(options.model_copy(update={"max_memory_gib": None}), devices):
            remedies.append("a higher --max_memory_gib")
        if not remedies:
            return "No flag makes it fit. Stop what else uses the memory, or use a smaller model or a larger machine."
        return f"It would fit with any one of these: {'; '.join(remedies)}."

    def _changes(self, options: EngineOptions, devices: Sequence[torch.device]) -> Iterator[dict[str, Any]]:
        choices: list[list[dict[str, Any]]] = []
        if (options.max_batch_tokens or 0) > BATCH_TOKENS[-1]:
            choices.append([{"max_batch_tokens": BATCH_TOKENS[-1]}])
        if self._config.context > _SHORTER_CONTEXT:
            choices.append([{"max_model_len": _SHORTER_CONTEXT}])
        if choose_dtype(options.actor_forward_dtype, self._home) == torch.float32:
            choices.append([{"actor_forward_dtype": "bfloat16"}])
        if self._config.backend != "lmdeploy":
            smaller = {"none": ("int8", "int4"), "int4": ()}.get(options.quantization, ("int4",))
            choices += [[{"quantization": name} for name in smaller], list(self._placements(options, devices))]
        unchanged: dict[str, Any] = {}
        for parts in itertools.product(*([unchanged, *choice] for choice in reversed(choices))):
            if change := {name: value for part in parts for name, value in part.items()}:
                yield change

    def _placements(self, options: EngineOptions, devices: Sequence[torch.device]) -> Iterator[dict[str, Any]]:
        if self._home == HOST:
            return
        named = tuple(str(device) for device in devices if device != HOST)
        others = tuple(name for index in range(torch.cuda.device_count()) if (name := f"cuda:{index}") not in named)
        if others and not options.device:
            yield {"devices": (named + others)[: self._model_config.n_layers]}
        offloads = [["weights"]] if self._config.card.sliding_window else [["cache"], ["weights"], ["weights", "cache"]]
        yield from ({"offload": parts} for parts in offloads)
        if not (options.device or HOST in devices or options.quantization == "fp8"):
            yield {"devices": (*named, "cpu")}

    def _fits(self, options: EngineOptions, devices: Sequence[torch.device]) -> bool:
        if options.devices != self._config.options.devices:
            devices = [torch.device(name) for name in options.devices]
        split, cached = self.split(options, devices), min(_USEFUL_CACHE, self._context(options))
        for device in split.footprints:
            room = self.room(device, options.max_memory_gib)
            if self._need(options, split, device, cached) > (room.most if self._home == HOST else room.planned):
                return False
        return True

    def _need(self, options: EngineOptions, split: Split, device: torch.device, cached_tokens: int) -> int:
        footprint, one_pass = split.footprints[device], self._pass_bytes(options, split, device, self._context(options))
        window = self._config.card.window_slots() * footprint.window_per_token
        return footprint.weights + one_pass + window + cached_tokens * footprint.cache_per_token

    def _pass_bytes(self, options: EngineOptions, split: Split, device: torch.device, context: int) -> int:
        graphs = self._home != HOST and len(split.shares) == 1 and not options.offload and options.kernels != "torch"
        tokens = options.max_batch_tokens or BATCH_TOKENS[-1 if graphs else 0]
        return pass_bytes(split.footprints[device], self._config.card, context, tokens, graphs)

    def _context(self, options: EngineOptions) -> int:
        return options.max_model_len or self._config.context

    def _room(self, device: torch.device, limit_gib: float | None) -> Room:
        try:
            return room_on(device, self._home, limit_gib)
        except RuntimeError:  # The GPU is too full for a CUDA context, or another process holds it exclusively.
            return Room(0, 0)


def _flag(name: str, value: Any) -> str:
    return f"--{name} " + (
        ("," if name == "devices" else " ").join(value) if isinstance(value, list | tuple) else str(value)
    )
