"""Runs a program as `python` would, under the watchdog."""

import builtins
import importlib.util
import io
import os
import runpy
import sys
import types
import zipfile
from importlib.machinery import SourceFileLoader

from ddp_launch.launcher import detect_launch, refuse
from ddp_launch.settings import resolve_settings
from ddp_launch.startup import Startup, begin_attempt
from ddp_launch.transport.arrangement import arrange
from ddp_recorders.mpi.loading import watch_mpi_when_imported
from ddp_watchdog.model.errors import UsageError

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
    watch_mpi_when_imported(startup)

    if arguments[0] == "-m":
        sys.argv = ["-m", *arguments[2:]]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        _run_script(arguments[0])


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


def _run_script(path: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]  # the working directory, which `-m` put there
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        runpy.run_path(path, run_name="__main__")
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    path = os.path.abspath(path)
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    # Not runpy, which takes __main__ away again before threads and exit handlers have run.
    program = types.ModuleType("__main__")
    vars(program).update(
        __file__=path,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    sys.modules["ddp.watch.__main__"], sys.modules["__main__"] = sys.modules["__main__"], program
    exec(code, vars(program))


if __name__ == "__main__":
    main()
