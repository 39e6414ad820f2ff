"""A loader that gives each rank its share of every global batch."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch.utils._pytree import tree_leaves

from ddp.comm import collectives
from ddp.comm.session import current_session
from ddp.comm.window import SHM, free_shared_bytes
from ddp.data.batches import IndexedBatches, Share, Splitter, StreamedBatches
from ddp_watchdog.errors import UsageError
from ddp_watchdog.phrases import size_text

_BATCHES_IN_FLIGHT = 4  # for each worker: two prefetched, one being made, one in use


@dataclass(frozen=True)
class Batch:
    """This rank's share of one global batch."""

    data: Any  # as collated; its tensors have no rows if `size` is 0
    size: int
    global_size: int
    weight: float  # multiply the mean loss over `data` by this
    step: int  # counts from 1, across epochs
    epoch: int  # counts from 1

    def weight_by(self, count: int | torch.Tensor) -> float:
        """Collective. The weight for a mean over `count` items, such as unmasked tokens."""
        world = current_session().world
        total = torch.tensor(float(count), dtype=torch.float64)
        collectives.allreduce(world, total, "sum", "loss denominator")
        return float(count) * world.size / total.item() if total else 0.0


class DataLoader:
    """Yields a `Batch` for every `batch_size` samples. None is padded, repeated or dropped.

    The batches do not depend on the number of ranks or workers. Each pass is a new epoch, so
    every rank must iterate alike. An iterable dataset keeps its own order, must give every rank
    the same stream, and uses at most one worker.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        limits = ("batch_size", batch_size, 1), ("seed", seed, 0), ("num_workers", num_workers, 0)
        for name, value, least in limits:
            if not isinstance(value, int | np.integer) or value < least:
                raise UsageError(f"DataLoader got {name}={value!r}.\nGive an integer from {least}.")
        self._session = session = current_session()
        self._dataset, self._shuffle, self._seed = dataset, shuffle, seed
        self._streamed = is_stream(dataset)
        collate = collate_fn or torch.utils.data.default_collate
        self._splitter = Splitter(batch_size, session.rank, session.size, collate)
        # Several workers would each repeat a stream, and none could continue a plain iterator.
        most_workers = int(not isinstance(dataset, Iterator)) if self._streamed else num_workers
        self._workers = min(num_workers, most_workers)
        self._epoch = self._step = 0

    def __len__(self) -> int:
        """Batches in an epoch."""
        return -(-len(self._dataset) // self._splitter.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        epoch, journal, ranks = self._epoch, self._session.journal, self._session.size
        outer_step, announced = journal.step, None

        def announce(step: int) -> None:
            nonlocal announced
            # A prefetching thread runs ahead, by an amount that differs between ranks.
            if threading.current_thread() is threading.main_thread():
                journal.step = announced = step

        try:
            announce(self._step + 1)  # a stall while loading belongs to the coming step
            for data, size, global_size in self._shares(epoch):
                self._step += 1
                announce(self._step)
                yield Batch(data, size, global_size, size * ranks / global_size, self._step, epoch)
                announce(self._step + 1)
            announce(self._step)
        finally:
            if announced is not None and journal.step == announced:
                journal.step = outer_step

    def _shares(self, epoch: int) -> Iterator[Share]:
        common_seed = _mix(self._seed, epoch)
        batches: StreamedBatches | IndexedBatches
        if self._streamed:
            batches = StreamedBatches(self._dataset, self._splitter, common_seed)
        else:
            order_seed = common_seed if self._shuffle else None
            batches = IndexedBatches(self._dataset, self._splitter, order_seed)
        if self._workers and epoch == 1 and not self._streamed:
            self._fit_workers(next(iter(batches), None))
        if not self._workers:
            return iter(batches)
        # Forked, because a spawned worker would run the script again, and with it MPI_Init.
        return iter(
            torch.utils.data.DataLoader(
                batches,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=self._workers,
                multiprocessing_context="fork",
                generator=torch.Generator().manual_seed(_mix(common_seed, self._session.rank)),
            )
        )

    def _fit_workers(self, example: Share | None) -> None:
        """Workers hand over batches in shared memory, and die of a bus error when it runs out."""
        tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]
        in_flight = _BATCHES_IN_FLIGHT * self._workers * len(self._session.local_ranks)
        needed = in_flight * sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        if needed > (free := free_shared_bytes()):
            self._workers = 0
            self._session.warn(
                f"loader workers need {size_text(needed)} of {SHM}, and {size_text(free)} is "
                f"free. Loading without workers. Enlarge {SHM} (docker run --shm-size)."
            )


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return isinstance(dataset, torch.utils.data.IterableDataset) or not indexed


def _unchanged(share: Any) -> Any:
    return share


def _mix(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
