"""Bitmasks of the tokens that a grammar allows, in a table at a fixed address so that CUDA graphs can read it."""

import numpy as np
import torch

from acdir_server.decoding.rows import LogitRows


class TokenMasks:
    def __init__(self, device: torch.device, vocab_size: int, sequences: int) -> None:
        """Allocate one bitmask per sequence. Row 0 is unused, since index 0 means unrestricted."""
        shape = (1 + sequences, -(-vocab_size // 32))
        self._host = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.table = self._host.to(device)

    def send(self, rows: LogitRows) -> np.ndarray:
        """Upload the bitmasks, and return each row's index in the table. The previous pass must have finished."""
        indices, used = np.zeros(len(rows.owner), np.int32), 0
        for owner, wanted in enumerate(rows.requests):
            if wanted.allowed is not None:
                used += 1
                self._host.numpy()[used] = wanted.allowed[: self._host.shape[1]]
                own = slice(rows.starts[owner], rows.stops[owner])
                inside = (rows.position[own] >= wanted.restricted.start) & (rows.position[own] < wanted.restricted.stop)
                inside[len(inside) - wanted.is_probed :] = False
                indices[own] = used * (inside & rows.writes[own])
        if used and self.table is not self._host:
            self.table[: used + 1].copy_(self._host[: used + 1], non_blocking=True)
        return indices
