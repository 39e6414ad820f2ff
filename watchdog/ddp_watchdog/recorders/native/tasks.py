"""Does for a compiled rank what `Watchdog` does for one in Python. c/lifecycle.c runs it.

tasks register PID LIBRARY_VERSION
tasks monitor|neighbours|close PID JOURNAL_FOLDER
tasks never-end PID JOURNAL_FOLDER [WHY_CALLS_MAY_BE_UNSEEN]
"""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.journal.records import read_record
from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.closing import wait_for_report
from ddp_watchdog.rank.monitor_thread import MonitorThread
from ddp_watchdog.rank.registration import register_rank
from ddp_watchdog.recorders.partly_watched import has_unwatched_neighbours
from ddp_watchdog.system.files import dataclass_text, write_text


def _register(pid: int, library: str) -> None:
    """Make the rank's files. Print its place and sentinel, its folder, and MPI's new variables."""
    launch = detect_launch()
    variables_before = dict(os.environ)
    journals = JournalFolder.for_job(launch.job)
    # A child of a rank inherits the variables that make it look like that rank.
    namesakes = [other.process for other in journals.ranks() if other.rank == launch.rank]
    if any(other.state() and other.pid != pid for other in namesakes):
        return
    for earlier in namesakes:  # a wrapper script has run another MPI program before this one
        journals.files(earlier.pid).identity.unlink(missing_ok=True)
    identity = register_rank(launch, resolve_settings(), compiled_pid=pid)
    files = journals.files(pid)
    Journal(files, launch.size)
    files.requested_dump.touch(0o600)  # which tells the monitor that it may ask for one
    # The rank moves this second identity into place once MPI has started.
    mpi = " ".join(re.split("[,\n]", library)[0].split())
    started = replace(identity, mpi=mpi, start_timeout_s=0.0)
    write_text(files.identity.with_suffix(".started"), dataclass_text(started))
    files.save_identity(identity)
    _start_monitor(journals)
    print(launch.rank, launch.size, launch.local_size, files.await_monitor())
    print(journals.path)
    for name, value in os.environ.items() - variables_before.items():
        print(f"{name}={value}")


def _start_monitor(journals: JournalFolder) -> None:
    MonitorThread(journals, look_inside=lambda: None).start()


def _serve(task: str, pid: int, journals: JournalFolder, reasons: list[str]) -> None:
    """Do a task for a rank that is registered."""
    from ddp_watchdog.monitor.rank_tasks import run_task  # registration is quicker without it

    files = journals.files(pid)
    if not (identity := read_record(files.identity, Identity)):
        return
    if task == "monitor":
        _start_monitor(journals)
    elif task == "close":
        if run_task("close", str(journals.path), identity.mpi) == "failed":
            wait_for_report(journals)
            print("failed")
    elif task == "never-end" or has_unwatched_neighbours(journals):
        files.save_identity(replace(identity, hang_timeout_s=0.0))
        for reason in reasons:
            run_task("only-warnings", str(journals.path), f"some MPI calls may be unseen: {reason}")


def main() -> None:
    task, pid, argument, *reasons = sys.argv[1:]
    if task != "register":
        with ignoring(OSError):  # the folder goes when the job has ended
            _serve(task, int(pid), JournalFolder(Path(argument)), reasons)
        return
    try:
        _register(int(pid), argument)
    except (OSError, UsageError) as error:
        if detect_launch().rank == 0:
            print(f"ddp: warning: the watchdog is off: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
