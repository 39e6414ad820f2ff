"""Samples a Python process's main thread many times a second, without pausing it."""

import tempfile
from pathlib import Path

import msgspec

from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import run_py_spy
from ddp_watchdog.system.unwinder import NoStack

_TO_START_S = 10.0


class _Frame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _Thread(msgspec.Struct):
    name: str
    samples: list[list[int]]  # each is a stack, outermost first, as places in the list of frames


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Recording(msgspec.Struct):
    """What py-spy writes in speedscope's format."""

    profiles: list[_Thread]
    shared: _Shared


def record(process: Process, seconds: float, per_second: float) -> list[Stack]:
    """Return the stacks in the order of time, or none if py-spy cannot read the process."""
    options = ["record", "--nonblocking", "--idle", "--full-filenames", "--format=speedscope"]
    options += [f"--duration={round(seconds)}", f"--rate={max(round(per_second), 1)}"]
    with ignoring(NoStack, OSError, ValueError), tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "samples.json")
        run_py_spy(process, *options, f"--output={path}", deadline_s=2 * seconds + _TO_START_S)
        recording = msgspec.json.decode(path.read_bytes(), type=_Recording)
        frames = [
            Frame(frame.file or "", frame.line or 0, frame.name.split(".")[-1])
            for frame in recording.shared.frames
        ]
        # In a forked worker, the main thread has the name of the thread that forked.
        main = max(
            recording.profiles,
            key=lambda thread: (f" {process.pid} " in thread.name, "MainThread" in thread.name),
        )
        return [tuple(frames[place] for place in sample[::-1]) for sample in main.samples if sample]
    return []
