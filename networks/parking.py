"""Frees the memory behind tensors, and later restores it. Views and tied weights stay valid, at new addresses."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, UntypedStorage, nn


def module_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, the buffers and the tensors that are plain attributes, by name."""
    plain = {
        f"{prefix}.{name}": value
        for prefix, module in network.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    return dict(network.named_parameters()) | dict(network.named_buffers()) | plain


class Parking:
    """Nothing may read or write a tensor between `free` and `restoring`."""

    def __init__(self) -> None:
        self._sizes: dict[UntypedStorage, int] = {}  # Of the freed storages, in bytes.
        self._copies: dict[UntypedStorage, UntypedStorage] = {}

    def bytes_to_keep(self, tensors: Iterable[Tensor], dropped: Iterable[Tensor]) -> int:
        return sum(storage.nbytes() for storage in _storages(tensors) - _storages(dropped))

    def copy_to_host(self, tensors: Iterable[Tensor], dropped: Iterable[Tensor]) -> None:
        """Save the contents of `tensors`, except those that share memory with `dropped`."""
        kept = _storages(tensors) - _storages(dropped) - self._sizes.keys()
        self._copies |= {storage: UntypedStorage(storage.nbytes(), device="cpu").copy_(storage) for storage in kept}

    def free(self, tensors: Iterable[Tensor], dropped: Iterable[Tensor]) -> None:
        """Free both, after `copy_to_host`. The contents of `dropped` will be arbitrary."""
        lost = _storages(dropped)
        self._copies = {storage: copy for storage, copy in self._copies.items() if storage not in lost}
        for storage in (_storages(tensors) | lost) - self._sizes.keys():
            self._sizes[storage] = storage.nbytes()
            storage.resize_(0)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Restore the memory. If that or the block fails, free it again and keep the saved contents."""
        try:
            for storage, size in self._sizes.items():
                storage.resize_(size)
                if storage in self._copies:
                    storage.copy_(self._copies[storage])
            yield
        except BaseException:
            for storage in self._sizes:
                storage.resize_(0)
            raise
        self._sizes, self._copies = {}, {}


def _storages(tensors: Iterable[Tensor]) -> set[UntypedStorage]:
    """Return the storages that torch's allocators own. Mapped files and pinned embeddings cannot be resized."""
    return {storage for tensor in tensors if (storage := tensor.untyped_storage()).resizable()}
