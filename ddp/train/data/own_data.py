"""The datasets that the user's function returns."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ddp.data.batches import is_stream
from ddp.train.common import user_code
from ddp.train.common.reading import SPLIT_NAMES, SPLITS, Reading
from ddp.train.data.collating import Collator
from ddp.train.data.datasets import Arrays, Description, Source
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring

_COLLATE = "collate_fn"
_BY_COUNT = {2: ("train", "test"), 3: ("train", "val", "test")}


def from_function(data: str, reading: Reading) -> Source:
    splits = _by_split(user_code.call_function(data, "--data"), data)
    own = splits.pop(_COLLATE, None) or getattr(splits["train"], _COLLATE, None)
    splits = {split: splits[split] for split in SPLITS if split in splits}
    for split, dataset in splits.items():
        if not _is_dataset(dataset):
            raise UsageError(
                f"--data: {data} returned a {type(dataset).__name__} as the {SPLITS[split]} set.\n"
                "Return a Dataset, (train, test) or (train, val, test). "
                "For tensors use TensorDataset; for a generator, an IterableDataset."
            )
        if not is_stream(dataset) and not len(dataset):
            raise UsageError(
                f"--data: the {SPLITS[split]} set of {data} is empty.\nGive it samples."
            )
    if not own:
        splits = {split: _as_arrays(dataset) for split, dataset in splits.items()}
    collate = Collator(own, reading.target, reading.ignored, reading.padding_id)
    return Source(data, splits, collate, Description(reading))


def _by_split(made: Any, data: str) -> dict[str, Any]:
    found = {"train": made}
    if isinstance(made, Mapping) and "train" in made:
        found = {SPLIT_NAMES.get(name) or str(name): value for name, value in made.items()}
        if unknown := found.keys() - {*SPLITS, _COLLATE}:
            raise UsageError(
                f"--data: {data} returned a dict with the key {unknown.pop()!r}.\n"
                f"Use only {', '.join(SPLITS)} and {_COLLATE}."
            )
    elif isinstance(made, tuple | list) and len(made) in _BY_COUNT and _is_dataset(made[0]):
        found = dict(zip(_BY_COUNT[len(made)], made, strict=True))
    return {name: value for name, value in found.items() if value is not None or name == "train"}


def _is_dataset(candidate: Any) -> bool:
    if isinstance(candidate, torch.Tensor | np.ndarray | str | dict | torch.utils.data.DataLoader):
        return False
    if isinstance(candidate, tuple | list):
        return all(isinstance(sample, tuple | list | Mapping) for sample in candidate[:1])
    if hasattr(candidate, "__next__"):  # it could be read only once
        return False
    indexed = isinstance(candidate, Sized) and hasattr(candidate, "__getitem__")
    return indexed or isinstance(candidate, Iterable)


def _as_arrays(dataset: Any) -> Any:
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        with ignoring(TypeError):  # a dtype that NumPy lacks
            return Arrays(*(tensor.detach().numpy() for tensor in dataset.tensors))
    return dataset
