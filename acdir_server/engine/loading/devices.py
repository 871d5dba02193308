"""Chooses the device, dtype and kernels, and rejects options that the machine does not support."""

import gc
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext

import torch

from acdir_server.errors import UsageError
from acdir_server.networks.kernels.onednn import OneDnnKernels
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.networks.layers.fp8 import Fp8Linear, Fp8Weights
from acdir_server.networks.layers.integer import IntegerLinear
from acdir_server.networks.layers.linear import LinearMethod
from acdir_server.networks.loader.checkpoint import first_line
from acdir_server.networks.loader.trial import try_kernels, try_linear
from acdir_server.networks.transformer_config import TransformerConfig
from acdir_server.options import EngineOptions

log = logging.getLogger(__name__)

LINEAR_METHODS = {"none": LinearMethod(), "fp8": Fp8Linear(), "int8": IntegerLinear(8), "int4": IntegerLinear(4)}


def choose_devices(options: EngineOptions) -> list[torch.device]:
    """Return the devices, GPUs first. The first device holds the head and the critic, and becomes the current GPU."""
    if not options.devices:
        return [choose_device(options.device)]
    devices = [choose_device(name, "--devices") for name in options.devices]
    devices.sort(key=lambda device: device.type == "cpu")
    return [choose_device(str(devices[0])), *devices[1:]]


def choose_device(name: str | None, flag: str = "--device") -> torch.device:
    """Return the named or best available device. A GPU also becomes the calling thread's current device."""
    if name in (None, "", "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and (reason := _why_no_gpu()):
            log.warning("Running on the CPU. %s", reason)
    try:
        device = torch.device(str(name))
    except RuntimeError as error:
        raise UsageError(f"{flag} {name} is no device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise UsageError(f"{flag} {name} is not supported. Use cpu, cuda or cuda:N.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"{flag} {name} is not there: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            + (_why_no_gpu() or "Use --device cpu, or check the driver and CUDA_VISIBLE_DEVICES.")
        )
    torch.cuda.set_device(device.index or 0)
    return torch.device("cuda", device.index or 0)


def _why_no_gpu() -> str | None:
    """Return the cause and remedy if NVIDIA's driver is installed but torch cannot use it, else None."""
    if (
        torch.cuda.is_available()
        or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        or not shutil.which("nvidia-smi")
    ):
        return None
    remedy = "install the torch for the CUDA version that nvidia-smi shows (pytorch.org has the command)"
    if torch.version.cuda is None:
        return f"This machine has an NVIDIA driver, but torch {torch.__version__} is built without CUDA: {remedy}."
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return (
            f"Torch {torch.__version__} is built for CUDA {torch.version.cuda}, and cannot use the NVIDIA driver "
            f"({first_line(error)}). Update the driver, or {remedy}."
        )
    return None


def device_of_rank(asked: str | None, local_rank: int | None, devices: Sequence[str] = ()) -> str | None:
    """Return a rank's device: the named one, else the machine's GPUs round-robin. `devices` is `--devices`."""
    if local_rank and any(name != "cpu" for name in devices):
        raise UsageError(
            "With --devices, all ranks of a machine would share those GPUs. Start one rank on each machine."
        )
    if devices or local_rank is None or asked not in (None, "", "auto", "cuda") or not torch.cuda.is_available():
        return asked
    return f"cuda:{local_rank % torch.cuda.device_count()}"


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    return getattr(torch, name or ("bfloat16" if device.type == "cuda" else "float32"))


def choose_kernels(
    options: EngineOptions,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int | None,
    config: TransformerConfig | None = None,
) -> PlainKernels:
    """Return kernels, tested on a layer of `config` if given. `head_size` is None for an actor's own attention."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return _kernels(options, device, dtype, head_size, config)


def _kernels(
    options: EngineOptions,
    device: torch.device,
    dtype: torch.dtype,
    head_size: int | None,
    config: TransformerConfig | None,
) -> PlainKernels:
    has_fp8_experts = options.quantization == "fp8" and config is not None and config.experts is not None
    method = Fp8Linear() if has_fp8_experts else _linear_method(options, device, dtype)
    plain_method = Fp8Weights() if has_fp8_experts else method  # One FP8 matmul for each expert would gain nothing.
    if options.kernels == "torch":
        return PlainKernels(plain_method)
    obstacle = _triton_obstacle(device, head_size, config) or (has_fp8_experts and _fp8_obstacle(device, dtype))
    if not obstacle:
        try:
            return _load_and_test_triton(method, config, device, dtype)
        except Exception as error:  # A missing Triton, no C compiler or too little shared memory: the types differ.
            log.debug("Triton failed.", exc_info=error)
            obstacle = f"Triton does not work ({first_line(error)})"
    beside_gpu = device.type == "cpu" and any(name != "cpu" for name in options.devices)
    if options.kernels == "triton" and not beside_gpu:
        raise UsageError(f"--kernels triton cannot run here: {obstacle}. Leave the flag out.")
    if device.type == "cuda":
        log.warning("Serving with plain PyTorch, which is slower: %s.", obstacle)
    if device.type == "cpu" and dtype == torch.float32 and OneDnnKernels.available():
        return OneDnnKernels(plain_method)
    return PlainKernels(plain_method)


def _linear_method(options: EngineOptions, device: torch.device, dtype: torch.dtype) -> LinearMethod | None:
    """Return the linear method for `--quantization`, or None for the kernels' default."""
    if options.quantization != "fp8":
        return None if options.quantization == "none" else LINEAR_METHODS[options.quantization]
    if obstacle := _fp8_obstacle(device, dtype):
        raise UsageError(f"--quantization fp8 needs bfloat16 and a GPU with FP8, but {obstacle}. Use int8 instead.")
    return Fp8Linear()


def _fp8_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "a CPU has no FP8"
    if dtype != torch.bfloat16:
        return f"the dtype is {dtype}"
    try:
        try_linear(PlainKernels(Fp8Linear()), device, dtype)
    except (RuntimeError, ValueError) as error:  # FP8 support per GPU varies between torch releases.
        card = torch.cuda.get_device_name(device)
        return f"a trial FP8 product failed on {card} with torch {torch.__version__} ({first_line(error)})"
    return None


def _triton_obstacle(device: torch.device, head_size: int | None, config: TransformerConfig | None) -> str | None:
    if device.type != "cuda":
        return "the device is a CPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere"
    if head_size not in (None, 16, 32, 64, 128, 256, 512):
        return f"the kernels do not take heads of size {head_size}"
    if config and config.rotary_size.bit_count() > 1:
        return f"the kernels do not rotate {config.rotary_size} elements of a head"
    if config and config.experts and config.experts.count.bit_count() > 1:
        return f"the kernels do not take {config.experts.count} experts"
    return None


def _load_and_test_triton(
    method: LinearMethod | None, config: TransformerConfig | None, device: torch.device, dtype: torch.dtype
) -> PlainKernels:
    from acdir_server.networks.kernels.fused import FusedKernels

    kernels = FusedKernels(method)
    if config:
        try_kernels(kernels, config, device, dtype)
    else:
        kernels.swiglu(torch.zeros(1, 32, device=device))
    return kernels


def free_unused_memory() -> None:
    """Collect unreachable tensors, and return the GPU allocator's unused blocks to the driver."""
    gc.collect()
    torch.cuda.empty_cache()
