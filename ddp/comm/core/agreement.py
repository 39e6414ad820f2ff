"""Turns bad input that any rank finds into one message for the whole job."""

import sys
from typing import TYPE_CHECKING

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import name_ranks

if TYPE_CHECKING:
    from ddp.comm.core.group import Group


class AgreedError(UsageError):
    """Raised by every rank at the same point."""

    def report(self, world: "Group") -> int:
        """Collective. Prints it once, and returns the exit code."""
        if world.rank == 0:
            print(f"ddp: {self}", file=sys.stderr, flush=True)
        world.barrier("exit")
        return 2


class together:
    """Collective. The body must make no collective after anything that can fail.

    It is a class, so that the error's stack has no frames of `contextlib`.
    """

    def __init__(self, world: "Group", label: str) -> None:
        self._world, self._label = world, label

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and not isinstance(error, UsageError):
            return
        complaints = self._world.exchange(str(error or ""), self._label)
        if first := next(filter(None, complaints), ""):
            # Worth saying when rank 0 was content: the hosts may not see the same files.
            finders = name_ranks(rank for rank, text in enumerate(complaints) if text == first)
            raise AgreedError(first if complaints[0] else f"On {finders}: {first}") from None
