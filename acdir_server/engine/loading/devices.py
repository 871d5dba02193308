"""Choosing the device, the dtype and the kernels, and refusing what the machine cannot do."""

import logging

import torch

from acdir_server.errors import UsageError
from acdir_server.networks.kernels.onednn import OneDnnKernels
from acdir_server.networks.kernels.plain import PlainKernels
from acdir_server.options import EngineOptions

log = logging.getLogger(__name__)


def choose_device(name: str | None) -> torch.device:
    """A GPU also becomes the calling thread's current one."""
    if name in (None, "", "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(str(name))
    except RuntimeError as error:
        raise UsageError(f"--device {name} is no device. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise UsageError(f"--device {name} is not supported. Use cpu, cuda or cuda:N.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(
            f"--device {name} is not there: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices. "
            "Use --device cpu, or check the driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build."
        )
    torch.cuda.set_device(device.index or 0)
    return torch.device("cuda", device.index or 0)


def device_of_rank(asked: str | None, local_rank: int | None) -> str | None:
    """Unless one device is named, the ranks of a machine take its GPUs in turn."""
    if local_rank is None or asked not in (None, "", "auto", "cuda") or not torch.cuda.is_available():
        return asked
    return f"cuda:{local_rank % torch.cuda.device_count()}"


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    return getattr(torch, name or ("bfloat16" if device.type == "cuda" else "float32"))


def choose_kernels(
    options: EngineOptions, device: torch.device, dtype: torch.dtype, head_size: int | None
) -> PlainKernels:
    """`head_size` is None for an actor that brings its own attention."""
    obstacle = "--kernels torch was given" if options.kernels == "torch" else _triton_obstacle(device, head_size)
    if options.quantization == "fp8":
        if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
            obstacle = f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'a CPU'} has no FP8"
        elif dtype != torch.bfloat16:
            obstacle = f"the dtype is {dtype}"
        if obstacle:
            raise UsageError(
                f"--quantization fp8 needs Triton, bfloat16 and a GPU of compute capability 8.9 or more, but "
                f"{obstacle}. Leave the flag out."
            )
        from acdir_server.networks.kernels.fp8 import Fp8Kernels

        return Fp8Kernels()
    if not obstacle:
        from acdir_server.networks.kernels.fused import FusedKernels

        return FusedKernels()
    if options.kernels == "triton":
        raise UsageError(f"--kernels triton cannot run here: {obstacle}. Leave the flag out.")
    if options.kernels == "auto" and device.type == "cuda":
        log.warning("Serving with plain PyTorch, which is slower: %s.", obstacle)
    if options.kernels == "auto" and device.type == "cpu" and dtype == torch.float32 and OneDnnKernels.available():
        return OneDnnKernels()
    return PlainKernels()


def _triton_obstacle(device: torch.device, head_size: int | None) -> str | None:
    if device.type != "cuda":
        return "the device is a CPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the GPU is older than Ampere"
    if head_size not in (None, 16, 32, 64, 128):
        return f"the kernels do not take heads of size {head_size}"
    try:
        from acdir_server.networks.kernels.fused import FusedKernels

        FusedKernels().swiglu(torch.zeros(1, 32, device=device))
    except Exception as error:  # Not installed, no C compiler, an unwritable cache: each raises something else.
        return f"Triton does not work ({error})"
    return None
