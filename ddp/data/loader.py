"""A loader that gives each rank its share of every global batch."""

import functools
import itertools
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.utils.data
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from ddp.comm.core.steps import LoaderRole, Position, Steps
from ddp.comm.ops.allreduce import allreduce
from ddp.comm.paths.window import SHM, free_shared_bytes
from ddp.data import order
from ddp.data.batches import (
    IndexedBatches,
    OwnRandomness,
    SeededBatches,
    Share,
    Splitter,
    StreamedBatches,
    is_stream,
    mix,
)
from ddp.data.dataset_generators import DatasetGenerators
from ddp.data.generators import undisturbed
from ddp.session import current_session
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.frames import site_text, users_lines
from ddp_watchdog.model.log import probe
from ddp_watchdog.report.phrases import size_text

_BATCHES_IN_FLIGHT = 4  # for each worker: two prefetched, one being made, one in use
_WITHOUT_RANDOMNESS = (list, tuple, range, np.ndarray, torch.Tensor, torch.utils.data.TensorDataset)

GENERATORS = "random generators"  # the key of those that a dataset owns, in a loader's state

_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)  # of loaders, by line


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
        total = torch.tensor(float(count), dtype=torch.float64, device="cpu")
        allreduce(world, total, "sum", "loss denominator")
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
        self._fitted = False
        self._epoch = self._step = 0
        self._taken: int | None = None  # batches so far, while an epoch is under way
        self._resuming = False
        self._generators = DatasetGenerators(dataset, collate_fn, session.rank)
        # With one seed on all ranks, the global generators would augment every share alike.
        self._own_randomness = session.size > 1 and not (
            type(dataset) in _WITHOUT_RANDOMNESS and collate_fn is None
        )
        self._order_is_noted = session.size == 1 or not session.world.job.checks_replicas
        self._role = LoaderRole()
        _follow_optimizers(session.world.job.steps)
        self._line = site_text(users_lines())
        self._topic = f"loader {next(_numbers[self._line])} at {self._line}"

    def __len__(self) -> int:
        """Batches in an epoch."""
        return -(-len(self._dataset) // self._splitter.batch_size)

    def epochs(self, total: int) -> range:
        """The numbers of the epochs, up to `total`, that are not yet finished."""
        return range(self._epoch + (not self._resuming), total + 1)

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "step": self._step, "taken": self._taken}
        owned = self._generators.state(within_epoch=self._taken is not None)
        return place | ({GENERATORS: owned} if owned else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass finishes the epoch that was under way, even if no batch is left of it."""
        finished = self._epoch - self._resuming
        self._epoch, self._step, self._taken = state["epoch"], state["step"], state["taken"]
        self._resuming = self._taken is not None
        missed_passes = self._epoch - self._resuming - finished
        self._generators.load(state.get(GENERATORS), self._resuming, missed_passes)

    def _traits(self) -> dict[str, str]:
        """What gives a position its meaning."""
        return {
            "the number of samples": "unknown" if self._streamed else f"{len(self._dataset):,}",
            "the batch size": str(self._splitter.batch_size),
            "the seed": str(self._seed) if self._shuffle else f"{self._seed} without shuffling",
        }

    def __iter__(self) -> Iterator[Batch]:
        taken = self._taken = (self._resuming and self._taken) or 0
        self._epoch += not self._resuming
        self._resuming = False
        epoch, steps, ranks = self._epoch, self._session.world.job.steps, self._session.size
        outer, announced = steps.position, None

        def announce(step: int) -> None:
            nonlocal announced
            # A prefetching thread runs ahead, by an amount that differs between ranks.
            if threading.current_thread() is threading.main_thread():
                steps.move_to(announced := Position(self._role, step), torch.is_grad_enabled())

        try:
            announce(self._step + 1)  # a stall while loading belongs to the coming step
            for data, size, global_size, digest in self._shares(epoch, taken):
                if digest:
                    self._expect_same_order(digest)
                self._step += 1
                taken = self._taken = taken + 1
                announce(self._step)
                yield Batch(data, size, global_size, size * ranks / global_size, self._step, epoch)
                announce(self._step + 1)
            announce(self._step)
        finally:
            if self._epoch == epoch and not self._resuming:
                self._taken = None
                self._generators.end_epoch()
            if announced and steps.position is announced:
                steps.leave_for(outer, torch.is_grad_enabled())

    def _shares(self, epoch: int, skip: int) -> Iterator[Share]:
        common_seed = mix(self._seed, epoch)
        own_seed = mix(common_seed, self._session.rank)
        owned = self._generators
        owned.begin_epoch()
        if self._streamed:
            digest = None if self._order_is_noted else order.digest_of_samples
            reseed = owned.reseeder() if self._workers else None
            stream = StreamedBatches(
                self._dataset, self._splitter, common_seed, skip, reseed, digest
            )
            return self._from_workers(stream, None, own_seed) if self._workers else iter(stream)
        batches = IndexedBatches(
            self._dataset, self._splitter, common_seed if self._shuffle else None
        )
        places = range(skip, len(batches))
        self._note_order(len(self._dataset), batches.first_indices(skip, 4))
        if self._workers and places and not self._fitted:
            self._fitted = True
            with OwnRandomness(own_seed).in_force(), undisturbed(owned.owners):
                self._fit_workers(batches[0])
        if self._workers:
            seeded = SeededBatches(batches, own_seed, owned.reseeder())
            return self._from_workers(seeded, places, own_seed)
        seeded = SeededBatches(batches, own_seed)
        return map(seeded.in_this_process if self._own_randomness else batches.__getitem__, places)

    def _note_order(self, length: int, first: list[int]) -> None:
        if self._order_is_noted:
            return
        lists = probe(lambda: order.describe_lists(self._dataset), list[object]())
        # With workers, reading here could open a file that they must each open for themselves.
        if not lists and not self._workers:
            with undisturbed(self._dataset):
                lists = order.describe_samples(self._dataset, first)
        self._expect_same_order(order.digest((length, lists)))

    def _expect_same_order(self, digest: str) -> None:
        self._order_is_noted = True
        self._session.world.job.late_checks.expect_same(
            self._topic,
            digest,
            f"the dataset of the loader made at {self._line} has other samples, or another order, "
            "on RANKS. So some samples are dropped and others repeated. Give every rank the whole "
            "dataset: sort lists of files, seed random splits, and do not divide it by rank.",
        )

    def _from_workers(self, batches: Any, places: range | None, seed: int) -> Iterator[Share]:
        # A scheduler signals every process. A rank that handles that needs its workers to save.
        shielded = callable(signal.getsignal(signal.SIGTERM))
        loader = torch.utils.data.DataLoader(
            batches,
            batch_size=None,
            sampler=places,
            collate_fn=_unchanged,
            num_workers=self._workers,
            worker_init_fn=_take_sigterm_only_from_the_rank if shielded else None,
            # A spawned worker would run the script again, and with it MPI_Init.
            multiprocessing_context="fork",
            generator=torch.Generator().manual_seed(seed),
        )
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * shielded)
        try:
            return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _fit_workers(self, example: Share) -> None:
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


@functools.cache
def _follow_optimizers(steps: Steps) -> None:
    def note_update(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            steps.note_training()

    register_optimizer_step_post_hook(note_update)


def _unchanged(share: Any) -> Any:
    return share


def _take_sigterm_only_from_the_rank(_: int) -> None:
    """For a worker that was forked with that signal blocked."""
    rank = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
