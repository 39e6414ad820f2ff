"""Does for a compiled rank what `Watchdog` does for one in Python. c/lifecycle.c runs it.

helper.py enrol PID LIBRARY_VERSION
helper.py monitor|neighbours|close PID JOURNAL_FOLDER
helper.py never-end PID JOURNAL_FOLDER [WHY_CALLS_MAY_BE_UNSEEN]
"""

import os
import re
import sys
from dataclasses import replace
from pathlib import Path

from ddp_launch.startup import begin_attempt, identify
from ddp_launch.transport.arrangement import apply, unarranged
from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.launch.slurm import note_run_dir
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.rank.closing import close_if_last, wait_for_report
from ddp_watchdog.rank.monitor_thread import MonitorThread
from ddp_watchdog.recorders.partly_watched import has_unwatched_neighbours, say_only_warnings
from ddp_watchdog.system.files import decode, encode, write_text
from ddp_watchdog.system.processes import Process


def enrol(pid: int, library: str) -> None:
    """Prints the rank's place and sentinel, its journal's folder, and MPI's new variables."""
    launch, before = detect_launch(), dict(os.environ)
    journals = JournalFolder.for_job(launch.job)
    # A child of a rank inherits the variables that make it look like that rank.
    namesakes = [other for other in journals.identities() if other.rank == launch.rank]
    if any(Process(o.pid, o.start_ticks).state() and o.pid != pid for o in namesakes):
        return
    for earlier in namesakes:  # a wrapper script has run another MPI program before this one
        journals.files(earlier.pid).identity.unlink(missing_ok=True)
    settings = resolve_settings()
    if launch.rank == 0:
        note_run_dir(settings.run_dir.absolute())
        begin_attempt(settings.run_dir)
    arrangement = unarranged(settings)
    route = apply(arrangement.wiring, library)
    identity = replace(identify(Process.of(pid), launch, settings, arrangement), route=route)
    files = journals.files(pid)
    Journal(files, launch.size)
    files.requested_dump.touch(0o600)  # which tells the monitor that it may ask for one
    # The rank moves this one into place once MPI has started.
    mpi = " ".join(re.split("[,\n]", library)[0].split())
    started = replace(identity, mpi=mpi, start_timeout_s=0.0)
    write_text(files.identity.with_suffix(".started"), encode(started))
    files.save_identity(identity)
    start_monitor(journals)
    sentinel = files.await_monitor()
    print(launch.rank, launch.size, launch.local_size, sentinel)
    print(journals.path)
    for name, value in os.environ.items() - before.items():
        print(f"{name}={value}")


def start_monitor(journals: JournalFolder) -> None:
    MonitorThread(journals, lambda: None).start()


def main() -> None:
    command, pid, argument = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    if command == "enrol":
        try:
            enrol(pid, argument)
        except (OSError, UsageError) as error:
            if detect_launch().rank == 0:
                print(f"ddp: warning: the watchdog is off: {error}", file=sys.stderr)
        return
    journals = JournalFolder(Path(argument))
    with ignoring(OSError):  # the folder goes when the job has ended
        identity = decode(journals.files(pid).identity.read_text(), Identity)
        if command == "monitor":
            start_monitor(journals)
        elif command == "neighbours":
            if has_unwatched_neighbours(journals, identity):
                journals.files(pid).save_identity(replace(identity, hang_timeout_s=0.0))
        elif command == "never-end":
            journals.files(pid).save_identity(replace(identity, hang_timeout_s=0.0))
            for reason in sys.argv[4:]:
                say_only_warnings(journals, identity, f"some MPI calls may be unseen: {reason}")
        elif not close_if_last(journals, started=bool(identity.mpi)):
            wait_for_report(journals)
            print("failed")


if __name__ == "__main__":
    main()
