"""A sampler that goes on from the last batch that was recorded."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import Sampler

from ddp.data.batches import set_random_state
from ddp.horovod.basics import rank, size
from ddp_watchdog.model.errors import UsageError


class ElasticSampler(Sampler[int]):
    """Deals an epoch's samples out in turn, so one count says how far all ranks have come."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset, self.shuffle, self.seed = dataset, shuffle, seed
        self.epoch = self.processed_num = 0
        self._just_loaded = False
        self._random_state: Any = None  # of the global generators, as a restart found them
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin that epoch. One that has just been restored goes on instead."""
        if not (self._just_loaded and epoch == self.epoch):
            self.epoch, self.processed_num = epoch, 0
            self.reset()

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Count the next `batch_size` samples of every rank as done."""
        if batch_size < 1:
            raise UsageError(
                f"record_batch got batch_size={batch_size}.\n"
                "Give the batch's index, and then the number of samples in one rank's batch."
            )
        self.processed_num += batch_size * self.num_replicas

    def get_indices(self, batch_idx: int, batch_size: int) -> list[int]:
        return self.indices[batch_idx * batch_size : (batch_idx + 1) * batch_size]

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()
        self._just_loaded = True

    def reset(self) -> None:
        """Deal out what is left of the epoch."""
        self.rank, self.num_replicas = rank(), size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        left = order[self.processed_num :]
        # Every rank needs as many batches. The same samples fill up with or without a restart.
        left += itertools.islice(itertools.cycle(order), -len(left) % self.num_replicas)
        self.indices = left[self.rank :: self.num_replicas]
        self.num_samples, self.total_size = len(self.indices), len(left)

    def __iter__(self) -> Iterator[int]:
        goes_on = self._just_loaded and self.processed_num
        state, self._random_state, self._just_loaded = self._random_state, None, False
        return _after_restoring(state if goes_on else None, self.indices)

    def __len__(self) -> int:
        return self.num_samples


def _after_restoring(random_state: Any, indices: list[int]) -> Iterator[int]:
    """PyTorch's loader draws a number for each pass, and the epoch that goes on has had its own."""
    if random_state:
        set_random_state(random_state)
    yield from indices
