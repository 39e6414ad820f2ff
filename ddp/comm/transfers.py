"""Moves contiguous tensors with plain MPI. Callers have made the roll call."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from mpi4py import MPI

from ddp.comm import pairwise
from ddp.comm.pairwise import buffer

# Before MPI 4 a count must fit in 31 bits. Pieces also bound MPI's scratch memory and ours.
_PIECE_BYTES = 1 << 26


class Operator(NamedTuple):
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


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allreduce(comm: MPI.Intracomm, tensor: torch.Tensor, op: str) -> None:
    if tensor.nbytes > _PIECE_BYTES:
        for piece in _pieces(tensor):
            allreduce(comm, piece, op)
    elif mpi_type := _MPI_TYPES.get(tensor.dtype):
        if pairwise.beats_mpi(comm, tensor):
            pairwise.allreduce(comm, tensor, OPERATORS[op].torch)
        else:
            comm.Allreduce(MPI.IN_PLACE, (buffer(tensor), mpi_type), OPERATORS[op].mpi)
        if op == "mean":
            tensor.div_(comm.Get_size())
    else:
        wide = tensor.to(WIDER[tensor.dtype])
        allreduce(comm, wide, op)
        tensor.copy_(wide)


def alltoall(comm: MPI.Intracomm, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
    """Each has a row for each rank."""
    if not pairwise.beats_mpi(comm, outgoing):
        return comm.Alltoall([buffer(outgoing), MPI.BYTE], [buffer(incoming), MPI.BYTE])
    pairwise.alltoall(comm, outgoing, incoming)


def fold_rows(rows: torch.Tensor, op: str) -> torch.Tensor:
    """Reduce along the first dimension. The result has the wide type, and may be the first row."""
    wide_type = WIDER.get(rows.dtype, rows.dtype)
    total = rows[0].to(wide_type)
    for row in rows[1:]:
        OPERATORS[op].torch(total, row.to(wide_type), out=total)
    return total.div_(len(rows)) if op == "mean" else total


def broadcast(comm: MPI.Intracomm, flat: torch.Tensor, root: int) -> None:
    for piece in _pieces(flat):
        comm.Bcast([buffer(piece), MPI.BYTE], root)


def gather_in_place(comm: MPI.Intracomm, flat: torch.Tensor, bounds: list[int]) -> None:
    """Give every rank all of `flat`, of which rank r holds `bounds[r]:bounds[r + 1]`."""
    if pairwise.beats_mpi(comm, flat):
        return pairwise.allgather(comm, [flat[a:b] for a, b in itertools.pairwise(bounds)])
    step = _PIECE_BYTES // flat.itemsize
    for start in range(0, flat.numel(), step):
        piece = flat[start : start + step]
        edges = [min(max(bound - start, 0), len(piece)) * flat.itemsize for bound in bounds]
        counts = [high - low for low, high in itertools.pairwise(edges)]
        comm.Allgatherv(MPI.IN_PLACE, [buffer(piece), counts, edges[:-1], MPI.BYTE])


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.nbytes <= _PIECE_BYTES:
        return (tensor,)
    return tuple(tensor.view(-1).split(_PIECE_BYTES // tensor.itemsize))
