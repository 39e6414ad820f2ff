"""Tells from outside whether a process keeps a journal, and if it does not, why."""

import contextlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from ddp_watchdog.journal.folder import JournalFolder, RankFiles
from ddp_watchdog.launch.own_python import PYTHON
from ddp_watchdog.launch.support import why_too_old
from ddp_watchdog.system.processes import Process

SITE_FOLDER = str(Path(__file__).absolute().parents[2] / "recorders" / "site")
UNKNOWN_REASON = (
    "Its environment may have an earlier mpi-ddp. Or it may have another MPI than `mpicc` has, "
    "load MPI by hand, or use MPI sessions."
)
_JOURNAL = re.compile(r" (/\S*)/(\d+)\.journal\b")
_LIBRARY = re.compile(r" (/.*/(?:torch(?=/_C\.)|mpi4py(?=/MPI\.)))")
_PYTHON_3 = re.compile(r"/(?:lib)?python3\.(\d+)")
_OLDEST_PYTHON_3 = 10
_SENTINEL_STARTS_S = 20.0
_ISOLATED_PYTHON = re.compile(r"\S*python[\d.]*( -[XW] \S+| -(?![cm]\b)\S+)* -[bBOqPsuv]*[IES]")


def journal_of(process: Process) -> tuple[JournalFolder, RankFiles] | None:
    """Find the journal that it has mapped. In a container, it may know itself by another pid."""
    if not (found := _JOURNAL.search(process.read("maps"))):
        return None
    folder = JournalFolder(_as_seen_by(process, found[1]))
    return folder, folder.files(int(found[2]))


def is_monitored(process: Process) -> bool:
    """Whether it keeps a journal from which a monitor can judge a hang, or has finished one."""
    if not (journal := journal_of(process)):
        return False
    folder, files = journal
    with contextlib.suppress(OSError):  # it is only now registering, or has just finished
        is_new = time.time() - files.identity.stat().st_mtime < _SENTINEL_STARTS_S
        return (is_new or files.followed.exists()) and not folder.partly_watched_mark.exists()
    return True


def why_no_journal(process: Process, given: Mapping[str, str]) -> str:
    """Return a reason with its cure, or "" if none is certain.

    `given` are the variables that `ddp watch` gave the command.
    """
    maps = process.read("maps")
    if not maps:
        return ""
    if process.name.startswith("python") or "/libpython" in maps or _LIBRARY.search(maps):
        return _reason_in_python(process, maps, given)
    if not process.mpi_libraries():
        return (
            "Its MPI is linked statically: link the shared one."
            if process.has_mpi_segment()
            else ""
        )
    if "LD_PRELOAD" not in given:
        return "The recorder for compiled code could not be built: set MPICC to the job's mpicc."
    if given["LD_PRELOAD"].partition(":")[0] not in maps:
        return 'LD_PRELOAD was replaced. Add to it instead: LD_PRELOAD="$LD_PRELOAD:LIBRARY"'
    return _out_of_sight(process, given[PYTHON])


def _reason_in_python(process: Process, maps: str, given: Mapping[str, str]) -> str:
    if _ISOLATED_PYTHON.match(" ".join(process.command())):
        return "Python was started with -I, -E or -S: leave that option out."
    # A program that renames its process overwrites what /proc shows of its variables.
    variables = process.environment()
    if variables and SITE_FOLDER not in variables.get("PYTHONPATH", "").split(os.pathsep):
        return 'PYTHONPATH was replaced. Add to it instead: export PYTHONPATH="$PYTHONPATH:FOLDER"'
    version = _PYTHON_3.search(maps)
    if version and int(version[1]) < _OLDEST_PYTHON_3:
        return f"It has Python 3.{version[1]}, and journals need 3.{_OLDEST_PYTHON_3}."
    libraries = sorted(set(_LIBRARY.findall(maps)))
    too_old = (why_too_old(_as_seen_by(process, library)) for library in libraries)
    hidden = (_out_of_sight(process, path) for path in (SITE_FOLDER, given[PYTHON]))
    return next(filter(None, [*too_old, *hidden]), "")


def _out_of_sight(process: Process, path: str) -> str:
    """Say so if the process is in a container, or on a host, that lacks this path of ours."""
    if os.path.lexists(_as_seen_by(process, path)) or not process.state():
        return ""
    return f"It cannot see {path}: share or mount the environment of `ddp` at the same path."


def _as_seen_by(process: Process, path: str) -> Path:
    return Path(f"/proc/{process.pid}/root{path}")
