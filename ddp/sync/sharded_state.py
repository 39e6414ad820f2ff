"""Converts between a sharded optimizer's slices and the plain optimizer's state."""

from typing import Any

import torch

from ddp.comm.core.group import Group
from ddp.comm.ops import collectives
from ddp.comm.paths.transfers import type_name
from ddp.sync.averaging.slots import shaped_like
from ddp.sync.shards import Piece

# The state that is one number for a whole parameter, in the optimizers that can be sharded.
_PER_PARAMETER = {"step", "mu_product", "eta", "mu"}


def options(param_group: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in param_group.items() if k not in ("params", "param_names")}


def is_sliced(key: str, value: object) -> bool:
    return isinstance(value, torch.Tensor) and key not in _PER_PARAMETER


def gather(group: Group, inner: torch.optim.Optimizer, pieces: list[Piece]) -> dict[int, Any]:
    """Return the plain optimizer's state on every rank, from all their slices. Collective."""
    states = [inner.state.get(piece.weights, {}) for piece in pieces]
    # A rank with no part of a parameter has no state for it, and must learn its keys and dtypes.
    outline = [
        {
            key: [type_name(value.dtype), value.item() if key in _PER_PARAMETER else None]
            for key, value in state.items()
            if value is not None
        }
        for state in states
    ]
    outlines = zip(*group.exchange(outline, "optimizer state"), strict=True)
    whole: dict[int, Any] = {}
    for index, (piece, state, views) in enumerate(zip(pieces, states, outlines, strict=True)):
        for key, (dtype_name, number) in max(views, key=len).items():
            dtype = getattr(torch, dtype_name)
            if key in _PER_PARAMETER:
                value = torch.tensor(number, dtype=dtype, device="cpu")
            else:
                mine = state.get(key, piece.home.new_empty(0, dtype=dtype))
                value = shaped_like(collectives.concatenate(group, mine, key), piece.home)
            whole.setdefault(index, {})[key] = value
    return whole


def describe_slice(inner: torch.optim.Optimizer, piece: Piece) -> dict[str, Any]:
    state = {k: v for k, v in inner.state.get(piece.weights, {}).items() if v is not None}
    return {"shape": list(piece.home.shape), "strides": list(piece.home.stride()), "state": state}


def join(by_rank: list[list[dict[str, Any]]]) -> dict[int, Any]:
    """Return the plain optimizer's state, from each rank's `describe_slice`, in rank order."""
    whole: dict[int, Any] = {}
    for index, slices in enumerate(zip(*by_rank, strict=True)):
        states = [described["state"] for described in slices if described["state"]]
        if not states:
            continue
        for key, value in states[0].items():
            if key not in _PER_PARAMETER:
                flat = torch.cat([state[key] for state in states])
                value = flat.as_strided(slices[0]["shape"], slices[0]["strides"])
            whole.setdefault(index, {})[key] = value
    return whole


def keep_slice(inner: torch.optim.Optimizer, piece: Piece, state: dict[str, Any] | None) -> None:
    """Replace this rank's state for a parameter by its part of the whole `state`."""
    inner.state.pop(piece.weights, None)
    if not state or not piece.weights.numel():
        return
    mine = {}
    for key, value in state.items():
        if value is not None:
            part = torch.as_tensor(value) if key in _PER_PARAMETER else piece.cut(value)
            mine[key] = part.clone()
    inner.state[piece.weights] = mine
