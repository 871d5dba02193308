"""The sets of tokens that rows are restricted to, in a table at a fixed address, so that graphs can read it."""

import numpy as np
import torch

from acdir_server.decoding.rows import LogitRows


class TokenMasks:
    def __init__(self, device: torch.device, vocab_size: int, sequences: int) -> None:
        """One row of bits for each sequence. Row 0 is unused, since 0 stands for no restriction."""
        shape = (1 + sequences, -(-vocab_size // 32))
        self._host = torch.empty(shape, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.table = self._host.to(device)

    def send(self, rows: LogitRows) -> np.ndarray:
        """Fill the table, and return each row's place in it. The last pass must have ended by now."""
        places, used = np.zeros(len(rows.owner), np.int32), 0
        for owner, query in enumerate(rows.queries):
            if query.allowed is not None:
                used += 1
                self._host.numpy()[used] = query.allowed[: self._host.shape[1]]
                own = slice(rows.starts[owner], rows.stops[owner])
                inside = (rows.position[own] >= query.restricted.start) & (rows.position[own] < query.restricted.stop)
                inside[len(inside) - query.unrestricted_rows :] = False
                places[own] = used * (inside & rows.writes[own])
        if used and self.table is not self._host:
            self.table[: used + 1].copy_(self._host[: used + 1], non_blocking=True)
        return places
