"""Describes a collective by the arguments on which MPI requires all ranks to agree.

Each function here takes the communicator's size and then the call's own arguments. It returns a
key that is quick to build; `spell_out` turns a new key into text.
"""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

from ddp_watchdog.model.evidence import comparable_op, takes_raw_bytes
from ddp_watchdog.recorders.mpi.digests import call_digest

# The size in bytes, the type, the operator's handle and the root. Each is None where MPI does not
# require the ranks to agree on it.
Key = tuple[int | None, Any, int | None, Any]

_SEQUENCES = (list, tuple)
_IN_PLACE = MPI.IN_PLACE
_OPERATORS = {
    op.handle: name.lower() for name, op in vars(MPI).items() if isinstance(op, MPI.Op) and op
}
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
NOTHING: Key = (None, None, None, None)


def _measure(spec: Any, blocks: int = 1) -> tuple[int, Any]:
    """Return the size in bytes and the type of one of a buffer's `blocks` equal parts.

    `spec` is as mpi4py takes it: a buffer, or a list of a buffer with a count, a datatype or both.
    """
    listed = isinstance(spec, _SEQUENCES)
    if not listed and hasattr(spec, "dtype"):
        return spec.nbytes // blocks, spec.dtype
    buffer, *details = spec if listed else (spec,)
    count = datatype = None
    for detail in details:
        if isinstance(detail, MPI.Datatype):
            datatype = detail
        elif isinstance(detail, str):
            datatype = MPI.Datatype.fromcode(detail)
        elif count is None:
            count = detail.__index__()
        else:
            raise ValueError("a displacement")
    if datatype is None:
        if hasattr(buffer, "dtype"):
            return (
                buffer.nbytes // blocks if count is None else count * buffer.itemsize,
                buffer.dtype,
            )
        datatype = MPI.Datatype.fromcode(memoryview(buffer).format)
    if count is None:
        size = buffer.nbytes if hasattr(buffer, "nbytes") else memoryview(buffer).nbytes
        count = size // datatype.extent // blocks
    return count * datatype.size, datatype.typestr


def _allreduce(size: int, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, info: Any = None) -> Key:
    count, dtype = _measure(recvbuf if sendbuf is _IN_PLACE or sendbuf is None else sendbuf)
    return count, dtype, op.handle, None


def _reduce(
    size: int, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, root: int = 0, info: Any = None
) -> Key:
    count, dtype, operator, _ = _allreduce(size, sendbuf, recvbuf, op)
    return count, dtype, operator, root


def _bcast(size: int, buf: Any, root: int = 0, info: Any = None) -> Key:
    return *_measure(buf), None, root


def _gather(size: int, sendbuf: Any, recvbuf: Any, root: int = 0, info: Any = None) -> Key:
    in_place = sendbuf is _IN_PLACE or sendbuf is None
    count, _ = _measure(recvbuf, size) if in_place else _measure(sendbuf)
    return count, None, None, root


def _scatter(size: int, sendbuf: Any, recvbuf: Any, root: int = 0, info: Any = None) -> Key:
    return _gather(size, recvbuf, sendbuf, root)


def _allgather(size: int, sendbuf: Any, recvbuf: Any, info: Any = None) -> Key:
    count, _, _, _ = _gather(size, sendbuf, recvbuf)
    return count, None, None, None


def _alltoall(size: int, sendbuf: Any, recvbuf: Any, info: Any = None) -> Key:
    count, _ = _measure(recvbuf, size)
    return count, None, None, None


def _root_only(size: int, sendbuf: Any, recvbuf: Any, root: int = 0, info: Any = None) -> Key:
    return None, None, None, root


def _reduce_scatter(
    size: int,
    sendbuf: Any,
    recvbuf: Any,
    recvcounts: Any = None,
    op: Any = MPI.SUM,
    info: Any = None,
) -> Key:
    return _allreduce(size, sendbuf, recvbuf, op)


def _reduce_scatter_block(
    size: int, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, info: Any = None
) -> Key:
    in_place = sendbuf is _IN_PLACE or sendbuf is None
    return *_measure(recvbuf, size if in_place else 1), op.handle, None


def _object_bcast(size: int, obj: Any, root: int = 0) -> Key:
    return None, None, None, root


def _object_root(size: int, sendobj: Any, root: int = 0) -> Key:
    return None, None, None, root


def _object_reduce(size: int, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Key:
    return None, None, op.handle, root


def _object_allreduce(size: int, sendobj: Any, op: Any = MPI.SUM) -> Key:
    return None, None, op.handle, None


def nothing(*args: Any, **kwargs: Any) -> Key:
    """Describe a call whose arguments may all differ between ranks."""
    return NOTHING


# Each has a non-blocking and a persistent form too.
BUFFER_COLLECTIVES: dict[str, Callable[..., Key]] = {
    "Barrier": nothing,
    "Bcast": _bcast,
    "Gather": _gather,
    "Gatherv": _root_only,
    "Scatter": _scatter,
    "Scatterv": _root_only,
    "Allgather": _allgather,
    "Allgatherv": nothing,
    "Alltoall": _alltoall,
    "Alltoallv": nothing,
    "Alltoallw": nothing,
    "Reduce": _reduce,
    "Allreduce": _allreduce,
    "Reduce_scatter_block": _reduce_scatter_block,
    "Reduce_scatter": _reduce_scatter,
    "Scan": _allreduce,
    "Exscan": _allreduce,
    **{f"Neighbor_all{name}": nothing for name in ("gather", "gatherv")},
    **{f"Neighbor_alltoall{suffix}": nothing for suffix in ("", "v", "w")},
}

OBJECT_COLLECTIVES: dict[str, Callable[..., Key]] = {
    "barrier": nothing,
    "bcast": _object_bcast,
    "gather": _object_root,
    "scatter": _object_root,
    "allgather": nothing,
    "alltoall": nothing,
    "reduce": _object_reduce,
    "allreduce": _object_allreduce,
    "scan": _object_allreduce,
    "exscan": _object_allreduce,
    "neighbor_allgather": nothing,
    "neighbor_alltoall": nothing,
}
# `barrier` is spelled like the others, but sends no object.
PICKLED_COLLECTIVES = OBJECT_COLLECTIVES.keys() - {"barrier"}
# The methods for which the stack is searched for the user's line. That is too slow for the quick
# calls on buffers.
WORTH_A_SEARCH = {*OBJECT_COLLECTIVES, "Barrier"}


def spell_out(op: str, key: Key, pickled: bool) -> tuple[str, int]:
    """Return a call's arguments as text, such as "sum of 8 float32", and the call's digest.

    Raises if a part of the key cannot be compared between processes.
    """
    size, dtype, operator, root = key
    operation = "" if operator is None else _OPERATORS.get(operator, "own op")
    words = [f"{operation} of"] if operation else []
    name = "bytes"
    raw = False
    if pickled:
        name = "objects"
        words.append(name)
    elif size is not None:
        itemsize = 1
        if dtype is not None:
            if named := _type_name(dtype) if size or operation else None:
                name, itemsize = named
            raw = name == "bytes" and takes_raw_bytes(operation)
            if not (named or raw):
                raise ValueError(dtype)
        words.append(f"{size // itemsize:,} {name}")
    size, root = (-1 if number is None else number.__index__() for number in (size, root))
    if root != -1:
        words.append(f"root {root}")
    return " ".join(words), call_digest(f"{comparable_op(op)} {operation} {size} {root}", name, raw)


def _type_name(dtype: Any) -> tuple[str, int] | None:
    """Return a type's name and item size, or None if it is not a plain number.

    A NumPy dtype, a PyTorch dtype and the type string of an MPI datatype all get the same name.
    """
    if isinstance(dtype, str):
        itemsize = int(dtype[1:] or 0)
        name = f"{_KINDS.get(dtype[:1], '')}{8 * itemsize}"
    else:
        itemsize = dtype.itemsize
        name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    if itemsize == 1:
        return "bytes", 1
    return (name, itemsize) if name.rstrip("0123456789") in _KINDS.values() else None
