"""The trainer's datasets, and the choice of samples for validation. None of it needs MPI."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ddp.train.common.reading import Reading
from ddp.train.common.task import Task
from ddp.train.data.collating import Collator, as_tensor
from ddp.train.data.records import Expanded
from ddp_watchdog.model.errors import UsageError

DEFAULT_VAL_FRACTION = 0.1


class Arrays:
    """Samples in two arrays, which may be mapped files. Reads a whole batch at once."""

    def __init__(self, inputs: np.ndarray | Expanded, targets: np.ndarray) -> None:
        self.inputs = inputs
        self.targets = targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return as_tensor(self.inputs[index]), as_tensor(self.targets[index])

    __getitems__ = __getitem__


@dataclass(frozen=True)
class Description:
    """What a reader found out about the user's files."""

    reading: Reading = field(default_factory=Reading)
    task: Task | None = None  # if the files tell it, with no survey of the samples
    notes: dict[str, str] = field(default_factory=dict)  # for the header


@dataclass(frozen=True)
class Source:
    """The datasets that --data names."""

    name: str
    splits: dict[str, Any]  # by the keys of SPLITS
    collate: Collator = field(default_factory=Collator)
    description: Description = field(default_factory=Description)

    @property
    def train(self) -> Any:
        return self.splits["train"]


def hold_out(groups: np.ndarray, fraction: float | None, seed: int) -> dict[str, np.ndarray]:
    """Return the indices of the rows for training, and of any for validation, by split."""
    if not (held := choose_held(groups, fraction, seed)).any():
        return {"train": np.arange(len(groups))}
    return {"train": np.flatnonzero(~held), "val": np.flatnonzero(held)}


def choose_held(groups: np.ndarray, fraction: float | None, seed: int) -> np.ndarray:
    """Mark the rows for validation: `fraction` of each group, but never a group's last row."""
    fraction = DEFAULT_VAL_FRACTION if fraction is None else fraction
    held = np.zeros(len(groups), bool)
    if not fraction:
        return held
    held[np.concatenate([*_shares(groups, fraction, seed)])] = True
    if not held.any():
        raise UsageError(
            f"--val-fraction {fraction:g} leaves none of the {len(groups):,} samples for "
            "validation.\nRaise it, or set it to 0 to train without."
        )
    return held


def _shares(groups: np.ndarray, fraction: float, seed: int) -> Iterator[np.ndarray]:
    shuffled = np.arange(len(groups), dtype=np.min_scalar_type(len(groups)))
    np.random.default_rng(seed).shuffle(shuffled)
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    start = 0
    for size in np.unique(groups, return_counts=True)[1].tolist():
        # Rounding the running total lets many small groups add up to the fraction.
        share = round((start + size) * fraction) - round(start * fraction)
        yield by_group[start : start + min(share, size - 1)]
        start += size


def strata(targets: np.ndarray, are_classes: bool) -> np.ndarray:
    """Group the rows for `hold_out`: by their class, or by the quintile of a numeric target."""
    if are_classes:
        return targets
    values = targets.reshape(len(targets), -1)[:, 0]
    edges = np.quantile(values, [0.2, 0.4, 0.6, 0.8])
    return np.searchsorted(edges, values).astype(np.int8)


def refuse_second_validation_set(fraction: float | None) -> None:
    if fraction is not None:
        raise UsageError("--data has a validation set of its own.\nLeave out --val-fraction.")
