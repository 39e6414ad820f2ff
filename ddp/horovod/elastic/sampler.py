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
    """Gives each rank every n-th sample of an epoch, so one count says how far all have come."""

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = self.processed_num = 0
        self._just_loaded = False
        self._random_state: Any = None  # of the global generators, as a restart found them
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin that epoch. If it has just been restored from a commit, continue it instead."""
        if not (self._just_loaded and epoch == self.epoch):
            self.epoch = epoch
            self.processed_num = 0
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
        self.epoch = state_dict["epoch"]
        self.processed_num = state_dict["processed_num"]
        self.reset()
        self._just_loaded = True

    def reset(self) -> None:
        """Divide the epoch's remaining samples between the ranks."""
        self.rank = rank()
        self.num_replicas = size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        left = order[self.processed_num :]
        # All ranks need the same number of batches. The padding comes from the start of the whole
        # epoch, so that a restart does not change it.
        left += itertools.islice(itertools.cycle(order), -len(left) % self.num_replicas)
        self.indices = left[self.rank :: self.num_replicas]
        self.num_samples = len(self.indices)
        self.total_size = len(left)

    def __iter__(self) -> Iterator[int]:
        continues_epoch = self._just_loaded and self.processed_num > 0
        random_state = self._random_state if continues_epoch else None
        self._random_state = None
        self._just_loaded = False
        return _after_restoring(random_state, self.indices)

    def __len__(self) -> int:
        return self.num_samples


def _after_restoring(random_state: Any, indices: list[int]) -> Iterator[int]:
    """Yield the indices, after putting the global generators back to `random_state`.

    PyTorch's loader draws a random number at the start of each pass. An epoch that is continued
    drew its number before the restart, so this undoes the second draw.
    """
    if random_state:
        set_random_state(random_state)
    yield from indices
