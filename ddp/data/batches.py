"""Decides which samples make up each global batch, and which of them are this rank's."""

import contextlib
import itertools
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from ddp_watchdog.recorders.torch_distributed import gpu

Reseed = Callable[[int], None]  # seeds the generators that a dataset owns


class Share(NamedTuple):
    """This rank's part of one global batch."""

    data: Any
    size: int
    global_size: int
    digest: str = ""  # of all the samples of a stream's first batch, which the ranks compare


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, IterableDataset) or not indexed


def share_of(count: int, part: int, parts: int) -> slice:
    """Return one of `parts` even slices of `count` items. The first parts take the remainder."""
    each, extra = divmod(count, parts)
    start = part * each + min(part, extra)
    return slice(start, start + each + (1 if part < extra else 0))


@dataclass(frozen=True)
class Splitter:
    """Cuts this rank's share out of a global batch, and collates it."""

    batch_size: int
    rank: int
    ranks: int
    collate: Callable[[list[Any]], Any]

    def take(self, members: Any, fetch: Callable[[Any], list[Any]]) -> Share:
        mine = members[share_of(len(members), self.rank, self.ranks)]
        if len(mine):
            return Share(self.collate(fetch(mine)), len(mine), len(members))
        # One sample shows the shapes and dtypes that an empty batch must have.
        return Share(_emptied(self.collate(fetch(members[:1]))), 0, len(members))


class IndexedBatches(Dataset[Share]):
    """One epoch of a dataset with a length. Item i is this rank's share of batch i."""

    def __init__(self, dataset: Any, splitter: Splitter, shuffle_seed: int | None) -> None:
        self._dataset = dataset
        self._splitter = splitter
        self._order = np.arange(len(dataset), dtype=np.min_scalar_type(len(dataset)))
        if shuffle_seed is not None:
            np.random.default_rng(shuffle_seed).shuffle(self._order)

    def __len__(self) -> int:
        return math.ceil(len(self._order) / self._splitter.batch_size)

    def __getitem__(self, index: int) -> Share:
        size = self._splitter.batch_size
        return self._splitter.take(self._order[index * size : (index + 1) * size], self._fetch)

    def first_indices(self, batch: int, count: int) -> list[int]:
        start = batch * self._splitter.batch_size
        indices: list[int] = self._order[start : start + self._splitter.batch_size].tolist()
        return indices[:count]

    def _fetch(self, indices: Any) -> list[Any]:
        if fetch_many := getattr(self._dataset, "__getitems__", None):
            samples: list[Any] = fetch_many(indices.tolist())
            return samples
        return [self._dataset[index] for index in indices.tolist()]


class SeededBatches(Dataset[Share]):
    """Seeds the random generators for each batch by its index, so that a resume repeats it."""

    def __init__(self, batches: IndexedBatches, seed: int, reseed: Reseed | None = None) -> None:
        self._batches = batches
        self._seed = seed
        self._reseed = reseed

    def __getitem__(self, index: int) -> Share:
        seed = mix(self._seed, index)
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        gpu.set_random_state(gpu.seeded_state(seed))
        if self._reseed:
            self._reseed(seed)
        return self._batches[index]

    def in_this_process(self, index: int) -> Share:
        """Load a batch without a worker, and leave the program's random state as it was."""
        if threading.current_thread() is not threading.main_thread():
            return self._batches[index]  # the main thread may be drawing some just now
        state = random_state()
        try:
            return self[index]
        finally:
            set_random_state(state)


def mix(*numbers: int) -> int:
    """Derive one seed from several numbers."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


class StreamedBatches(IterableDataset[Share]):
    """One epoch of an iterable dataset. Every rank reads all of it, and keeps its share."""

    def __init__(
        self,
        dataset: Any,
        splitter: Splitter,
        *,
        seed: int,
        skip: int,
        reseed: Reseed | None,
        digest: Callable[[list[Any]], str] | None,
    ) -> None:
        self._dataset = dataset
        self._splitter = splitter
        self._seed = seed
        self._skip = skip
        self._reseed = reseed
        self._digest = digest

    def __iter__(self) -> Iterator[Share]:
        # A stream that shuffles itself must do so in the same way on every rank.
        randomness = OwnRandomness(self._seed)
        if self._reseed:
            self._reseed(self._seed)
        with randomness.in_force():
            stream = iter(self._dataset)
        for index in itertools.count():
            with randomness.in_force():
                members = list(itertools.islice(stream, self._splitter.batch_size))
            if not members:
                return
            if index >= self._skip:
                digest = self._digest(members) if self._digest and index == self._skip else ""
                yield self._splitter.take(members, list)._replace(digest=digest)


class OwnRandomness:
    """A separate state for the global generators of Python, NumPy, PyTorch and its GPU."""

    def __init__(self, seed: int) -> None:
        self._state: Any = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
            gpu.seeded_state(seed),
        )

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        current = random_state()
        set_random_state(self._state)
        self._state = current


def random_state() -> Any:
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu.random_state()


def set_random_state(state: Any) -> None:
    of_python, of_numpy, of_torch, of_gpu = state
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)
    gpu.set_random_state(of_gpu)


def _emptied(batch: Any) -> Any:
    """Turn a collated batch of one sample into an empty batch of the same structure."""
    if isinstance(batch, torch.Tensor | np.ndarray):
        return batch[:0] if batch.ndim else batch
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch
    if hasattr(batch, "_fields"):
        return type(batch)(*map(_emptied, batch))
    # Strings and the like are collated into a list with one entry a sample.
    is_fields = len(batch) != 1 or isinstance(batch[0], torch.Tensor | Mapping | list | tuple)
    return type(batch)(map(_emptied, batch) if is_fields else ())
