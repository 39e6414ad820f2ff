"""Describes a dataset's order briefly, so that ranks can tell whether they have the same."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ddp.data.batches import OwnRandomness
from ddp_watchdog.model.log import probe

_LOOKS = 32  # the most entries of a list that are described
_DEEPEST = 6


def describe_lists(dataset: Any, depth: int = 0) -> list[object]:
    """Describe a dataset by the lists of files, labels or indices in it, reading no sample."""
    if isinstance(dataset, list | tuple | range | np.ndarray | torch.Tensor):
        return [_outline(dataset, 1)]
    length = len(dataset) if hasattr(dataset, "__len__") else None
    found: list[object] = []
    if depth >= _DEEPEST:
        return found
    for value in getattr(dataset, "__dict__", {}).values():
        for part in value if isinstance(value, tuple) and len(value) < _LOOKS else [value]:
            if isinstance(part, Dataset):
                found += describe_lists(part, depth + 1)
            elif _lists_samples(part, length):
                found.append(_outline(part, 1))
    return found


def _lists_samples(value: Any, length: int | None) -> bool:
    """Whether an attribute lists a dataset's samples, files or parts.

    A list of objects that we cannot compare does not count: it may be a cache, or a transform.
    """
    if isinstance(value, np.ndarray | torch.Tensor):
        return value.shape[:1] == (length,)
    if not isinstance(value, list | range) or len(value) < 2:
        return False
    names = isinstance(value[0], str | os.PathLike | Dataset)
    return names or (len(value) == length and _outline(value[0], 0) is not None)


def describe_samples(dataset: Any, indices: Sequence[int]) -> list[object]:
    """Describe some samples. The result is empty if two readings with the same seed differ."""
    readings = []
    for _ in range(2):
        with OwnRandomness(0).in_force():
            readings.append([_outline(dataset[index], 1) for index in indices])
    return readings[0] if repr(readings[0]) == repr(readings[1]) else []


def digest_of_samples(samples: list[Any]) -> str:
    """Hash the samples' description, or return an empty text if they cannot be described."""
    return probe(lambda: digest(_outline(samples, 0)), "")


def digest(description: object) -> str:
    return hashlib.blake2b(repr(description).encode(), digest_size=8).hexdigest()


def _outline(value: Any, depth: int) -> object:
    """Describe a value by a few of its entries, in a way that is the same on every host."""
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)  # each host may keep its copy in another folder
    if isinstance(value, int | np.integer | bytes):
        return value
    if isinstance(value, float | np.floating):
        return f"{value:.3g}"  # different CPUs may round differently
    if depth >= _DEEPEST:
        return None
    if isinstance(value, Dataset):
        return describe_lists(value, depth + 1)
    if isinstance(value, Mapping):
        return [_outline(value[key], depth + 1) for key in sorted(value, key=str)[:_LOOKS]]
    if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_meta):
        return None
    if isinstance(value, np.ndarray | torch.Tensor) and not value.ndim:
        return _outline(value.item(), depth + 1)
    if isinstance(value, list | tuple | range | np.ndarray | torch.Tensor):
        looks = min(len(value), _LOOKS if depth < 2 else 3)
        # The middle of each of `looks` equal parts.
        places = ((2 * look + 1) * len(value) // (2 * looks) for look in range(looks))
        return len(value), [_outline(value[place], depth + 1) for place in places]
    return None
