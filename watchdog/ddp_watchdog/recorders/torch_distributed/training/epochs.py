"""Notices a shuffling sampler that gives the same order in each epoch of the training."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

_COMPARED = 16  # the first indices of an epoch; fewer could be the same by chance
_FEWEST_UPDATES = 3  # or the program has only peeked at some batches
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
_MOST_WRAPPERS = 4


@dataclass
class Epoch:
    """One pass of a loader over its dataset."""

    dataset: int  # its id
    sampler: str  # the class that shuffles, or empty if none does
    indices: Any  # the sampler's iterator, which a loader with lasting workers makes anew
    first: list[Any] = field(default_factory=list)
    updates: int = 0
    is_finished: bool = False
    repeats: int = 0  # how many epochs just before it had its order


class Epochs:
    """Follows the passes of all loaders. An update belongs to the one that gave the last batch."""

    def __init__(self) -> None:
        self._by_iterator: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        # Each optimizer has its own, since two models may well be trained in the same order.
        self._previous: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        self._feeding: Epoch | None = None

    def note_indices(self, iterator: Any, indices: Any) -> None:
        """Note what the sampler of a loader's iterator has chosen for a batch."""
        epoch = self._by_iterator.get(iterator)
        if not epoch or epoch.indices is not iterator._sampler_iter:
            sampler = _shuffler_in(iterator._index_sampler)
            epoch = Epoch(id(iterator._dataset), sampler, iterator._sampler_iter)
            self._by_iterator[iterator] = epoch
        if epoch.sampler and len(epoch.first) < _COMPARED:
            chosen = indices if isinstance(indices, list) else [indices]
            epoch.first += [index for index in chosen[:_COMPARED] if isinstance(index, int)]

    def note_batch(self, iterator: Any, is_the_end: bool) -> None:
        self._feeding = self._by_iterator.get(iterator)
        if self._feeding and is_the_end:
            self._feeding.is_finished = True
            self._feeding = None

    def repeating_sampler(self, optimizer: Any) -> str:
        """Note an update, and return the sampler's class if this shows that it repeats itself."""
        epoch, self._feeding = self._feeding, None
        if not epoch:
            return ""
        epoch.updates += 1
        previous = self._previous.get(optimizer)
        is_known = epoch.updates >= _FEWEST_UPDATES and len(epoch.first) >= _COMPARED
        if previous is epoch or not is_known:
            return ""
        self._previous[optimizer] = epoch
        if not previous or (previous.dataset, previous.first) != (epoch.dataset, epoch.first):
            return ""
        epoch.repeats = previous.repeats + 1
        # A program may warm up on its first batches, and then begin again.
        return epoch.sampler if previous.is_finished or epoch.repeats > 1 else ""


def _shuffler_in(sampler: Any) -> str:
    """Return the class of the sampler that shuffles, which others may have wrapped."""
    for _ in range(_MOST_WRAPPERS):
        if isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True:
            return type(sampler).__name__
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
    return ""
