"""Sharing the layers out among the devices before any weights are fetched, or saying what would make them fit."""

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
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.loader.footprint import HOST, Footprint, footprints, layer_bytes
from acdir_server.networks.loader.placement import Share
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions

log = logging.getLogger(__name__)

_LARGE_GIB = 4
_SHORT_REQUEST = 512  # Tokens. Without a limit, a server that can pass these starts, and longer ones may fail.
_USEFUL_CACHE = 1024  # Tokens. Advice leaves room for them.
_LEAST_CACHE = 33  # More than a block.
_SHORTER_CONTEXT = 2048
_MOST_ADVICE = 5


class Split(NamedTuple):
    shares: list[Share]  # With plain kernels, which stand for the weight format.
    footprints: dict[torch.device, Footprint]


def fit(config: EngineConfig, model_config: TransformerConfig, devices: Sequence[torch.device]) -> Split:
    options, fitter = config.options, _Fitter(config, model_config, devices[0])
    if len(devices) > model_config.n_layers:
        raise UsageError(
            f"--devices names {len(devices)}, and the model has {model_config.n_layers} layers. Name fewer."
        )
    split = fitter.split(options, devices)
    no_gpu = ""
    if devices[0] == HOST and not (options.device == "cpu" or options.devices):
        no_gpu = f" Torch {torch.__version__} sees no GPU: check it and the driver."
    for device, own in split.footprints.items():
        one_pass, room = fitter.least_pass_and_room(options, split, device)
        if own.weights + one_pass > room:
            needed = f"the weights take {own.weights / GIB:.1f} GiB" + f" and a pass {one_pass / GIB:.1f}" * bool(
                one_pass
            )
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
    """Where the whole model can lie as it was trained, to take an adapter before its layers are converted or moved."""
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
    """What any options would need, against the memory that is free now."""

    def __init__(self, config: EngineConfig, model_config: TransformerConfig, home: torch.device) -> None:
        self._config, self._model_config, self._home = config, model_config, home
        self.room = functools.cache(self._room)
        self._layers = functools.cache(lambda name, dtype: layer_bytes(model_config, LINEAR_METHODS[name], dtype))

    def split(self, options: EngineOptions, devices: Sequence[torch.device]) -> Split:
        """Each device has a layer. The others go one by one to the emptiest, but to a CPU only once GPUs are full."""
        model_config, dtype = self._model_config, choose_dtype(options.actor_forward_dtype, self._home)
        layers, kernels = self._layers(options.quantization, dtype), PlainKernels(LINEAR_METHODS[options.quantization])

        def of(counts: Sequence[int]) -> Split:
            stops = itertools.accumulate(counts)
            shares = [
                Share(device, kernels, range(stop - count, stop), options.offload * (device.type == self._home.type))
                for device, count, stop in zip(devices, counts, stops, strict=True)
            ]
            return Split(shares, footprints(model_config, dtype, shares, layers))

        def rank(index: int) -> tuple[int, float, int]:
            device, split = devices[index], of([count + (own == index) for own, count in enumerate(counts)])
            # A layer is loaded on the home first, and one request of the whole context should find its cache.
            need = self._need(options, split, device, self._context(options)) + max(layers) * (device == self._home)
            fill = need / max(self.room(device, options.max_memory_gib).planned, 1)
            return 2 if fill > 1 else int(device.type != self._home.type), fill, counts[index]

        counts = [1] * len(devices)
        while sum(counts) < model_config.n_layers:
            counts[min(range(len(devices)), key=rank) if len(devices) > 1 else 0] += 1
        return of(counts)

    def least_pass_and_room(self, options: EngineOptions, split: Split, device: torch.device) -> tuple[int, int]:
        """What the start insists on beside the weights, and the room for both."""
        room, context = self.room(device, options.max_memory_gib), self._context(options)
        if self._config.card.block_causal and device != HOST:  # It serves nothing without a cache.
            return self._need(options, split, device, _LEAST_CACHE) - split.footprints[device].weights, room.planned
        if options.max_memory_gib:
            return self._pass(options, split, device, context), room.most
        if device == HOST:
            return 0, room.most
        return self._pass(options, split, device, min(context, _SHORT_REQUEST)) - LOGITS_AND_CRITIC, room.most

    def advice(self, options: EngineOptions, devices: Sequence[torch.device]) -> str:
        fitting: list[dict[str, Any]] = []
        for change in sorted(self._changes(options, devices), key=len):
            is_new = not any(all(change.get(name) == value for name, value in each.items()) for each in fitting)
            if is_new and len(fitting) < _MOST_ADVICE and self._fits(options.model_copy(update=change), devices):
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
            choices += [[{"quantization": name} for name in smaller], list(self._places(options, devices))]
        unchanged: dict[str, Any] = {}
        for parts in itertools.product(*([unchanged, *each] for each in reversed(choices))):
            if change := {name: value for part in parts for name, value in part.items()}:
                yield change

    def _places(self, options: EngineOptions, devices: Sequence[torch.device]) -> Iterator[dict[str, Any]]:
        if self._home == HOST:
            return
        named = tuple(str(device) for device in devices if device != HOST)
        others = tuple(name for index in range(torch.cuda.device_count()) if (name := f"cuda:{index}") not in named)
        if others and not options.device:
            yield {"devices": (named + others)[: self._model_config.n_layers]}
        yield from ({"offload": each} for each in (["cache"], ["weights"], ["weights", "cache"]))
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
        own, one_pass = split.footprints[device], self._pass(options, split, device, self._context(options))
        return own.weights + one_pass + cached_tokens * own.cache_per_token

    def _pass(self, options: EngineOptions, split: Split, device: torch.device, context: int) -> int:
        graphs = self._home != HOST and len(split.shares) == 1 and not options.offload and options.kernels != "torch"
        tokens = options.max_batch_tokens or BATCH_TOKENS[-1 if graphs else 0]
        return pass_bytes(split.footprints[device], self._config.card, context, tokens, graphs)

    def _context(self, options: EngineOptions) -> int:
        return options.max_model_len or self._config.context

    def _room(self, device: torch.device, limit_gib: float | None) -> Room:
        try:
            return room_on(device, self._home, limit_gib)
        except RuntimeError:  # A GPU that is too full for a context, or that another process has to itself.
            return Room(0, 0)


def _flag(name: str, value: Any) -> str:
    return f"--{name} " + (
        ("," if name == "devices" else " ").join(value) if isinstance(value, list | tuple) else str(value)
    )
