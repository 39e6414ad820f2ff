"""A rank's record of its calls, in a memory-mapped file.

Writing takes no system call and no lock. Another process can read the file while the rank holds
the GIL, is stopped, or is dead. Counters are aligned words, so they are never seen half written;
call records carry a checksum instead.
"""

import itertools
import mmap
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.evidence import Call, Counts

_MAGIC = int.from_bytes(b"ddpjrnl1", "little")
_WORD = 8
_NONE = -1

_MAGIC_WORD, _FINALISING, _STEP, _LATEST_STEP, _JOINING, _PHASE_MS = range(6)
_PHASE_NAME = slice(64, 128)
_HEADER_BYTES = 128

# order, seq, step, bytes, background, op, communicator, label
_RECORD = struct.Struct("<qqqq?19s24s80s")
_RECORD_BYTES = _RECORD.size + 4
# A channel is one communicator: its two counts, then its latest call.
_CHANNEL_BYTES = 2 * _WORD + _RECORD_BYTES
_CHANNELS = 256
_RING_START = _HEADER_BYTES + (_CHANNELS + 1) * _CHANNEL_BYTES  # the extra channel is never read
_RING_RECORDS = 32
_SIZE = _RING_START + _RING_RECORDS * _RECORD_BYTES


class Journal:
    """The writing end. With no path it records into private memory that nobody reads."""

    def __init__(self, path: Path | None) -> None:
        self._order = itertools.count(1)
        self._spare = list(range(_CHANNELS))
        self._phase: tuple[str, float | None] = ("", None)
        self._attach(_map_file(path) if path else mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE))

    def _attach(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._words = memoryview(memory).cast("q")
        self._words[_STEP] = self._words[_LATEST_STEP] = self._words[_PHASE_MS] = _NONE
        self._words[_MAGIC_WORD] = _MAGIC

    def let_go(self) -> None:
        """Stop writing to the file, which a forked child shares with its parent."""
        self._attach(mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE))

    def open_channel(self) -> int:
        return self._spare.pop(0) if self._spare else _CHANNELS

    def close_channel(self, channel: int) -> None:
        if channel < _CHANNELS:
            start = _HEADER_BYTES + channel * _CHANNEL_BYTES
            self._memory[start : start + _CHANNEL_BYTES] = bytes(_CHANNEL_BYTES)
            self._spare.append(channel)

    def begin(
        self, channel: int, comm: str, seq: int, op: str, label: str, size: int, background: bool
    ) -> None:
        order = next(self._order)
        texts = op.encode(), comm.encode(), label.encode(errors="replace")
        record = _RECORD.pack(order, seq, self._words[_STEP], size, background, *texts)
        record += zlib.crc32(record).to_bytes(4, "little")
        start = _HEADER_BYTES + channel * _CHANNEL_BYTES
        self._memory[start + 2 * _WORD : start + _CHANNEL_BYTES] = record
        self._words[start // _WORD] = seq
        start = _RING_START + order % _RING_RECORDS * _RECORD_BYTES
        self._memory[start : start + _RECORD_BYTES] = record

    def end(self, channel: int, seq: int) -> None:
        self._words[(_HEADER_BYTES + channel * _CHANNEL_BYTES) // _WORD + 1] = seq

    @property
    def step(self) -> int | None:
        return _optional(self._words[_STEP])

    @step.setter
    def step(self, step: int | None) -> None:
        self._words[_STEP] = _NONE if step is None else step
        if step is not None:
            # For reports: an exception has left the loop by the time it is recorded.
            self._words[_LATEST_STEP] = step

    @property
    def phase(self) -> tuple[str, float | None]:
        """The name and the timeout of the current stretch."""
        return self._phase

    @phase.setter
    def phase(self, phase: tuple[str, float | None]) -> None:
        name, timeout_s = self._phase = phase
        self._memory[_PHASE_NAME] = struct.pack("64s", name.encode(errors="replace"))
        self._words[_PHASE_MS] = _NONE if timeout_s is None else int(min(timeout_s, 1e12) * 1000)

    def mark_joining(self, joining: bool) -> None:
        """Say whether the rank's own code is waiting for its background calls."""
        self._words[_JOINING] = joining

    def mark_finalising(self) -> None:
        self._words[_FINALISING] = True


@dataclass(frozen=True)
class JournalContents:
    finalising: bool
    step: int | None
    phase: str
    phase_timeout_s: float | None
    counts: dict[str, Counts]
    waits: tuple[Call, ...]
    recent: tuple[Call, ...]


def read_journal(path: Path) -> JournalContents | None:
    """Return None for a file that is missing, damaged or caught in mid-write."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if len(data) != _SIZE or (words := memoryview(data).cast("q"))[_MAGIC_WORD] != _MAGIC:
        return None
    counts, waits = {}, []
    for start in range(_HEADER_BYTES, _RING_START - _CHANNEL_BYTES, _CHANNEL_BYTES):
        entered, completed = words[start // _WORD], words[start // _WORD + 1]
        if not entered:
            continue
        if (record := _decode(data, start + 2 * _WORD)) is None:
            return None
        _, call, background = record
        counts[call.comm] = Counts(entered, completed)
        if call.seq > completed and (words[_JOINING] or not background):
            waits.append(call)
    ring = filter(None, (_decode(data, at) for at in range(_RING_START, _SIZE, _RECORD_BYTES)))
    phase_ms = _optional(words[_PHASE_MS])
    return JournalContents(
        finalising=bool(words[_FINALISING]),
        step=_optional(words[_LATEST_STEP]),
        phase=_text(data[_PHASE_NAME]),
        phase_timeout_s=None if phase_ms is None else phase_ms / 1000,
        counts=counts,
        waits=tuple(waits),
        recent=tuple(call for _, call, _ in sorted(ring, key=lambda record: record[0])),
    )


def _decode(data: bytes, start: int) -> tuple[int, Call, bool] | None:
    end = start + _RECORD.size
    if zlib.crc32(data[start:end]) != int.from_bytes(data[end : end + 4], "little"):
        return None
    order, seq, step, size, background, op, comm, label = _RECORD.unpack_from(data, start)
    return order, Call(_text(op), seq, _text(label), _optional(step), _text(comm), size), background


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")


def _optional(word: int) -> int | None:
    return None if word == _NONE else word


def _map_file(path: Path) -> mmap.mmap:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        # Reserve the pages now: touching one on a full file system is a bus error.
        os.posix_fallocate(descriptor, 0, _SIZE)
        return mmap.mmap(descriptor, _SIZE)
    finally:
        os.close(descriptor)
