"""The steps of this rank's loaders: the one that ranks compare, and the one in reports."""

from array import array
from dataclasses import dataclass

from ddp_watchdog.journal.writer import Channel, Journal

_NONE = -1


@dataclass
class LoaderRole:
    """Whether one loader has been seen to feed training."""

    trains: bool = False


@dataclass(frozen=True)
class Position:
    """The batch that the program is at."""

    loader: LoaderRole
    step: int


class Steps:
    """Follows which batch of which loader this rank is at.

    Only a loader that trains gives the journal its step, which reports show. The step of any
    other, such as a validation loader, is only compared between the ranks. Until some loader has
    been seen to train, any that is iterated with gradients enabled is assumed to.
    """

    def __init__(self, journal: Journal, rank: int) -> None:
        self._journal = journal
        self._rank = rank
        self.position: Position | None = None
        # An array of one, so that the compiled argument check can read it too.
        self.other_loaders_step = array("q", [_NONE])
        self._some_loader_trains = False
        self._progress: Channel | None = None

    @property
    def compared(self) -> int | None:
        """The step that the argument check compares."""
        other = self.other_loaders_step[0]
        return self._journal.step if other == _NONE else other

    def move_to(self, position: Position | None, with_gradients: bool) -> None:
        """Note that the program has taken that batch. None means that it is in no loader's loop."""
        self.position = position
        may_train = with_gradients and not self._some_loader_trains
        if not position or position.loader.trains or may_train:
            self._journal.step = position.step if position else None
            self.other_loaders_step[0] = _NONE
            return
        self.other_loaders_step[0] = position.step
        # Show the watchdog progress: one rank may be evaluating while the others wait for it.
        self._progress = self._progress or self._journal.open_channel("batches", [self._rank])
        self._progress.enter()

    def leave_for(self, outer: Position | None, with_gradients: bool) -> None:
        """Note that a loader's loop has ended. `outer` is the batch of a loop around it, if any."""
        self._journal.step = None
        self.move_to(outer, with_gradients)

    def note_training(self) -> None:
        """Mark the current loader as one that trains, since gradients were averaged or applied."""
        if self.position and not self.position.loader.trains:
            self.position.loader.trains = self._some_loader_trains = True
            self.move_to(self.position, with_gradients=True)
