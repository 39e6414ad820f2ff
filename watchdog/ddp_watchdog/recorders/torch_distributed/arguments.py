"""Describes each operator of c10d by the arguments on which all ranks must agree.

Each function takes the operator's own arguments. It returns a tensor that shows the device, and a
key that is quick to build. `spell_out` turns a new key into text.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_watchdog.model.evidence import UNKNOWN_ARGUMENTS

# The size in bytes, the dtype, the operator and the root. Each is None where the ranks need not
# agree on it.
Key = tuple[int | None, torch.dtype | None, int | None, int | None]
Described = tuple[Tensor, Key | None]  # the key is None if the ranks' arguments may differ

_OPERATORS = {op.value: name.lower() for name, op in dist.ReduceOp.RedOpType.__members__.items()}
# PREMUL_SUM matches a plain sum, since one rank may scale its part while another does not.
_OPERATORS[dist.ReduceOp.PREMUL_SUM.value] = "sum"
_CAN_READ_OPERATORS = torch.classes.c10d.ReduceOp()._has_method("op")  # an older torch cannot
_NOTHING: Key = (None, None, None, None)


def size_of(tensors: Sequence[Tensor]) -> int:
    size = 0
    for tensor in tensors:
        size += tensor.numel() * tensor.itemsize  # a sparse tensor has no `nbytes`
    return size


def _whole(tensors: Sequence[Tensor], op: Any = None, root: int | None = None) -> Described:
    """Describe a call by the total size of these tensors, and by the first one's dtype."""
    operator = op._get_method("op")() if op is not None and _CAN_READ_OPERATORS else None
    return tensors[0], (size_of(tensors), tensors[0].dtype, operator, root)


def _alltoall(
    output: Tensor, _: Tensor, group: Any, output_splits: Any, input_splits: Any, *rest: Any
) -> Described:
    return (output, None) if output_splits or input_splits else _whole([output])


# For each operator of c10d: MPI's name for it, and the function that describes its arguments.
COLLECTIVES: dict[str, tuple[str, Callable[..., Described]]] = {
    "allreduce_": ("allreduce", lambda tensors, _, op, *rest: _whole(tensors, op)),
    "allreduce_coalesced_": ("allreduce", lambda tensors, _, op, *rest: _whole(tensors, op)),
    "reduce_": ("reduce", lambda tensors, _, op, root, *rest: _whole(tensors, op, root)),
    "broadcast_": ("bcast", lambda tensors, _, root, *rest: _whole(tensors, None, root)),
    # The ranks' own parts may differ in size, so the whole output is compared.
    "allgather_": ("allgather", lambda outputs, *rest: _whole(outputs[0])),
    "_allgather_base_": ("allgather", lambda output, *rest: _whole([output])),
    "allgather_coalesced_": (
        "allgather",
        lambda outputs, *rest: _whole([tensor for part in outputs for tensor in part]),
    ),
    "allgather_into_tensor_coalesced_": ("allgather", lambda outputs, *rest: _whole(outputs)),
    "reduce_scatter_": ("reduce_scatter", lambda _, inputs, g, op, *rest: _whole(inputs[0], op)),
    "_reduce_scatter_base_": ("reduce_scatter", lambda _, input, g, op, *rest: _whole([input], op)),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter",
        lambda _, inputs, g, op, *rest: _whole(inputs, op),
    ),
    "gather_": ("gather", lambda _, inputs, g, root, *rest: _whole(inputs, None, root)),
    "scatter_": ("scatter", lambda outputs, _, g, root, *rest: _whole(outputs, None, root)),
    "alltoall_": ("alltoall", lambda outputs, *rest: (outputs[0], None)),
    "alltoall_base_": ("alltoall", _alltoall),
    "barrier": ("barrier", lambda tensor, *rest: (tensor, _NOTHING)),
    "monitored_barrier_": ("monitored_barrier", lambda tensor, *rest: (tensor, _NOTHING)),
}


def spell_out(key: Key | None) -> str:
    if key is None:
        return UNKNOWN_ARGUMENTS
    size, dtype, op, root = key
    words = [] if op is None else [f"{_OPERATORS[op]} of"]
    if size is not None and dtype is not None:
        # As in MPI, types of one byte are raw bytes.
        name = "bytes" if dtype.itemsize == 1 or not size else str(dtype).removeprefix("torch.")
        words.append(f"{size // dtype.itemsize:,} {name}")
    return " ".join(words if root is None else [*words, f"root {root}"])
