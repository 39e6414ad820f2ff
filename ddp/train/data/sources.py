"""Opens what --data names, as a training set and perhaps a test set of (input, target) pairs."""

import contextlib
import tempfile
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from ddp.comm.agreement import together
from ddp.data.loader import DataLoader, is_stream
from ddp.session import Session
from ddp.train import user_code
from ddp.train.data.array_files import Stored, locate_arrays
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring

Pair = tuple[torch.Tensor, torch.Tensor]


class Arrays:
    """Samples in two arrays, which may be mapped files. Reads a whole batch at once."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: Any) -> Pair:
        return as_tensor(self.inputs[index]), as_tensor(self.targets[index])

    __getitems__ = __getitem__


def as_tensor(values: Any) -> torch.Tensor:
    """In a dtype that every operation takes. uint8 stays, to mark pixels."""
    if isinstance(values, torch.Tensor):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "buif":
        raise TypeError(f"a {type(values).__name__} is not a tensor, an array or a number")
    floating = np.float64 if array.itemsize > 4 else np.float32
    integer = np.uint8 if array.dtype == np.uint8 else np.int64
    return torch.from_numpy(
        np.array(array, floating if array.dtype.kind == "f" else integer, order="C")
    )


def _collate(samples: Any) -> Pair:
    if isinstance(samples, tuple):  # `Arrays` has made the batch already
        return samples
    inputs, targets = ([as_tensor(sample[field]) for sample in samples] for field in (0, 1))
    return torch.stack(inputs), torch.stack(targets)


def make_loader(dataset: Any, batch_size: int, **options: Any) -> DataLoader:
    loader = DataLoader(dataset, batch_size, collate_fn=_collate, **options)
    loader._own_randomness = False  # the trainer seeds each rank apart
    return loader


@dataclass(frozen=True)
class Source:
    """The datasets that --data names."""

    name: str
    train: Any
    test: Any | None


def open_source(session: Session, data: str | None) -> Source:
    """Collective."""
    if data is None:
        return _digits()
    if not user_code.names_function(data):
        return _from_files(session, data)
    with together(session.world, "data"):
        source = _from_function(data)
    return source


def _digits() -> Source:
    with (resources.files("ddp.train") / "digits" / "digits.npz").open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        images, labels = arrays["images"].astype(np.float32) / 16, arrays["labels"]
    held_out = np.arange(len(labels)) % 5 == 0
    train, test = (Arrays(images[rows], labels[rows]) for rows in (~held_out, held_out))
    return Source("UCI optical digits", train, test)


def _from_files(session: Session, data: str) -> Source:
    """One rank a host unpacks what is compressed. All map the same pages."""
    with contextlib.ExitStack() as cleanup:
        located = {}
        with together(session.world, "find data"):
            if session.local_rank == 0:
                scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ddp-data-"))
                located = locate_arrays(Path(data).expanduser(), Path(scratch))
        located = session.world.exchange(located, "data files")[session.local_ranks[0]]
        with together(session.world, "map data"), user_code.blamed_on(f"--data: mapping {data}"):
            arrays = {key: Stored(*fields).map() for key, fields in located.items()}
            train = _paired(arrays, "train")
            test = _paired(arrays, "test") if "x_test" in arrays else None
    return Source(data, train, test)


def _paired(arrays: dict[str, np.ndarray], split: str) -> Arrays:
    inputs, targets = arrays[f"x_{split}"], arrays[f"y_{split}"]
    if len(inputs) > 1 and targets.shape == (1, len(inputs)):  # a row vector, as MATLAB saves one
        targets = targets[0]
    if len(inputs) != len(targets):
        raise UsageError(
            f"--data: the {split} set has {len(inputs):,} samples but {len(targets):,} labels "
            f"(shapes {inputs.shape} and {targets.shape}).\n"
            "Give both one row for each sample, along the first axis."
        )
    return Arrays(inputs, targets)


def _from_function(data: str) -> Source:
    made = user_code.call_function(data, "--data")
    is_pair = isinstance(made, tuple | list) and len(made) == 2 and _is_dataset(made[0])
    train, test = made if is_pair else (made, None)
    splits = {"training": train} if test is None else {"training": train, "test": test}
    for split, dataset in splits.items():
        if not _is_dataset(dataset):
            raise UsageError(
                f"--data: {data} returned a {type(dataset).__name__} as the {split} set.\n"
                "Return a Dataset of (input, target) pairs, or a (train, test) pair of them. "
                "For tensors use TensorDataset; for a generator, an IterableDataset."
            )
        if not is_stream(dataset) and not len(dataset):
            raise UsageError(f"--data: the {split} set of {data} is empty.\nGive it samples.")
    return Source(data, _as_arrays(train), _as_arrays(test))


def _is_dataset(candidate: Any) -> bool:
    if isinstance(candidate, torch.Tensor | np.ndarray | str | dict | torch.utils.data.DataLoader):
        return False
    if isinstance(candidate, tuple | list):
        return all(isinstance(sample, tuple | list) for sample in candidate[:1])
    if hasattr(candidate, "__next__"):  # it could be read only once
        return False
    indexed = isinstance(candidate, Sized) and hasattr(candidate, "__getitem__")
    return indexed or isinstance(candidate, Iterable)


def _as_arrays(dataset: Any) -> Any:
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2:
        with ignoring(TypeError):  # a dtype that NumPy lacks
            return Arrays(*(tensor.detach().numpy() for tensor in dataset.tensors))
    return dataset
