"""Builds the compiled recorder with the site's mpicc, once, and says how to preload it."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from ddp_launch.launcher import RANK_VARIABLES
from ddp_recorders.native import functions
from ddp_watchdog.journal.c_layout import c_header
from ddp_watchdog.journal.exit_record import DUMP_SIGNAL
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.elf import needed_libraries

_HERE = Path(__file__).absolute().parent
_SOURCES = _HERE / "c"
_PRELOAD, _RECORDER = "preload.so", "recorder.so"
_OPTIONS = ["-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread"]
_DEADLINE_S = 120
_MPI_CURE = "Install a C compiler and MPI's headers, or set MPICC to your MPI's mpicc."
_CACHE_CURE = "Set XDG_CACHE_HOME to a folder that every host sees, with no space or colon in it."


class _NotBuilt(Exception):
    """The message says why, and what to do."""


def preload_variables(say: Callable[[str], None]) -> dict[str, str]:
    """What to add to a command's environment. If it cannot be built, `say` is told why."""
    try:
        library = str(_built() / _PRELOAD)
    except _NotBuilt as reason:
        say(f"ddp: warning: MPI calls from compiled code are not watched: {reason}")
        return {}
    others = [name for name in re.split("[ :]", os.environ.get("LD_PRELOAD", "")) if name]
    # We come before other profilers, whose calls to MPI's own names would pass us by.
    preloaded = ":".join([library, *(name for name in others if name != library)])
    # A program built with the address sanitizer would refuse to start with us ahead of it.
    sanitizer = ":".join(filter(None, ["verify_asan_link_order=0", os.environ.get("ASAN_OPTIONS")]))
    return {"LD_PRELOAD": preloaded, "ASAN_OPTIONS": sanitizer}


def _built() -> Path:
    compiler = _find_compiler()
    header = _run([compiler, "-E", "-dD", "-x", "c", "-"], "#include <mpi.h>\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    folder = cache / "mpi-ddp" / f"recorder-{_key(compiler, header)}"
    if re.search("[ :]", str(folder)):
        raise _NotBuilt(f"the loader cannot preload a library from {folder.parent}. {_CACHE_CURE}")
    try:
        if not (folder / _PRELOAD).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with (
                (folder / "lock").open("w") as lock,
                tempfile.TemporaryDirectory(dir=folder) as aside,
            ):
                # The lock only saves work. Without it, launches build aside and get equal files.
                with ignoring(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if not (folder / _PRELOAD).exists():
                    _build(compiler, header, Path(aside), folder)
                    for name in (_RECORDER, _PRELOAD):
                        os.replace(Path(aside, name), folder / name)
    except OSError as error:
        raise _NotBuilt(f"cannot write to {folder} ({error.strerror}). {_CACHE_CURE}") from None
    return folder


def _find_compiler() -> str:
    name = os.environ.get("MPICC") or "mpicc"
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if not (found := shutil.which(name, path=path)):
        raise _NotBuilt(f"there is no {name} to build the recorder with. {_MPI_CURE}")
    return os.path.abspath(found)


def _key(compiler: str, header: str) -> str:
    """The preprocessed header has the compiler's version, the processor's kind and MPI's."""
    files = [*sorted(_SOURCES.iterdir()), _HERE / "functions.py", _HERE / "building.py"]
    facts = [
        compiler,
        header,
        c_header(),
        sys.executable,
        str(_HERE),
        os.confstr("CS_GNU_LIBC_VERSION"),
    ]
    facts += [file.read_text() for file in files]
    return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()


def _build(compiler: str, header: str, aside: Path, folder: Path) -> None:
    found = functions.declared_in(header)
    settings = {
        "FUNCTIONS": str(len(found)),
        "DUMP_SIGNAL": str(int(DUMP_SIGNAL)),
        "RANK_VARIABLES": _strings(RANK_VARIABLES),
        "COMPILER": _strings([compiler]),
        "PYTHON_PATH": _strings([sys.executable]),
        "HELPER_PATH": _strings([_HERE / "helper.py"]),
        "PRELOAD_PATH": _strings([folder / _PRELOAD]),
        "RECORDER_PATH": _strings([folder / _RECORDER]),
    }
    (aside / "settings.h").write_text("".join(f"#define {k} {v}\n" for k, v in settings.items()))
    (aside / "layout.h").write_text(c_header())
    (aside / "table_rows.h").write_text(functions.table_rows(found))
    (aside / "entry_points.h").write_text(functions.entry_points(found))

    def link(name: str, sources: Iterable[Path]) -> list[str]:
        """Returns the libraries that the new one needs."""
        # Without --as-needed, mpicc would link MPI to the preloaded library too.
        options = [*_OPTIONS, f"-I{aside}", "-o", str(aside / name), "-Wl,--as-needed"]
        _run([compiler, *options, *map(str, sources), "-ldl"])
        return needed_libraries(str(aside / name))

    needed = link(_RECORDER, sorted(set(_SOURCES.glob("*.c")) - {_SOURCES / "preload.c"}))
    if not (mpi := [name for name in needed if "mpi" in name]):
        raise _NotBuilt(f"{compiler} links no shared MPI library. Set MPICC to one that does.")
    with (aside / "settings.h").open("a") as file:
        file.write(f"#define RECORDERS_LIBRARIES {_strings(mpi)}\n")
    if set(link(_PRELOAD, [_SOURCES / "preload.c"])) & set(mpi):
        raise _NotBuilt(f"{compiler} would load MPI into every process. Set MPICC to another.")


def _strings(values: Iterable[object]) -> str:
    return ", ".join(json.dumps(str(value), ensure_ascii=False) for value in values)


def _run(command: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_DEADLINE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NotBuilt(f"{command[0]} did not run ({error}). {_MPI_CURE}") from None
    if done.returncode:
        lines = [line.strip() for line in done.stderr.splitlines() if re.search(r"\w", line)]
        complaint = next((line for line in lines if "error" in line), " ".join(lines[:2]))
        raise _NotBuilt(f"{command[0]} failed ({complaint or 'with no message'}). {_MPI_CURE}")
    return done.stdout
