"""Moves flat, contiguous tensors with plain MPI. Callers have made the roll call."""

import itertools

import torch
from mpi4py import MPI

# Before MPI 4 a count must fit in 31 bits. Pieces also bound MPI's scratch memory and ours.
_PIECE_BYTES = 1 << 26

OPERATORS = {"sum": MPI.SUM, "mean": MPI.SUM, "prod": MPI.PROD, "min": MPI.MIN, "max": MPI.MAX}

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
}
REDUCIBLE = _MPI_TYPES.keys() | WIDER.keys()


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allreduce(comm: MPI.Intracomm, flat: torch.Tensor, op: str) -> None:
    wide_type = WIDER.get(flat.dtype, flat.dtype)
    for piece in (flat,) if flat.nbytes <= _PIECE_BYTES else _pieces(flat):
        wide = piece.to(wide_type)
        comm.Allreduce(MPI.IN_PLACE, [_buffer(wide), _MPI_TYPES[wide_type]], OPERATORS[op])
        if op == "mean":
            wide.div_(comm.Get_size())
        if wide is not piece:
            piece.copy_(wide)


def broadcast(comm: MPI.Intracomm, flat: torch.Tensor, root: int) -> None:
    for piece in _pieces(flat):
        comm.Bcast([_buffer(piece), MPI.BYTE], root)


def gather_in_place(comm: MPI.Intracomm, flat: torch.Tensor, bounds: list[int]) -> None:
    """Give every rank all of `flat`, of which rank r holds `bounds[r]:bounds[r + 1]`."""
    step = _PIECE_BYTES // flat.itemsize
    for start in range(0, flat.numel(), step):
        piece = flat[start : start + step]
        edges = [min(max(bound - start, 0), len(piece)) * flat.itemsize for bound in bounds]
        counts = [high - low for low, high in itertools.pairwise(edges)]
        comm.Allgatherv(MPI.IN_PLACE, [_buffer(piece), counts, edges[:-1], MPI.BYTE])


def _pieces(flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(flat.split(_PIECE_BYTES // flat.itemsize))


def _buffer(flat: torch.Tensor) -> MPI.buffer:
    return MPI.buffer.fromaddress(flat.data_ptr(), flat.nbytes)
