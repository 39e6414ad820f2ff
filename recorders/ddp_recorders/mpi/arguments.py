"""Describes a collective by the arguments on which MPI requires all ranks to agree.

Each function here takes the communicator's size and then the call's own arguments. It returns a
key that is quick to build; `spell_out` turns a new key into text.
"""

from collections.abc import Callable
from typing import Any

from mpi4py import MPI

# bytes, type, operator's handle, root; each None if it need not agree
Key = tuple[int | None, Any, int | None, Any]

_SEQUENCES = (list, tuple)
_IN_PLACE = MPI.IN_PLACE
_OPERATORS = {
    op.handle: name.lower() for name, op in vars(MPI).items() if isinstance(op, MPI.Op) and op
}
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_NOTHING: Key = (None, None, None, None)


def _measure(spec: Any, blocks: int = 1) -> tuple[int, Any]:
    """The bytes in one block of a buffer specification, and their type."""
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
    return *_allreduce(size, sendbuf, recvbuf, op)[:3], root


def _bcast(size: int, buf: Any, root: int = 0, info: Any = None) -> Key:
    return _measure(buf)[0], None, None, root


def _gather(size: int, sendbuf: Any, recvbuf: Any, root: int = 0, info: Any = None) -> Key:
    in_place = sendbuf is _IN_PLACE or sendbuf is None
    return (_measure(recvbuf, size) if in_place else _measure(sendbuf))[0], None, None, root


def _scatter(size: int, sendbuf: Any, recvbuf: Any, root: int = 0, info: Any = None) -> Key:
    return _gather(size, recvbuf, sendbuf, root)


def _allgather(size: int, sendbuf: Any, recvbuf: Any, info: Any = None) -> Key:
    return _gather(size, sendbuf, recvbuf)[0], None, None, None


def _alltoall(size: int, sendbuf: Any, recvbuf: Any, info: Any = None) -> Key:
    return _measure(recvbuf, size)[0], None, None, None


def _root_of_two(size: int, sendbuf: Any, recvbuf: Any, root: int = 0, info: Any = None) -> Key:
    return None, None, None, root


def _operator_of_two(
    size: int, sendbuf: Any, recvbuf: Any, op: Any = MPI.SUM, info: Any = None
) -> Key:
    return None, None, op.handle, None


def _object_bcast(size: int, obj: Any, root: int = 0) -> Key:
    return None, None, None, root


def _object_root(size: int, sendobj: Any, root: int = 0) -> Key:
    return None, None, None, root


def _object_reduce(size: int, sendobj: Any, op: Any = MPI.SUM, root: int = 0) -> Key:
    return None, None, op.handle, root


def _object_allreduce(size: int, sendobj: Any, op: Any = MPI.SUM) -> Key:
    return None, None, op.handle, None


def nothing(*args: Any, **kwargs: Any) -> Key:
    return _NOTHING


# Each has a non-blocking and a persistent form too.
BUFFER_COLLECTIVES: dict[str, Callable[..., Key]] = {
    "Barrier": nothing,
    "Bcast": _bcast,
    "Gather": _gather,
    "Gatherv": _root_of_two,
    "Scatter": _scatter,
    "Scatterv": _root_of_two,
    "Allgather": _allgather,
    "Allgatherv": nothing,
    "Alltoall": _alltoall,
    "Alltoallv": nothing,
    "Alltoallw": nothing,
    "Reduce": _reduce,
    "Allreduce": _allreduce,
    "Reduce_scatter_block": _operator_of_two,
    "Reduce_scatter": nothing,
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


def spell_out(key: Key, pickled: bool) -> str:
    """Raises if the key has a part that cannot be compared between processes."""
    size, dtype, operator, root = key
    words = [] if operator is None else [f"{_OPERATORS.get(operator, 'own op')} of"]
    if pickled:
        words.append("objects")
    elif size is not None:
        name, itemsize = ("bytes", 1) if dtype is None else _type_name(dtype)
        words.append(f"{size // itemsize:,} {name}")
    elif words:
        words.append("blocks")
    return " ".join(words if root is None else [*words, f"root {root.__index__()}"])


def _type_name(dtype: Any) -> tuple[str, int]:
    """One name for a NumPy or PyTorch dtype, and for the type string of an MPI datatype."""
    if isinstance(dtype, str):
        itemsize = int(dtype[1:])
        return ("bytes", 1) if itemsize == 1 else (f"{_KINDS[dtype[0]]}{8 * itemsize}", itemsize)
    if dtype.itemsize == 1:
        return "bytes", 1
    name = getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")
    if name.rstrip("0123456789") not in _KINDS.values():
        raise ValueError(name)
    return name, dtype.itemsize
