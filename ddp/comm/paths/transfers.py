"""The ways that contiguous tensors move between ranks, and the one over plain MPI."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from mpi4py import MPI

from ddp.comm.paths import gpus
from ddp.comm.paths.one_thread import on_one_thread

# Before MPI 4 a count must fit in 31 bits. Pieces also bound MPI's scratch memory and ours.
_PIECE_BYTES = 1 << 26

ByPeer = Mapping[int, torch.Tensor]


class Operator(NamedTuple):
    """One reduction, as MPI, NumPy and torch each name it."""

    mpi: MPI.Op
    numpy: np.ufunc
    torch: Callable[..., object]


_SUM = Operator(MPI.SUM, np.add, torch.add)
OPERATORS = {
    "sum": _SUM,
    "mean": _SUM,
    "prod": Operator(MPI.PROD, np.multiply, torch.mul),
    "min": Operator(MPI.MIN, np.minimum, torch.minimum),
    "max": Operator(MPI.MAX, np.maximum, torch.maximum),
    "and": Operator(MPI.BAND, np.bitwise_and, torch.bitwise_and),
    "or": Operator(MPI.BOR, np.bitwise_or, torch.bitwise_or),
    "xor": Operator(MPI.BXOR, np.bitwise_xor, torch.bitwise_xor),
}

_MPI_TYPES = {
    torch.float32: MPI.FLOAT,
    torch.float64: MPI.DOUBLE,
    torch.int32: MPI.INT32_T,
    torch.int64: MPI.INT64_T,
    torch.complex64: MPI.C_FLOAT_COMPLEX,
    torch.complex128: MPI.C_DOUBLE_COMPLEX,
}
# MPI has no dependable 16-bit floats, and its vector code saturates narrow integers.
WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.bool: torch.int32,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int64,
    torch.uint32: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}
REDUCIBLE = _MPI_TYPES.keys() | WIDER.keys()


@functools.cache
def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def numpy_type(dtype: torch.dtype) -> "np.dtype[Any]":
    return np.dtype(type_name(dtype))


def fold_rows(rows: torch.Tensor, op: str) -> torch.Tensor:
    """Reduce along the first dimension, in the `WIDER` dtype. The first row may be overwritten."""
    wide_type = WIDER.get(rows.dtype, rows.dtype)
    total = rows[0].to(wide_type)
    for row in rows[1:]:
        OPERATORS[op].torch(total, row.to(wide_type), out=total)
    return total.div_(len(rows)) if op == "mean" else total


def buffer(tensor: torch.Tensor) -> MPI.buffer:
    """View a contiguous tensor's memory as a buffer for MPI."""
    if not tensor.is_cpu:  # MPI knows nothing of streams, so the GPU must have finished with it
        gpus.settle(tensor)
    return MPI.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes)


def segments(memory: MPI.buffer, each: int) -> list[Any]:
    """Split the memory into messages of at most `each` bytes."""
    return [(memory[start : start + each], MPI.BYTE) for start in range(0, len(memory), each)]


class DataPath(Protocol):
    """Moves the data of a collective, in place, once the argument check has passed.

    When a method returns, this thread may use the result. On a GPU, that holds for the work that
    it queues on its current stream.
    """

    rank: int
    size: int

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor itself, or a copy in memory that this path can read."""

    def allreduce(self, tensor: torch.Tensor, op: str) -> None: ...

    def broadcast(self, flat: torch.Tensor, root: int) -> None: ...

    def allgather(self, flat: torch.Tensor, bounds: list[int]) -> None:
        """Give every rank all of `flat`, of which rank r holds `bounds[r]:bounds[r + 1]`."""

    def alltoall(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        """Send row r of `outgoing` to rank r, and receive row r of `incoming` from it."""


class MpiPath:
    """The `DataPath` of MPI's own collectives. It also carries messages between two ranks."""

    segment_bytes = 1 << 30  # before MPI 4 a count must fit in 31 bits

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()

    take = staticmethod(gpus.readable_by_mpi)

    @on_one_thread
    def allreduce(self, tensor: torch.Tensor, op: str) -> None:
        if tensor.nbytes > _PIECE_BYTES:
            for piece in _pieces(tensor):
                self.allreduce(piece, op)
        elif tensor.dtype in _MPI_TYPES:
            self._reduce(tensor, op)
        else:
            wide = tensor.to(WIDER[tensor.dtype])
            self.allreduce(wide, op)
            tensor.copy_(wide)

    def _reduce(self, tensor: torch.Tensor, op: str) -> None:
        message = buffer(tensor), _MPI_TYPES[tensor.dtype]
        self.comm.Allreduce(MPI.IN_PLACE, message, OPERATORS[op].mpi)
        if op == "mean":
            tensor.div_(self.size)

    def broadcast(self, flat: torch.Tensor, root: int) -> None:
        for piece in _pieces(flat):
            self.comm.Bcast([buffer(piece), MPI.BYTE], root)

    def allgather(self, flat: torch.Tensor, bounds: list[int]) -> None:
        step = _PIECE_BYTES // flat.itemsize
        for start in range(0, flat.numel(), step):
            piece = flat[start : start + step]
            # The bounds within this piece, in bytes.
            edges = [min(max(bound - start, 0), len(piece)) * flat.itemsize for bound in bounds]
            counts = [high - low for low, high in itertools.pairwise(edges)]
            self.comm.Allgatherv(MPI.IN_PLACE, [buffer(piece), counts, edges[:-1], MPI.BYTE])

    def alltoall(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        self.comm.Alltoall([buffer(outgoing), MPI.BYTE], [buffer(incoming), MPI.BYTE])

    def send(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> list[MPI.Request]:
        return [self.comm.Isend(segment, peer, tag) for segment in self._segments(tensor)]

    def receive(self, tensor: torch.Tensor, peer: int, tag: int = 0) -> list[MPI.Request]:
        return [self.comm.Irecv(segment, peer, tag) for segment in self._segments(tensor)]

    def _segments(self, tensor: torch.Tensor) -> list[Any]:
        return segments(buffer(tensor), self.segment_bytes)

    def swap(self, outgoing: ByPeer, incoming: ByPeer) -> None:
        """Send each `outgoing` tensor and fill each `incoming` one. A rank may be its own peer."""
        # Send first. MPI's handshake for a large message then passes before the peer's data fills
        # the link: see tcp_ring.py.
        requests = [r for peer, tensor in outgoing.items() for r in self.send(tensor, peer)]
        requests += [r for peer, tensor in incoming.items() for r in self.receive(tensor, peer)]
        MPI.Request.Waitall(requests)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.nbytes <= _PIECE_BYTES:
        return (tensor,)
    return tuple(tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize))
