"""The steps of this rank's loaders: the one that argument checks compare, and the one in reports."""

from array import array
from dataclasses import dataclass

from ddp_watchdog.journal.writer import Channel, Journal

_NONE = -1


@dataclass
class LoaderRole:
    """What is known of one loader."""

    trains: bool = False


@dataclass(frozen=True)
class Position:
    """The batch that the program is at."""

    loader: LoaderRole
    step: int


class Steps:
    """Only a loader that trains gives the journal its step. Any other counts batches on the side.

    Until one has been seen to train, each does that is iterated while gradients are enabled.
    """

    def __init__(self, journal: Journal, rank: int) -> None:
        self._journal, self._rank = journal, rank
        self.position: Position | None = None
        self.other_loaders_step = array("q", [_NONE])  # compiled argument checks read it too
        self._some_loader_trains = False
        self._progress: Channel | None = None

    @property
    def compared(self) -> int | None:
        return (
            self._journal.step
            if self.other_loaders_step[0] == _NONE
            else self.other_loaders_step[0]
        )

    def move_to(self, position: Position | None, with_gradients: bool) -> None:
        self.position = position
        may_train = with_gradients and not self._some_loader_trains
        if not position or position.loader.trains or may_train:
            self._journal.step, self.other_loaders_step[0] = (
                position.step if position else None,
                _NONE,
            )
            return
        self.other_loaders_step[0] = position.step
        # A new step is a sign of life, as when one rank evaluates while the others wait.
        self._progress = self._progress or self._journal.open_channel("batches", [self._rank])
        self._progress.enter()

    def leave_for(self, outer: Position | None, with_gradients: bool) -> None:
        """A loop has ended, and perhaps one around it goes on."""
        self._journal.step = None
        self.move_to(outer, with_gradients)

    def note_training(self) -> None:
        """Gradients were averaged or applied, so the current batch is one of training."""
        if self.position and not self.position.loader.trains:
            self.position.loader.trains = self._some_loader_trains = True
            self.move_to(self.position, True)
