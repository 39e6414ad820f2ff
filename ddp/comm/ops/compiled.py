"""The inner loops in C, built with the host's own compiler. Python can do all that they do."""

import ctypes
import functools
import os
import shlex
import threading
from pathlib import Path

from ddp_watchdog.journal.c_layout import c_header
from ddp_watchdog.journal.writer import Journal
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.native import compiling

_SOURCES = sorted(Path(__file__).with_name("c").glob("*.[ch]"))
_NAME = "loops.so"
# Integers wrap, and each operation on floats is rounded, as in NumPy.
_OPTIONS = [*compiling.OPTIONS, "-O3", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing"]


@functools.cache
def compiled_loops(journal: Journal) -> ctypes.CDLL | None:
    """Build and load the loops. Returns None if that fails, and the debug log says why."""
    # Only the main thread sets the phase. Another might undo a change that the program has made.
    is_main = threading.current_thread() is threading.main_thread()
    outer_phase = journal.phase
    if is_main:
        journal.phase = "compiling", 2 * compiling.DEADLINE_S
    try:
        with ignoring(compiling.NotBuilt, OSError, ValueError):
            return ctypes.CDLL(str(_built()))
        return None
    finally:
        if is_main:
            journal.phase = outer_phase


def _built() -> Path:
    """Return the path of the library in the cache, and build it if it is not there."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_OPTIONS]
    cache_key = [*command, c_header(), *(source.read_text() for source in _SOURCES)]
    folder = compiling.cache_folder("loops", cache_key)

    def build(scratch: Path) -> None:
        (scratch / "layout.h").write_text(c_header())
        sources = (str(source) for source in _SOURCES if source.suffix == ".c")
        files = [f"-I{scratch}", "-o", str(scratch / _NAME), *sources]
        compiling.run_compiler([*command, *files], "Set CC to a C compiler.")

    compiling.build_once(folder, [_NAME], build)
    return folder / _NAME
