"""Finds where a rank's state differs from rank 0's. A rank stores only the tensors that do."""

import json
import zlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from ddp.checkpoint import trees
from ddp.data.loader import GENERATORS
from ddp.sync.drift.check import checked_parameters

# The keys that lead to a value, beginning with the object's name, and the rank's own value.
Difference = tuple[tuple[Any, ...], Any]

_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def checksums(tensors: trees.Tensors, objects: Iterable[Any], ranks: int) -> dict[str, str]:
    """Give each tensor a text that is the same on two ranks if their tensors are.

    Tensors that must be equal are not read. They are the parameters that a replica check compares,
    and the state of PyTorch's optimizers for them, which cannot differ unless the parameters do.
    """
    parameters = checked_parameters(ranks)
    replicas = {parameter.data_ptr() for parameter in parameters}
    for thing in objects:
        if isinstance(thing, torch.optim.Optimizer) and type(thing).__module__.startswith("torch."):
            values = (value for p in parameters for value in thing.state.get(p, {}).values())
            replicas.update(value.data_ptr() for value in values if torch.is_tensor(value))
    return {
        name: "replica" if tensor.data_ptr() in replicas else _checksum(tensor)
        for name, tensor in tensors.items()
    }


def _checksum(tensor: torch.Tensor) -> str:
    values = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    bits = zlib.crc32(values.view(torch.uint8).numpy().data) if len(values) else 0
    return f"{tensor.dtype} {len(values)} {bits}"


def digest(value: Any, name: str) -> int:
    """Hash a nested value, with the same result on all ranks that have the same value."""
    tensors: trees.Tensors = {}
    outline = trees.flatten(value, name, tensors)
    return zlib.crc32(json.dumps([outline, *map(_checksum, tensors.values())]).encode())


def find(first: Any, mine: Any, stored: Container[str], path: tuple[Any, ...]) -> list[Difference]:
    """List where the outline `mine` differs from `first`, which is rank 0's.

    `stored` names the tensors in this rank's own file. Each difference holds an outline as its
    value.
    """
    keys = _keys(first)
    if keys is not None and keys == _keys(mine):
        pairs = zip(first["dict"], mine["dict"], strict=True)
        return [
            difference
            for (key, theirs), (_, ours) in pairs
            for difference in find(theirs, ours, stored, (*path, trees.unflatten(key, {})))
        ]
    same = first == mine and not any(name in stored for name in _tensor_names(mine))
    return [] if same else [(path, mine)]


def _keys(outline: Any) -> list[Any] | None:
    """Return the keys of a dict's outline; or None for other outlines, or if a key is a tensor."""
    if not (isinstance(outline, dict) and "dict" in outline):
        return None
    keys = [key for key, _ in outline["dict"]]
    return None if any(_tensor_names(keys)) else keys


def _tensor_names(outline: Any) -> Iterator[str]:
    if isinstance(outline, dict) and "tensor" in outline:
        yield outline["tensor"]
    elif isinstance(outline, dict | list):
        for part in outline.values() if isinstance(outline, dict) else outline:
            yield from _tensor_names(part)


def apply(state: dict[str, Any], differences: Iterable[Difference]) -> None:
    """Turn the state of rank 0 into that of the rank with these differences."""
    for (*keys, last), value in differences:
        holder = state
        for key in keys:
            holder = holder[key]
        holder[last] = value


def bound_to_ranks(differences: Iterable[Difference]) -> list[tuple[Any, ...]]:
    """Return the paths of the differences that cannot be carried to another number of ranks.

    Two kinds can. Any rank can go on from rank 0's estimate of a norm's statistics, and a loader
    gives each rank a random sequence of its own.
    """
    return [
        path
        for path, _ in differences
        if GENERATORS not in path and not str(path[-1]).endswith(_NORM_STATISTICS)
    ]


def of_format_1(own: dict[str, Any], models: Container[str]) -> list[Difference]:
    """Remove the differences from a rank's own state in format 1, and return them.

    That format kept only a rank's buffers, and its part of a Horovod commit.
    """
    found: list[Difference] = []
    for name, buffers in own.pop("buffers").items():
        found += [((name, key), buffer) for key, buffer in buffers.items()]
    for name, value in own.pop("elastic", {}).items():
        if name in models:
            found += [(("state", name, key), tensor) for key, tensor in value.items()]
        else:
            found.append((("state", name), value))
    return found
