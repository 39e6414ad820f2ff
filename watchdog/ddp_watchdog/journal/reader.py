"""Reads a journal from outside its rank."""

import functools
import json
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_watchdog.journal import layout as at
from ddp_watchdog.journal.folder import RankFiles
from ddp_watchdog.journal.training_log import TrainingLogReader
from ddp_watchdog.model.evidence import Call, Counts, Frame, Kind, Teardown, Traffic
from ddp_watchdog.model.log import ignoring


class _Damaged(Exception):
    """The bytes are not a whole journal, perhaps only for a moment."""


@dataclass
class JournalContents:
    """What one reading of a journal gave, with its communicators' members."""

    facts: dict[str, Any]  # fields of a RankSnapshot
    groups: dict[str, Sequence[int]] = field(default_factory=dict)


class JournalReader:
    """Reads one rank's journal again and again, remembering what cannot change."""

    def __init__(self, files: RankFiles) -> None:
        self._files = files
        self._functions: dict[int, list[Any]] = {}  # file, name, and where lines start
        self._sites: dict[tuple[int, int], Frame | None] = {}
        self._groups: dict[int, Sequence[int]] = {at.NONE: ()}

    def read(self) -> JournalContents | None:
        """Return None for a file that is missing or damaged."""
        for _ in range(3):  # a rank may be in the middle of a record
            with ignoring(OSError, ValueError, TypeError, LookupError, struct.error, _Damaged):
                return self._decode(*self._fetch())
        return None

    @functools.cached_property
    def _descriptor(self) -> int:
        """The open journal. It is kept open, since a rank may outlive its journal's folder."""
        descriptor = os.open(self._files.journal, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    @functools.cached_property
    def training(self) -> TrainingLogReader:
        return TrainingLogReader(self._descriptor)

    def _fetch(self) -> tuple[bytes, bytes, bytes, bytes]:
        """Read the header, the channels, the thread logs and the counts of messages.

        The header is read first, so that the counts are final if it says "finalising".
        """
        descriptor = self._descriptor
        header = os.pread(descriptor, at.HEADER_BYTES, 0)
        words = memoryview(header).cast("q")
        channels = words[at.CHANNELS_USED]
        thread_logs = words[at.THREAD_LOGS_USED]
        sane = 0 <= channels <= at.CHANNELS and 0 <= thread_logs <= at.THREAD_LOGS
        peer_bytes = os.fstat(descriptor).st_size - at.PEERS_START
        if words[at.MAGIC_AT] != at.MAGIC or not sane or peer_bytes <= 0:
            raise _Damaged
        return (
            header,
            os.pread(descriptor, channels * at.CHANNEL.size, at.HEADER_BYTES),
            os.pread(descriptor, thread_logs * at.THREAD_LOG_BYTES, at.THREAD_LOGS_START),
            os.pread(descriptor, peer_bytes, at.PEERS_START),
        )

    def _decode(
        self, header: bytes, channels: bytes, thread_logs: bytes, peers: bytes
    ) -> JournalContents:
        words = memoryview(header).cast("q")
        names = []
        counts = {}
        groups = {}
        for channel in at.CHANNEL.iter_unpack(channels):
            entered, completed, trusted, group, timeout_ms, padded = channel
            names.append(name := _text(padded))
            counts[name] = Counts(entered, completed, trusted, timeout_ms / 1000)
            if group:
                if group not in self._groups:
                    self._groups[group] = self._members(group)
                groups[name] = self._groups[group]
        phase_ms = _optional(words[at.PHASE_MS])
        every_peer = enumerate(struct.iter_unpack("qqq", peers), start=-1)
        facts: dict[str, Any] = {
            "finalising": bool(words[at.FINALISING]),
            "teardown": Teardown(words[at.TEARDOWN]),
            "step": _optional(words[at.LATEST_STEP]),
            "phase": _text(header[at.PHASE_NAME]),
            "phase_timeout_s": None if phase_ms is None else phase_ms / 1000,
            "looked_at": memoryview(header).cast("d")[at.LOOKED_AT],
            "forgot_communicators": bool(words[at.FORGOT]),
            "waits_for_gpu": bool(words[at.GPU_WAITS]),
            "gpu_is_behind": bool(words[at.GPU_BEHIND]),
            "library_failure": at.LIBRARY_FAILURES[words[at.LIBRARY_FAILURE]],
            "may_move_on": not words[at.ONE_THREAD] or words[at.JOINING] == at.WITH_TIMEOUT,
            "counts": counts,
            "traffic": {peer: Traffic(*row) for peer, row in every_peer if any(row)},
        }
        facts |= self._thread_logs(thread_logs, names, joining=bool(words[at.JOINING]))
        if facts["step"] is None and (step := words[at.COUNTED_STEP]):
            facts |= {"step": step, "step_is_counted": True}
            for calls in ("waits", "polled"):
                facts[calls] = tuple(call._replace(step=step) for call in facts[calls])
        # A thread that has no thread log shows its progress only in the counts.
        facts["progress"] = hash((facts["progress"], channels, peers))
        return JournalContents(facts, groups)

    def _members(self, group: int) -> Sequence[int]:
        """Load a group's members. None are left once the folder has gone, as the job has ended."""
        try:
            return self._files.load_group(group)
        except FileNotFoundError:
            if self._files.journal.exists():
                raise
            return ()

    def _thread_logs(self, thread_logs: bytes, names: list[str], joining: bool) -> dict[str, Any]:
        """Decode the thread logs into the fields of a `RankSnapshot`."""
        recent: list[Call] = []
        waits: list[Call] = []
        polled: list[Call] = []
        waiting_threads = []
        polling_threads = []
        progress = []
        polls = 0
        for start in range(0, len(thread_logs), at.THREAD_LOG_BYTES):
            thread_log = memoryview(thread_logs)[start : start + at.THREAD_LOG_BYTES]
            words = thread_log.cast("q")
            records = thread_log[at.THREAD_LOG_HEADER_BYTES :]
            first_open = words[at.FIRST_OPEN]
            role = words[at.ROLE]
            main = joining if role == at.Role.WORKER else role != at.Role.OTHER
            ring = dict(self._calls(records[: at.RING * at.RECORD.size], names, main))
            recent += ring.values()
            progress.append((first_open, max(ring, default=0), words[at.POLLS] > 0))
            if first_open:
                waiting_threads.append(words[at.THREAD])
                if first_open not in ring:
                    raise _Damaged
                if joining or role != at.Role.BACKGROUND:
                    either = bool(words[at.EITHER])
                    waits += [
                        c._replace(either=either)
                        for n, c in sorted(ring.items())
                        if n >= first_open
                    ]
            elif words[at.POLLS]:
                polling_threads.append(words[at.THREAD])
                polls += words[at.POLLS]
                area = records[at.RING * at.RECORD.size :][: words[at.POLLED] * at.RECORD.size]
                polled += [call._replace(either=True) for _, call in self._calls(area, names, main)]
        # A failed test has no source line and no time, so take those of the call that it tests for.
        made = {(c.comm, c.op, c.seq, c.peer): c for c in recent if polled}
        originals = [made.get((c.comm, c.op, c.seq, c.peer), c) for c in polled]
        polled = [
            call._replace(site=original.site, started=original.started)
            for call, original in zip(polled, originals, strict=True)
        ]
        return {
            "recent": tuple(sorted(recent, key=lambda call: call.started)),
            "waits": tuple(waits),
            "polled": tuple(polled),
            "polls": polls,
            "waiting_threads": tuple(waiting_threads),
            "polling_threads": tuple(polling_threads),
            "progress": tuple(progress),
        }

    def _calls(
        self, records: memoryview, names: list[str], main: bool
    ) -> Iterator[tuple[int, Call]]:
        """Yield each whole record's number and call. Empty and half-written ones are skipped."""
        for record in at.RECORD.iter_unpack(records):
            number, started, ended, seq, history, channel, peer, tag, site, offset, text, again = (
                record
            )
            if number and number == again:
                kind, step, size, op, label, arguments = _description(text)
                if 0 <= channel < len(names):
                    comm = names[channel]
                else:  # its counts are not kept
                    comm = ""
                    kind = max(kind, Kind.SHARED)
                frame = self._site(site, offset) if site else None
                call = Call(
                    op=op,
                    seq=seq,
                    label=label,
                    step=step,
                    comm=comm,
                    bytes=size,
                    kind=kind,
                    peer=peer,
                    tag=tag,
                    arguments=arguments,
                    history=history,
                    site=frame,
                    started=started,
                    ended=ended,
                    main=main,
                )
                yield number, call

    def _site(self, site: int, instruction: int) -> Frame | None:
        """Turn a record's function number and instruction offset into a frame."""
        if (site, instruction) not in self._sites:
            if site not in self._functions:
                with ignoring(OSError, ValueError), self._files.sites.open() as file:
                    self._functions.update((row[0], row[1:]) for row in map(json.loads, file))
            frame = None
            if site in self._functions and site < 0:  # a compiled program or library
                frame = Frame(self._functions[site][0], 0, hex(instruction & 0xFFFFFFFF))
            elif site in self._functions:
                path, name, lines = self._functions[site]
                frame = Frame(path, [n for start, n in lines if start <= instruction][-1], name)
            self._sites[site, instruction] = frame
        return self._sites[site, instruction]


@functools.lru_cache(maxsize=4096)
def _description(packed: bytes) -> tuple[Kind, int | None, int, str, str, str]:
    kind, step, size, op, label, arguments = at.DESCRIPTION.unpack_from(packed)
    return Kind(kind), _optional(step), size, _text(op), _text(label), _text(arguments)


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="ignore")


def _optional(word: int) -> int | None:
    return None if word == at.NONE else word
