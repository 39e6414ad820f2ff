"""Turns bad input that any rank finds into one message for the whole job."""

import sys
from typing import TYPE_CHECKING

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import name_ranks

if TYPE_CHECKING:  # importing it would start MPI
    from ddp.comm.core.group import Group


class AgreedError(UsageError):
    """A usage error that every rank raises at the same point."""

    def report(self, world: "Group") -> int:
        """Print the error once for the job, and return the exit code. Collective."""
        if world.rank == 0:
            print(f"ddp: {self}", file=sys.stderr, flush=True)
        world.barrier("exit")
        return 2


class together:
    """A context in which a UsageError on any rank becomes an AgreedError on all of them.

    Leaving it is collective. A rank that fails skips the rest of the body, so the body must make
    no collective after anything that can fail. It is a class, so that the error's stack has no
    frames of `contextlib`.
    """

    def __init__(self, world: "Group", label: str) -> None:
        self._world = world
        self._label = label

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and not isinstance(error, UsageError):
            return
        messages = self._world.exchange(str(error or ""), self._label)
        first = next(filter(None, messages), "")
        if not first:
            return
        if messages[0]:
            raise AgreedError(first) from None
        # Rank 0 found nothing wrong, so name the ranks that did: hosts may see different files.
        finders = name_ranks(rank for rank, text in enumerate(messages) if text == first)
        raise AgreedError(f"On {finders}: {first}") from None
