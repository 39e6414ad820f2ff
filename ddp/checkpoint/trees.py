"""Nested state as an outline that JSON can hold, plus named tensors. Nothing is pickled."""

import math
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ddp.comm.paths.transfers import type_name
from ddp_watchdog.model.errors import UsageError

Tensors = dict[str, torch.Tensor]
_PLAIN = frozenset([str, int, bool, type(None)])


def flatten(value: Any, name: str, tensors: Tensors) -> Any:
    """Return the outline, and add its tensors to `tensors`, named by their paths."""
    if type(value) in _PLAIN:  # first, since a backup comes here for every value at every step
        return value
    if isinstance(value, torch.Tensor):
        while name in tensors:
            name += "'"
        dense = tensors[name] = value if value.layout is torch.strided else value.to_dense()
        like = dense if dense.is_contiguous() else torch.empty_like(dense, device="meta")
        return {
            "tensor": name,
            "dtype": type_name(dense.dtype),
            "shape": list(dense.shape),
            "strides": list(like.stride()),
            "sparse": value.sparse_dim() if value.is_sparse else 0,
        }
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        scalar = isinstance(value, np.generic)
        return {
            "numpy": flatten(torch.from_numpy(np.array(value)), name, tensors),
            "scalar": scalar,
        }
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"
        pairs = [
            [flatten(k, name, tensors), flatten(v, f"{name}/{k}", tensors)]
            for k, v in value.items()
        ]
        # A module's state_dict carries its layers' versions in this attribute.
        versions = getattr(value, "_metadata", None)
        return {kind: pairs} | ({"metadata": flatten(versions, name, tensors)} if versions else {})
    if isinstance(value, list | tuple | set):
        items = [flatten(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        if isinstance(value, set):  # sorted, so that equal sets have equal outlines on all ranks
            return {"set": sorted(items, key=repr)}
        return items if isinstance(value, list) else {"tuple": items}
    raise UsageError(
        f"A checkpoint cannot hold {name}, which is a {type(value).__name__}.\n"
        "Keep state in tensors, arrays, numbers, text, lists and dicts."
    )


def unflatten(outline: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Rebuild the value that `flatten` turned into this outline and these tensors."""
    if isinstance(outline, list):
        return [unflatten(item, tensors) for item in outline]
    if not isinstance(outline, dict):
        return outline
    if "tensor" in outline:
        return _tensor(outline, tensors[outline["tensor"]])
    if "numpy" in outline:
        array = unflatten(outline["numpy"], tensors).numpy()
        return array[()] if outline["scalar"] else array
    if "float" in outline:
        return float(outline["float"])
    if "tuple" in outline:
        return tuple(unflatten(outline["tuple"], tensors))
    if "set" in outline:
        return set(unflatten(outline["set"], tensors))
    if "counter" in outline:
        return Counter(dict(unflatten(outline["counter"], tensors)))
    if "metadata" not in outline:
        return dict(unflatten(outline["dict"], tensors))
    state = OrderedDict(unflatten(outline["dict"], tensors))
    state._metadata = unflatten(outline["metadata"], tensors)  # type: ignore[attr-defined]
    return state


def _tensor(outline: dict[str, Any], stored: torch.Tensor) -> torch.Tensor:
    """Give a stored tensor, which may be bare bytes, the dtype and layout in its outline."""
    dtype = getattr(torch, outline["dtype"])
    if not stored.numel():
        return stored.new_empty(outline["shape"], dtype=dtype)
    values = stored.reshape(-1).view(dtype).view(outline["shape"])
    if list(values.stride()) != outline["strides"]:  # fused optimizers depend on the layout
        values = values.new_empty_strided(values.shape, outline["strides"]).copy_(values)
    return values.to_sparse(outline["sparse"]) if outline["sparse"] else values
