"""Allreduces so small that each rank takes all the values, and reduces them in rank order.

The order is the same with and without the compiled loops, so a job may change from one to the
other, as a resumed one does, and get the same bits.
"""

import numpy as np
import torch
from mpi4py import MPI

from ddp.comm.core.group import Group
from ddp.comm.ops.allreduce_spec import AllreduceSpec
from ddp.comm.paths.transfers import OPERATORS, numpy_type

# In the order of the enums in c/shared_exchange.c.
TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
OPS = ("sum", "mean", "prod", "min", "max")
_ALL_RANKS_BYTES = 64 << 10  # the limit on one host, for all ranks' values together


def most_bytes(group: Group) -> int:
    """Return the size of the largest allreduce that counts as small."""
    if len(group.hosts) == 1:
        return _ALL_RANKS_BYTES // group.size
    return len(group.mpi_exchange.outgoing_values)


class SmallSum:
    """The `InlineValues` of a group that exchanges its headers over MPI.

    Values that do not fit in a slot follow the argument check, in an allgather.
    """

    def __init__(self, group: Group, spec: AllreduceSpec) -> None:
        self._size = size = spec.size
        self._mpi = group.mpi
        self._ranks = group.size
        self._combine = OPERATORS[spec.op].numpy
        self._is_mean = spec.op == "mean"
        exchange = group.mpi_exchange
        dtype = numpy_type(spec.dtype)
        self._fits_in_slot = size <= len(exchange.outgoing_values)
        if self._fits_in_slot:
            mine = np.frombuffer(exchange.outgoing_values[:size], dtype)
            rows = [np.frombuffer(values[:size], dtype) for values in exchange.incoming_values]
        else:
            self._rows = np.empty((group.size, size // dtype.itemsize), dtype)
            mine = self._rows[group.rank]
            rows = list(self._rows)
        self._total, *self._others = rows  # the result replaces our copy of rank 0's values
        self._mine = MPI.buffer(mine)
        self._result = MPI.buffer(self._total)

    def copy_in(self, address: int) -> None:
        self._mine[:] = MPI.buffer.fromaddress(address, self._size)

    def reduce(self, address: int) -> None:
        if not self._fits_in_slot:
            self._mpi.Allgather(MPI.IN_PLACE, [self._rows, MPI.BYTE])
        with np.errstate(all="ignore"):
            total = self._total
            for other in self._others:
                self._combine(total, other, out=total)
            if self._is_mean:
                total /= self._ranks
        MPI.buffer.fromaddress(address, self._size)[:] = self._result
