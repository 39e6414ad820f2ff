"""Writes and reads the parts of a journal that tell of a rank's time and its training."""

import dataclasses
import json
import mmap
import os
import threading
from time import monotonic

from ddp_watchdog.journal import layout as at
from ddp_watchdog.model.training import Account, Note, Round


class TrainingLog:
    """The rank's side."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._words = memoryview(memory).cast("q")
        self._times = memoryview(memory).cast("d")
        self._lock = threading.Lock()

    def add_wait(self, started: float) -> None:
        """Count a wait for other ranks that has just ended, and that had no record of a call."""
        self._times[at.WAITED_AT] = now = monotonic()
        self._times[at.WAITED_S] += now - started

    def add_gpu_wait(self, seconds: float, since_the_last_s: float) -> None:
        """Count a wait of the GPU's stream. Both lengths are by the GPU's own clock."""
        self._times[at.GPU_WAITED_AT] += since_the_last_s
        self._times[at.GPU_WAITED_S] += seconds

    def add_input(self, seconds: float) -> None:
        self._times[at.INPUT_S] += seconds

    def add_gpu_idle(self, seconds: float) -> None:
        self._times[at.GPU_IDLE_S] += seconds

    def note_gc(self, total_s: float) -> None:
        self._times[at.GC_S] = total_s

    def note_gpu_memory(self, used: int, free: int) -> None:
        self._words[at.GPU_BYTES] = used
        self._words[at.GPU_FREE_BYTES] = free

    def end_step(self, step: int, gc_s: float) -> None:
        times = self._times
        waited_s = times[at.GPU_WAITED_S if times[at.GPU_WAITED_AT] else at.WAITED_S]
        offset = at.STEPS_START + step % at.STEPS * at.STEP_TIMES.size
        at.STEP_TIMES.pack_into(self._memory, offset, step, waited_s, times[at.INPUT_S], gc_s)

    def write(self, note: Note) -> None:
        """Add a note over the oldest. One that would take a quarter of the ring is dropped."""
        line = f"{json.dumps([type(note).__name__, note], default=dataclasses.asdict)}\n".encode()
        if len(line) > at.NOTES_BYTES // 4:
            return
        with self._lock:
            written = self._words[at.NOTES_WRITTEN]
            room = at.NOTES_BYTES - written % at.NOTES_BYTES
            for offset, piece in ((at.NOTES_BYTES - room, line[:room]), (0, line[room:])):
                start = at.NOTES_START + offset
                self._memory[start : start + len(piece)] = piece
            self._words[at.NOTES_WRITTEN] = written + len(line)


class TrainingLogReader:
    """The monitor's side, on the descriptor of an open journal."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._read_bytes = 0

    def _header(self) -> memoryview:
        return memoryview(os.pread(self._descriptor, at.HEADER_BYTES, 0))

    def account(self) -> Account:
        header = self._header()
        words = header.cast("q")
        times = header.cast("d")
        on_gpu = bool(times[at.GPU_WAITED_AT])
        return Account(
            at=times[at.GPU_WAITED_AT if on_gpu else at.WAITED_AT],
            waited_s=times[at.GPU_WAITED_S if on_gpu else at.WAITED_S],
            input_s=times[at.INPUT_S],
            gc_s=times[at.GC_S],
            gpu_idle_s=times[at.GPU_IDLE_S],
            failed_polls=words[at.FAILED_POLLS],
            on_gpu=on_gpu,
            gpu_bytes=words[at.GPU_BYTES],
            gpu_free_bytes=words[at.GPU_FREE_BYTES],
        )

    def steps(self) -> dict[int, Round]:
        """Return the seconds of each of the latest steps."""
        ring = os.pread(self._descriptor, at.STEPS * at.STEP_TIMES.size, at.STEPS_START)
        totals = {step: rest for step, *rest in at.STEP_TIMES.iter_unpack(ring) if step}
        return {
            step: Round(*(now - then for now, then in zip(own, totals[step - 1], strict=True)))
            for step, own in totals.items()
            if step - 1 in totals
        }

    def new_notes(self) -> list[bytes]:
        """Return the lines that were written since the last call, and are still there."""
        written = self._header().cast("q")[at.NOTES_WRITTEN]
        first, self._read_bytes = self._read_bytes, written
        if first == written:
            return []
        start = max(first, written - at.NOTES_BYTES)
        offset = start % at.NOTES_BYTES
        until_the_end = min(written - start, at.NOTES_BYTES - offset)
        text = os.pread(self._descriptor, until_the_end, at.NOTES_START + offset)
        text += os.pread(self._descriptor, written - start - until_the_end, at.NOTES_START)
        # The rank may have overwritten the oldest meanwhile, or be doing so now.
        oldest = self._header().cast("q")[at.NOTES_WRITTEN] - at.NOTES_BYTES * 3 // 4
        return text.splitlines() if oldest <= first else text[oldest - start :].splitlines()[1:]
