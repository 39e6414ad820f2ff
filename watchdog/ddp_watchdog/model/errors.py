"""The errors that mpi-ddp raises on purpose."""

from collections.abc import Sequence

from ddp_watchdog.model.evidence import Call

SAVED_AND_STOPPED = 75  # the exit code of a job that may be resumed, which is EX_TEMPFAIL


class DdpError(RuntimeError):
    """Base class. The message names the cause and the fix."""


class UsageError(DdpError):
    """An option, file or call that cannot work as given."""


class CorruptionError(DdpError):
    """The transport delivered a wrong answer."""


class MismatchError(DdpError):
    """Ranks disagree on a call or on their models. Every rank raises it."""

    _cause = "mismatch"

    def __init__(
        self, message: str, culprits: Sequence[int] = (), call: Call | None = None
    ) -> None:
        super().__init__(message)
        self.culprits = tuple(culprits)
        self.call = call


class DivergedError(MismatchError):
    """Replicas' weights differ by more than rounding."""

    _cause = "diverged"
