"""Builds the compiled recorder with the site's mpicc, once, and says how to preload it."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from ddp_watchdog.journal.c_layout import c_header
from ddp_watchdog.journal.exit_record import DUMP_SIGNAL
from ddp_watchdog.launch.commands import is_mpirun
from ddp_watchdog.launch.launcher import MPI_LAUNCHERS
from ddp_watchdog.launch.own_python import own_python_command
from ddp_watchdog.recorders.native import functions
from ddp_watchdog.recorders.native.compiling import (
    CACHE_ADVICE,
    OPTIONS,
    NotBuilt,
    build_once,
    cache_folder,
    run_compiler,
)
from ddp_watchdog.system.elf import needed_libraries

_HERE = Path(__file__).absolute().parent
_SOURCES = _HERE / "c"
_PRELOAD = "preload.so"
_RECORDER = "recorder.so"
_TASKS = "ddp_watchdog.recorders.native.tasks"
_MPI_ADVICE = "Install a C compiler and MPI's headers, or set MPICC to your MPI's mpicc."


def preload_variables(launcher: str, say: Callable[[str], None]) -> dict[str, str]:
    """Return the variables that preload the recorder. If it cannot be built, `say` is told why."""
    try:
        library = str(_built(launcher) / _PRELOAD)
    except NotBuilt as reason:
        say(f"ddp: warning: MPI calls from compiled code are not watched: {reason}")
        return {}
    others = [name for name in re.split("[ :]", os.environ.get("LD_PRELOAD", "")) if name]
    # Our library goes first. Another profiler ahead of it would call MPI without passing through
    # it.
    preloaded = ":".join([library, *(name for name in others if name != library)])
    # A program built with the address sanitizer would refuse to start with us ahead of it.
    sanitizer = ":".join(filter(None, ["verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS")]))
    return {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": sanitizer}


def _built(launcher: str) -> Path:
    """Build the libraries unless they are in the cache, and return their folder."""
    compiler = _find_compiler(launcher)
    header = _run([compiler, "-E", "-dD", "-x", "c", "-"], "#include <mpi.h>\n")
    # The header identifies the compiler's version, the processor type and the MPI library.
    files = [*sorted(_SOURCES.iterdir()), _HERE / "functions.py", _HERE / "building.py"]
    facts = [compiler, header, c_header(), *own_python_command(_TASKS), *OPTIONS]
    folder = cache_folder("recorder", [*facts, *(file.read_text() for file in files)])
    if re.search("[ :]", str(folder)):
        raise NotBuilt(f"the loader cannot preload a library from {folder.parent}. {CACHE_ADVICE}")
    build_once(folder, [_RECORDER, _PRELOAD], lambda aside: _build(compiler, header, aside, folder))
    return folder


def _find_compiler(launcher: str) -> str:
    """Look beside an mpirun that was given by its path, on PATH, and beside our Python."""
    name = os.environ.get("MPICC") or "mpicc"
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    if is_mpirun(launcher) and os.sep in launcher:
        folders.insert(0, os.path.dirname(launcher))
    path = os.pathsep.join(folders)
    if not (found := shutil.which(name, path=path)):
        raise NotBuilt(f"there is no {name} to build the recorder with. {_MPI_ADVICE}")
    return os.path.abspath(found)


def _build(compiler: str, header: str, aside: Path, folder: Path) -> None:
    """Build both libraries in `aside`, for use from `folder`."""
    found = functions.declared_in(header)
    settings = {
        "FUNCTIONS": str(len(found)),
        "MISSING_FUNCTIONS": _strings(functions.names_apart_from(found)),
        "DUMP_SIGNAL": str(int(DUMP_SIGNAL)),
        "RANK_VARIABLES": _strings(names.rank for names in MPI_LAUNCHERS.values()),
        "COMPILER": _strings([compiler]),
        "TASKS_COMMAND": _strings(own_python_command(_TASKS)),
        "PRELOAD_PATH": _strings([folder / _PRELOAD]),
        "RECORDER_PATH": _strings([folder / _RECORDER]),
    }
    (aside / "settings.h").write_text("".join(f"#define {k} {v}\n" for k, v in settings.items()))
    (aside / "layout.h").write_text(c_header())
    (aside / "table_rows.h").write_text(functions.table_rows(found))
    (aside / "entry_points.h").write_text(functions.entry_points(found))

    def link(name: str, sources: Iterable[Path]) -> list[str]:
        """Compile and link one library. Return the names of the libraries that it needs."""
        # Without --as-needed, mpicc would link MPI to the preloaded library too.
        options = [*OPTIONS, f"-I{aside}", "-o", str(aside / name), "-Wl,--as-needed"]
        _run([compiler, *options, *map(str, sources), "-ldl"])
        return needed_libraries(str(aside / name))

    needed = link(_RECORDER, sorted(set(_SOURCES.glob("*.c")) - {_SOURCES / "preload.c"}))
    if not (mpi := [name for name in needed if "mpi" in name]):
        raise NotBuilt(f"{compiler} links no shared MPI library. Set MPICC to one that does.")
    with (aside / "settings.h").open("a") as file:
        file.write(f"#define RECORDERS_LIBRARIES {_strings(mpi)}\n")
    if set(link(_PRELOAD, [_SOURCES / "preload.c"])) & set(mpi):
        raise NotBuilt(f"{compiler} would load MPI into every process. Set MPICC to another.")


def _strings(values: Iterable[object]) -> str:
    """Format the values as C string literals, separated by commas."""
    return ", ".join(json.dumps(str(value), ensure_ascii=False) for value in values)


def _run(command: list[str], text: str = "") -> str:
    return run_compiler(command, _MPI_ADVICE, text)
