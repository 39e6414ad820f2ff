"""Samples the Python stacks of ranks and their children from outside."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass, field
from pathlib import Path

from ddp_watchdog import last_words
from ddp_watchdog.evidence import Frame, Stack
from ddp_watchdog.processes import Process
from ddp_watchdog.spool import RankFiles

_DEADLINE_S = 2.0
_DUMP_DEADLINE_S = 1.0
_MOST_CHILDREN = 16


@dataclass(frozen=True)
class Sample:
    stack: Stack = ()
    note: str = ""  # why the stack is missing, or came from the fallback
    children: dict[int, Stack] = field(default_factory=dict)

    @property
    def at_debugger_prompt(self) -> bool:
        return any(Path(frame.file).name == "bdb.py" for frame in self.stack)


class _NoStack(Exception):
    pass


def sample_rank(process: Process, files: RankFiles, may_signal: bool) -> Sample:
    """`may_signal` allows the fallback, which can cut short a system call of the rank's."""
    note = ""
    try:
        stack = _py_spy(process)
    except _NoStack as reason:
        stack = _faulthandler(process, files) if may_signal else ()
        note = f"{reason}; " + ("faulthandler gave this" if stack else "there is no other source")
    children = {}
    for child in process.descendants()[:_MOST_CHILDREN]:
        try:
            children[child.pid] = () if note else _py_spy(child)
        except _NoStack:
            children[child.pid] = ()
    return Sample(stack, note, children)


def _py_spy(process: Process) -> Stack:
    beside_python = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable)]
    program = shutil.which("py-spy", path=os.pathsep.join([*os.get_exec_path(), *beside_python]))
    if program is None:
        raise _NoStack("py-spy is not installed")
    # Non-blocking never suspends the rank, and works on a stopped one. It can fail while the
    # stack changes under it, hence the further tries.
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(process.pid)]
    complaint = ""
    for _ in range(3):
        try:
            done = subprocess.run(command, capture_output=True, timeout=_DEADLINE_S)
        except subprocess.TimeoutExpired:
            raise _NoStack(f"py-spy gave no answer in {_DEADLINE_S:g} s") from None
        except OSError as error:
            raise _NoStack(f"py-spy did not start ({error.strerror})") from None
        if stack := _main_thread(done.stdout, process.pid):
            return stack
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise _NoStack(f"py-spy failed ({complaint or 'no Python frames'})")


def _main_thread(output: bytes, pid: int) -> Stack:
    try:
        threads = json.loads(output)
        named = [t for t in threads if t["os_thread_id"] == pid or t["thread_name"] == "MainThread"]
        # Without ptrace py-spy may know neither. The oldest thread, which it lists last, is main.
        frames = (named or threads)[-1]["frames"]
        # Bare function names, as tracebacks have them.
        return tuple(Frame(f["filename"], f["line"], f["name"].split(".")[-1]) for f in frames)
    except (ValueError, LookupError, TypeError):
        return ()


def _faulthandler(process: Process, files: RankFiles) -> Stack:
    earlier = last_words.read_dump(files.requested_dump)
    process.send(last_words.DUMP_SIGNAL)
    deadline = time.monotonic() + _DUMP_DEADLINE_S
    dump = earlier
    while time.monotonic() < deadline:
        time.sleep(0.05)
        previous, dump = dump, last_words.read_dump(files.requested_dump)
        if dump == previous != earlier:
            break
    return last_words.main_stack(dump[len(earlier) :])
