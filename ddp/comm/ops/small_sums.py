"""Allreduces so small that each rank takes all the values, and reduces them in rank order.

The order is the same with and without the compiled loops, so a job may change from one to the
other, as a resumed one does, and get the same bits.
"""

import numpy as np
import torch
from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp.comm.paths.transfers import OPERATORS, type_name

# In the order of c/board.c.
TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
OPS = ("sum", "mean", "prod", "min", "max")
_ALL_RANKS_BYTES = 64 << 10


def most_bytes(group: Group) -> int:
    return (
        _ALL_RANKS_BYTES // group.size
        if len(group.hosts) == 1
        else len(group.mpi_exchange.outgoing)
    )


class SmallSum:
    """The `InlineValues` over MPI. Values that do not fit on a card follow in an allgather."""

    def __init__(self, group: Group, op: str, dtype: torch.dtype, size: int) -> None:
        meeting, kind = group.mpi_exchange, np.dtype(type_name(dtype))
        self._mpi, self._size, self._ranks = group.mpi, size, group.size
        self._combine, self._is_mean = OPERATORS[op].numpy, op == "mean"
        self._fits = size <= len(meeting.outgoing)
        if self._fits:
            mine = np.frombuffer(meeting.outgoing[:size], kind)
            rows = [np.frombuffer(values[:size], kind) for values in meeting.incoming]
        else:
            self._rows = np.empty((group.size, size // kind.itemsize), kind)
            mine, rows = self._rows[group.rank], list(self._rows)
        self._total, *self._others = rows
        self._mine, self._result = MPI.buffer(mine), MPI.buffer(self._total)

    def offer(self, address: int) -> None:
        self._mine[:] = MPI.buffer.fromaddress(address, self._size)

    def reduce(self, address: int) -> None:
        if not self._fits:
            self._mpi.Allgather(MPI.IN_PLACE, [self._rows, MPI.BYTE])
        with np.errstate(all="ignore"):
            total = self._total
            for other in self._others:
                self._combine(total, other, out=total)
            if self._is_mean:
                total /= self._ranks
        MPI.buffer.fromaddress(address, self._size)[:] = self._result
