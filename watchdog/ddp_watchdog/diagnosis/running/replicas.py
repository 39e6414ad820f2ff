"""Compares the digests that a model's replicas have written."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_watchdog.model.training import CHECKSUM_DIGITS, PATIENCE_IF_AVERAGED, Digest, NonFinite
from ddp_watchdog.model.verdict import odd_ones_out

_MOST_PENDING = 512
_SAME_BATCHES = 8  # in a row
# A program may give every rank one fixed input, and draw its data inside the model.
_FEWEST_DIFFERENT_BATCHES = 6


@dataclass(frozen=True)
class Divergence:
    """The first digests in which the replicas differed."""

    digests: Mapping[int, Digest]
    equal_at_step: int | None  # when they were last seen to be equal

    @property
    def ranks(self) -> list[int]:
        return odd_ones_out({rank: digest.weights for rank, digest in self.digests.items()})

    @property
    def parameters(self) -> list[int]:
        """The places of those that differ."""
        texts = {digest.weights for digest in self.digests.values()}
        starts = range(0, max(map(len, texts)), CHECKSUM_DIGITS)
        return [
            place
            for place, start in enumerate(starts)
            if len({text[start : start + CHECKSUM_DIGITS] for text in texts}) > 1
        ]


class Comparison:
    """Follows the replicas of one model. Their digests may come late, twice, or not at all."""

    def __init__(self) -> None:
        self._pending: dict[int, dict[int, Digest]] = defaultdict(dict)  # by updates, then rank
        self._compared_until = -1
        self._equal_at_step: int | None = None
        self._divergence: Divergence | None = None
        self._differing = 0  # for how many digests in a row
        self._patience = PATIENCE_IF_AVERAGED
        self._is_realigned = False  # the program has made differing replicas equal again
        self._inputs: deque[dict[int, str]] = deque(maxlen=_SAME_BATCHES)
        self.step = 0

    def add(self, rank: int, digest: Digest) -> None:
        if digest.updates > self._compared_until:
            self._pending[digest.updates][rank] = digest

    def compare(self) -> None:
        """Compare the digests that every replica has now given."""
        for updates, digests in sorted(self._pending.items()):
            first = next(iter(digests.values()))
            if len(digests) == first.replicas:
                self._compared_until = updates
                self.step = first.step + 1
                self._compare_weights(digests)
                if all(digest.inputs for digest in digests.values()):
                    self._inputs.append({rank: digest.inputs for rank, digest in digests.items()})
        kept = set(sorted(self._pending)[-_MOST_PENDING:])
        for updates in list(self._pending):
            if updates <= self._compared_until or updates not in kept:
                del self._pending[updates]

    def _compare_weights(self, digests: Mapping[int, Digest]) -> None:
        weights = {digest.weights for digest in digests.values()}
        if len(weights) > 1 and all(weights):
            self._divergence = self._divergence or Divergence(digests, self._equal_at_step)
            self._differing += 1
            self._patience = max(self._patience, *(d.patience for d in digests.values()))
        else:
            self._is_realigned |= self._patience > PATIENCE_IF_AVERAGED
            self._equal_at_step = max(digest.step for digest in digests.values())
            self._divergence = None
            self._differing = 0
            self._patience = PATIENCE_IF_AVERAGED

    def divergence(self, has_finished: bool) -> Divergence | None:
        """Return the difference once it has lasted. At the job's end, no averaging can follow."""
        if self._is_realigned and self._patience > PATIENCE_IF_AVERAGED:
            return None
        needed = PATIENCE_IF_AVERAGED if has_finished else self._patience
        return self._divergence if self._differing >= needed else None

    def with_the_same_data(self) -> list[int]:
        """Return the ranks whose latest batches were all those of another rank too."""
        if len(self._inputs) < _SAME_BATCHES:
            return []
        sharing: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for rank in self._inputs[0]:
            sharing[tuple(inputs[rank] for inputs in self._inputs)].append(rank)
        return [
            rank
            for batches, ranks in sharing.items()
            if len(ranks) > 1 and len(set(batches)) >= _FEWEST_DIFFERENT_BATCHES
            for rank in ranks
        ]


def origin_of(notes: Mapping[int, NonFinite]) -> tuple[list[int], NonFinite]:
    """Return the ranks in whose gradients a NaN was first, and the note of one of them.

    If all saw it at once but looked at only some values, it may have begun earlier on any one.
    Then no rank is returned.
    """
    first = min(notes.values(), key=lambda note: note.step)
    ranks = [rank for rank, note in notes.items() if note.step == first.step]
    return [] if first.is_sampled and len(ranks) >= first.replicas else ranks, first
