"""Runs a program as `python` would, under the watchdog."""

import importlib.util
import os
import sys
from contextlib import AbstractContextManager
from functools import partial

from ddp.watch.programs import run_program
from ddp_launch.refusals import refuse
from ddp_launch.startup import Startup
from ddp_launch.transport.arrangement import arrange
from ddp_launch.transport.vendors import library_version
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.rank.registration import begin_attempt
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.recorders.mpi.loading import load_watched
from ddp_watchdog.recorders.site.sitecustomize import ImportHook

_USAGE = """usage: mpirun -n 4 python -m ddp.watch SCRIPT [ARGS]
       mpirun -n 4 python -m ddp.watch -m MODULE [ARGS]

Runs an unedited mpi4py program, and says why if it hangs or crashes.
DDP_RUN_DIR sets where the report goes, and DDP_HANG_TIMEOUT the timeout in seconds (300)."""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        if detect_launch().rank == 0:
            print(_USAGE)
        return
    try:
        _check(arguments)
        settings = resolve_settings()
        arrangement = arrange(settings)
    except UsageError as error:
        sys.exit(refuse(error))
    if detect_launch().rank == 0:
        begin_attempt(settings.run_dir)
    startup = Startup(settings, arrangement)
    if (problem := startup.watchdog.problem) and detect_launch().rank == 0:
        print(f"ddp: warning: the watchdog is off: {problem}.", file=sys.stderr)
    startup.watchdog.intercepts_mpi = True

    def starting_mpi(extension: str) -> AbstractContextManager[Watchdog]:
        return startup.starting_mpi(library_version(extension))

    sys.meta_path.insert(0, ImportHook({"mpi4py.MPI": partial(load_watched, starting_mpi)}))

    run_program(arguments)


def _check(arguments: list[str]) -> None:
    if arguments[:1] == ["-m"] and len(arguments) > 1:
        package = arguments[1].partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise UsageError(
                f"There is no module {arguments[1]!r}.\nInstall it, or check its name."
            )
    elif not arguments or arguments[0].startswith("-"):
        raise UsageError(f"Name the program to run.\n{_USAGE}")
    elif not os.access(arguments[0], os.R_OK):
        raise UsageError(f"Cannot read {os.path.abspath(arguments[0])}.\nCheck the path.")


if __name__ == "__main__":
    main()
