"""A loader that gives each rank its share of every global batch."""

import functools
import itertools
import math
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
from ddp_watchdog.recorders.torch_distributed.training.hooks import loop_of
from ddp_watchdog.report.phrases import size_text

_BATCHES_IN_FLIGHT = 4  # for each worker: two prefetched, one being made, one in use
_WITHOUT_RANDOMNESS = (list, tuple, range, np.ndarray, torch.Tensor, torch.utils.data.TensorDataset)

GENERATORS = "random generators"  # the key of those that a dataset owns, in a loader's state

# Numbers the loaders that each line of the program makes, so that ranks can match theirs.
_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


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
        """Collective. Return the weight for a mean over `count` items, such as unmasked tokens."""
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
        self._dataset = dataset
        self._shuffle = shuffle
        self._seed = seed
        self._streamed = is_stream(dataset)
        collate = collate_fn or torch.utils.data.default_collate
        self._splitter = Splitter(batch_size, session.rank, session.size, collate)
        # Several workers would each repeat a stream, and none could continue a plain iterator.
        self._workers = num_workers
        if self._streamed:
            self._workers = 0 if isinstance(dataset, Iterator) else min(num_workers, 1)
        self._shared_memory_checked = False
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
        """Return the number of batches in an epoch."""
        return math.ceil(len(self._dataset) / self._splitter.batch_size)

    def epochs(self, total: int) -> range:
        """Return the numbers of the epochs, up to `total`, that are not yet finished."""
        return range(self._finished_epochs + 1, total + 1)

    @property
    def _finished_epochs(self) -> int:
        """The epochs before the one that the next pass will begin or continue."""
        return self._epoch - 1 if self._resuming else self._epoch

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "step": self._step, "taken": self._taken}
        owned = self._generators.state(within_epoch=self._taken is not None)
        return place | ({GENERATORS: owned} if owned else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a saved position.

        The next pass finishes the epoch that was under way, even if no batch is left of it.
        """
        finished_before = self._finished_epochs
        self._epoch = state["epoch"]
        self._step = state["step"]
        self._taken = state["taken"]
        self._resuming = self._taken is not None
        missed_passes = self._finished_epochs - finished_before
        self._generators.load(state.get(GENERATORS), self._resuming, missed_passes)

    def _traits(self) -> dict[str, str]:
        """Return the settings that must stay the same for a saved position to be valid."""
        return {
            "the number of samples": "unknown" if self._streamed else f"{len(self._dataset):,}",
            "the batch size": str(self._splitter.batch_size),
            "the seed": str(self._seed) if self._shuffle else f"{self._seed} without shuffling",
        }

    def __iter__(self) -> Iterator[Batch]:
        if not self._resuming:
            self._epoch += 1
            self._taken = 0
        taken = self._taken = self._taken or 0
        self._resuming = False
        epoch = self._epoch
        steps = self._session.world.job.steps
        ranks = self._session.size
        outer = steps.position
        announced = None

        def announce(step: int) -> None:
            nonlocal announced
            # A prefetching thread runs ahead, by an amount that differs between ranks.
            if threading.current_thread() is threading.main_thread():
                announced = Position(self._role, step)
                steps.move_to(announced, torch.is_grad_enabled())

        try:
            announce(self._step + 1)  # a stall while loading belongs to the coming step
            shares = self._shares(epoch, taken)
            loop = loop_of(self._session.world.job.watchdog)
            while share := loop.read_batch(next, shares, None):
                data, size, global_size, digest = share
                if digest:
                    self._expect_same_order(digest)
                self._step += 1
                taken = self._taken = taken + 1
                announce(self._step)
                yield Batch(
                    data=data,
                    size=size,
                    global_size=global_size,
                    weight=size * ranks / global_size,
                    step=self._step,
                    epoch=epoch,
                )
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
                self._dataset,
                self._splitter,
                seed=common_seed,
                skip=skip,
                reseed=reseed,
                digest=digest,
            )
            return self._from_workers(stream, None, own_seed) if self._workers else iter(stream)
        batches = IndexedBatches(
            self._dataset, self._splitter, common_seed if self._shuffle else None
        )
        places = range(skip, len(batches))
        self._note_order(len(self._dataset), batches.first_indices(skip, 4))
        if self._workers and places and not self._shared_memory_checked:
            self._shared_memory_checked = True
            with OwnRandomness(own_seed).in_force(), undisturbed(owned.owners):
                self._check_shared_memory(batches[0])
        if self._workers:
            seeded = SeededBatches(batches, own_seed, owned.reseeder())
            return self._from_workers(seeded, places, own_seed)
        seeded = SeededBatches(batches, own_seed)
        return map(seeded.in_this_process if self._own_randomness else batches.__getitem__, places)

    def _note_order(self, length: int, first: list[int]) -> None:
        """Have the ranks compare their datasets' order, the first time that this is called."""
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
        # A scheduler sends SIGTERM to every process. If the rank handles it, to save after this
        # step, its workers must survive it.
        handles_sigterm = callable(signal.getsignal(signal.SIGTERM))
        loader = torch.utils.data.DataLoader(
            batches,
            batch_size=None,
            sampler=places,
            collate_fn=_unchanged,
            num_workers=self._workers,
            worker_init_fn=_take_sigterm_only_from_the_rank if handles_sigterm else None,
            # A spawned worker would run the script again, and with it MPI_Init.
            multiprocessing_context="fork",
            generator=torch.Generator().manual_seed(seed),
        )
        blocked = [signal.SIGTERM] if handles_sigterm else []
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            # Whatever the program's default device is: a forked worker cannot use a GPU.
            with torch.device("cpu"):
                return iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _check_shared_memory(self, example: Share) -> None:
        """Load without workers if shared memory is too small for their batches.

        They would die of a bus error when it ran out.
        """
        tensors = [leaf for leaf in tree_leaves(example) if isinstance(leaf, torch.Tensor)]
        in_flight = _BATCHES_IN_FLIGHT * self._workers * len(self._session.local_ranks)
        needed = in_flight * sum(tensor.numel() * tensor.itemsize for tensor in tensors)
        free = free_shared_bytes()
        if needed > free:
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
    """Make a worker, forked with SIGTERM blocked, exit only on its rank's SIGTERM."""
    rank = os.getppid()

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()
