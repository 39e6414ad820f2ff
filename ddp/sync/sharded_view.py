"""A sharded optimizer's `state`, as the program sees it: this rank's slices, by parameter."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch

from ddp.sync import sharded_state
from ddp.sync.shards import Piece
from ddp_watchdog.model.errors import UsageError


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"A ShardedOptimizer holds only a flat slice of its state on each rank, so {what}.\n"
        "Edit what state_dict() returns, on every rank, and give that to load_state_dict()."
    )


class StateView(MutableMapping[torch.Tensor, Any]):
    """Maps each parameter to this rank's slice of its state.

    Clearing it, or an edit that treats all elements alike, does what it would without sharding.
    An edit that cannot is refused.
    """

    def __init__(self, inner: torch.optim.Optimizer, pieces: list[list[Piece]]) -> None:
        self._inner = inner
        self._pieces = {piece.parameter: piece for group in pieces for piece in group}

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([parameter for parameter in self._pieces if parameter in self])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __contains__(self, parameter: Any) -> bool:
        piece = self._pieces.get(parameter)
        return piece is not None and piece.weights in self._inner.state

    def __getitem__(self, parameter: torch.Tensor) -> "_Entry":
        piece = self._pieces[parameter]
        return _Entry(piece, self._inner.state[piece.weights] if piece.weights.numel() else {})

    def __setitem__(self, parameter: torch.Tensor, state: Any) -> None:
        if parameter not in self._pieces:
            raise _refusal("it cannot take state for a new parameter")
        values = dict(state)
        del self[parameter]
        self[parameter].update(values)

    def __delitem__(self, parameter: torch.Tensor) -> None:
        self._inner.state.pop(self._pieces[parameter].weights, None)

    def clear(self) -> None:
        self._inner.state.clear()


class _Entry(MutableMapping[str, Any]):
    """The state of one parameter."""

    def __init__(self, piece: Piece, state: dict[str, Any]) -> None:
        self._piece = piece
        self._state = state

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __contains__(self, key: object) -> bool:
        return key in self._state

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self._state else default

    def __getitem__(self, key: str) -> Any:
        if not self._piece.weights.numel():
            raise _refusal(f"this rank has no {key!r} of that parameter")
        value = self._state[key]
        return value.as_subclass(_Slice) if sharded_state.is_sliced(key, value) else value

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, _Slice):
            value = value.as_subclass(torch.Tensor)
        elif sharded_state.is_sliced(key, value) and value.shape == self._piece.home.shape:
            value = self._piece.cut(value).clone()
        elif sharded_state.is_sliced(key, value):
            raise _refusal(f"{key!r} must have the parameter's whole shape")
        if self._piece.weights.numel():
            self._state[key] = value

    def __delitem__(self, key: str) -> None:
        del self._state[key]


def _no_indexing(*_: object) -> Any:
    raise _refusal("an index would pick other elements than you mean")


class _Slice(torch.Tensor):
    """Part of a tensor of state, flattened."""

    __getitem__: Callable[..., Any] = _no_indexing
    __setitem__: Callable[..., Any] = _no_indexing
