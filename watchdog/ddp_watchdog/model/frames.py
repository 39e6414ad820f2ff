"""Picks the line of a stack that a person should look at."""

import functools
import glob
import itertools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType

from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.model.log import ignoring

# The job's Python need not be ours, so its files are known by the form of their paths.
_STANDARD_LIBRARY = re.compile(r"/lib(64)?/((python|pypy)3\.\d+t?|python3\d+t?\.zip)/")
_RUNPY = re.compile(rf"<frozen runpy>|{_STANDARD_LIBRARY.pattern}runpy\.py$")
# A library with no lines, or a header of the system or the compiler that was inlined.
_COMPILED_LIBRARY = re.compile(r"\.so(\.\d+)*$|^/usr/(local/)?include/|/include/c\+\+/|/lib/gcc/")
# In a traceback, an extension made with Cython has the paths of the place where it was built.
_CYTHON_SOURCE = re.compile(r"[^/].*\.p(yx|xi|xd)")
_USERS, _OURS, _A_LIBRARYS, _PYTHONS = range(4)  # whose code a frame is in
_MAINS = ("main", "MAIN__")
# Each package comes with a file of its own, since a user's package may have the same name.
_OUR_PACKAGES = {
    "ddp": "mpi_library.py",
    "ddp_launch": "checkpoint_store.py",
    "ddp_watchdog": "model/frames.py",
}
_RECORDERS = "ddp_watchdog/recorders/"
_OUR_PROGRAMS = re.compile(r"/ddp/(train|bench|doctor)/")

Site = tuple[tuple[CodeType, int], ...]
# Its code, which keeps its id taken, and for the user's the lines found so far, by instruction.
_Function = tuple[CodeType, dict[int, tuple[CodeType, int]] | None]
# By the id of the code. ddp/comm/ops/c/repeating.c reads it too.
known_functions: dict[int, _Function] = {}
_MOST_FUNCTIONS = 4096


def telling_frame(stack: Stack) -> Frame | None:
    """The innermost frame of the user's code; failing that, of ours; then of any package."""
    # A project that was installed with pip is known by the program having started in it.
    outermost = next((frame for frame in reversed(stack) if _remoteness(frame) < _PYTHONS), None)
    project = outermost and not is_ours(outermost) and _package_of(outermost.file)

    def remoteness(frame: Frame) -> float:
        in_project = project and _package_of(frame.file) == project
        return min(_remoteness(frame), _USERS + 0.5) if in_project else _remoteness(frame)

    return min(stack, key=lambda frame: (_vagueness(frame), remoteness(frame)), default=None)


def _vagueness(frame: Frame) -> int:
    """Without lines, a function of a library says more than `main`, and `main` than no name."""
    if frame.line:
        return 0
    return 2 if frame.function.startswith(("??", "0x")) else int(frame.function in _MAINS)


def shows_the_program(stack: Stack) -> bool:
    """It does not while Python shuts down, or while a hook of ours records the program's end."""
    owners = [owner for owner in map(_remoteness, stack) if owner != _PYTHONS]
    in_our_program = any(is_ours(frame) and _OUR_PROGRAMS.search(frame.file) for frame in stack)
    return _USERS in owners or owners[-1:] == [_A_LIBRARYS] or in_our_program


def below_users_code(stack: Stack) -> Stack:
    """The frames of the libraries that the user's innermost line has called."""
    return tuple(itertools.takewhile(lambda frame: _remoteness(frame) != _USERS, stack))


def as_stack(walked: Iterable[tuple[FrameType, int]]) -> Stack:
    return tuple(Frame(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in walked)


def users_lines() -> Site:
    """The two innermost lines of the user's code that led here. Quick enough for every call."""
    try:
        frame: FrameType | None = sys._getframe(2)
    except ValueError:  # our caller was called from C++, on a thread of its own
        return ()
    first = None
    while frame:
        _, lines = known_functions.get(id(frame.f_code)) or _note_function(frame.f_code)
        if lines is not None:
            if not (line := lines.get(frame.f_lasti)):
                line = lines[frame.f_lasti] = frame.f_code, frame.f_lineno or 0
            if first:
                return first, line
            first = line
        frame = frame.f_back
    return (first,) if first else ()


def _note_function(code: CodeType) -> _Function:
    if len(known_functions) >= _MOST_FUNCTIONS:
        known_functions.clear()
    function: _Function = code, {} if is_users_file(code.co_filename) else None
    return known_functions.setdefault(id(code), function)


def is_users_file(file: str) -> bool:
    """Whether it is neither ours, nor Python's, nor of a library that came from an index."""
    return _remoteness(Frame(file, 0, "")) == _USERS


def site_text(site: Site) -> str:
    lines = (f"{os.path.basename(code.co_filename)}:{line}" for code, line in site)
    return ", called from ".join(lines) or "an unknown line"


def stack_of(error: BaseException) -> Stack:
    return as_stack(traceback.walk_tb(error.__traceback__))[::-1]


def without_interception(stack: Stack) -> Stack:
    """Without the frames that `ddp.watch` puts around a program and its calls."""
    return tuple(frame for frame in stack if not (_intercepts(frame) or _RUNPY.search(frame.file)))


def called_back_from_mpi(stack: Stack) -> bool:
    """Whether the program's own code runs inside a call, as a reduction or a __reduce__ does."""
    inner = itertools.takewhile(lambda frame: not _intercepts(frame), stack)
    wrapped = any(_path_in_our_packages(f.file).startswith(f"{_RECORDERS}mpi/") for f in stack)
    return wrapped and any(_remoteness(frame) == _USERS for frame in inner)


def _intercepts(frame: Frame) -> bool:
    return _path_in_our_packages(frame.file).startswith(("ddp/watch/", _RECORDERS))


def is_ours(frame: Frame) -> bool:
    """Whether the frame is in mpi-ddp, wherever the job has that installed."""
    return bool(_path_in_our_packages(frame.file))


@functools.lru_cache(maxsize=4096)
def _path_in_our_packages(file: str) -> str:
    """Return a path such as ddp/train/options.py for a file of ours, and "" for any other."""
    for package, landmark in _OUR_PACKAGES.items():
        parent, found, rest = file.rpartition(f"/{package}/")
        if found and _exists(f"{parent}/{package}/{landmark}"):
            return f"{package}/{rest}"
    return ""


@functools.cache
def _exists(path: str) -> bool:
    return os.path.exists(path)


def line_text(frame: Frame) -> str:
    """Compiled code without debug symbols has only the name of its program or library."""
    name = os.path.basename(frame.file)
    return f"{name}:{frame.line}" if frame.line else name


def place_text(frame: Frame) -> str:
    return f"{line_text(frame)} in {frame.function}"


def source_line(frame: Frame) -> str:
    return linecache.getline(frame.file, frame.line).strip() if frame.line else ""


def _remoteness(frame: Frame) -> int:
    if is_ours(frame):
        return _OURS
    if _COMPILED_LIBRARY.search(frame.file) or _CYTHON_SOURCE.fullmatch(frame.file):
        return _A_LIBRARYS
    if package := _package_of(frame.file):
        return _USERS if _was_installed_from_source(package) else _A_LIBRARYS
    is_pythons = frame.file.startswith("<frozen") or _STANDARD_LIBRARY.search(frame.file)
    return _PYTHONS if is_pythons or _is_entry_script(frame) else _USERS


def _is_entry_script(frame: Frame) -> bool:
    """Whether it is a script that pip has put into an environment, such as `bin/torchrun`."""
    folder, name = os.path.split(frame.file)
    in_bin = frame.function == "<module>" and folder.endswith("/bin") and "." not in name
    return in_bin and _holds_a_python(os.path.dirname(folder))


@functools.cache
def _holds_a_python(prefix: str) -> bool:
    return _exists(f"{prefix}/pyvenv.cfg") or any(glob.iglob("lib*/python3*", root_dir=prefix))


def _package_of(file: str) -> str:
    """The path of the installed package that holds this file, if one does."""
    match = re.match(r".*/(site|dist)-packages/[^/]+", file)
    return match[0] if match else ""


@functools.cache
def _was_installed_from_source(package: str) -> bool:
    """Whether pip installed it from a folder or a repository, which it records (PEP 610)."""
    packages, name = os.path.split(package)
    prefix = name if name.endswith(".py") else f"{name}/"
    for found in glob.iglob("*.dist-info/direct_url.json", root_dir=packages):
        origin = Path(packages, found)
        with ignoring(OSError):
            by_hand = "archive_info" not in origin.read_text()
            by_hand &= origin.with_name("INSTALLER").read_text().strip() != "conda"
            if by_hand and f"\n{prefix}" in f"\n{origin.with_name('RECORD').read_text()}":
                return True
    return False
