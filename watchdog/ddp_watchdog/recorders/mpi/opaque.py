"""Journals calls whose partners are unknown, such as one rank's transfers to a window or a file.

Such a record shows only that the rank is inside MPI. The call's return counts as progress.
"""

import functools
import re
from sys import _getframe
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.model.evidence import Kind
from ddp_watchdog.rank.patching import Method, Patch
from ddp_watchdog.recorders.mpi.tracker import opaque_entry

_CALLS = (
    (MPI.Win, "win_", Kind.SHARED, r"Start|Complete|Wait"),
    (MPI.Win, "win_", Kind.LOCAL, r"R?([Pp]ut|[Gg]et|[Aa]ccumulate|[Gg]et_accumulate)"),
    (MPI.Win, "win_", Kind.LOCAL, r"Flush.*|Fetch_and_op|Compare_and_swap"),
    (MPI.File, "file_", Kind.SHARED, r"(Read|Write).*_(all|ordered)_end"),
    (MPI.File, "file_", Kind.LOCAL, r"(Read|Write)(_at|_shared)?"),
    (MPI.Message, "m", Kind.SHARED, r"[Pp]robe"),
    (MPI.Message, "m", Kind.LOCAL, r"[Rr]ecv"),
    (MPI.Intracomm, "", Kind.SHARED, r"Create_from_group"),
    (MPI.Intercomm, "", Kind.SHARED, r"Create_from_groups"),
    (MPI.Comm, "", Kind.SHARED, r"Agree|Shrink"),
)


def intercept_opaque_calls(journal: Journal, patch: Patch) -> None:
    for cls, prefix, kind, pattern in _CALLS:
        for name in [name for name in vars(cls) if re.fullmatch(pattern, name)]:
            patch(cls, name, functools.partial(opaque, journal, prefix + name.lower(), kind))


def opaque(journal: Journal, op: str, kind: Kind, original: Method) -> Method:
    """Wrap a method so that its calls are journalled with no communicator, number or peer."""
    entry = opaque_entry(op, kind)

    def call(*args: Any, **kwargs: Any) -> Any:
        thread_log = journal.thread_log()
        if thread_log.open:
            return original(*args, **kwargs)
        thread_log.begin(*entry, _getframe(1))
        try:
            return original(*args, **kwargs)
        finally:
            thread_log.end()

    return call
