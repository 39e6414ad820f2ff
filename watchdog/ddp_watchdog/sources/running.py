"""The `RunningSource` for ranks that keep a journal."""

import itertools
import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

import msgspec

from ddp_watchdog.journal.reader import JournalReader
from ddp_watchdog.model.evidence import Call, Frame
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.model.training import Note, Round
from ddp_watchdog.model.trends import Doing, Limit, Line, Reading, SampleRequest, Samples
from ddp_watchdog.sources.journal_source import JournalSource
from ddp_watchdog.sources.stacks.profiles import profile_rank
from ddp_watchdog.system import adapters, cores, memory
from ddp_watchdog.system.connections import LinkMeter

_NOTE_TYPES = {kind.__name__: kind for kind in get_args(Note)}
_SAMPLES = 300  # of each rank's stack
_LOOKS_AT_LINKS, _LOOKS_PER_READING = 100, 10
_MOST_ROUNDS = 256
_MOST_LINKS = 4


class JournalReadings:
    """Reads the times and notes in the journals of `source`, and what the kernel counts."""

    def __init__(self, source: JournalSource) -> None:
        self._source = source

    def reading(self, rank: int) -> Reading:
        process = self._source.process(rank)
        ranks = {identity.pid for identity in self._source.identities.values()}
        workers = [child for child in process.children() if child.pid not in ranks]
        virtual, resident = memory.sizes(process)
        return Reading(
            self._source.reader(rank).training.account(),
            queued_s=cores.queued_s(process),
            resident_bytes=resident + sum(memory.sizes(worker)[1] for worker in workers),
            virtual_bytes=virtual,
            is_bound=cores.is_bound(process),
        )

    def new_notes(self, rank: int) -> list[Note]:
        notes = []
        for line in self._source.reader(rank).training.new_notes():
            with ignoring(ValueError, LookupError, TypeError):
                kind, fields = json.loads(line)
                notes.append(msgspec.convert(fields, _NOTE_TYPES[kind]))
        return notes

    def free_bytes(self, rank: int, limit: Limit) -> int | None:
        if limit is Limit.GPU:
            return self._source.reader(rank).training.account().gpu_free_bytes
        if limit is Limit.ADDRESS_SPACE:
            return memory.free_address_space(self._source.process(rank))
        return memory.free_bytes()

    def start_sampling(self, request: SampleRequest) -> Callable[[], Samples | None]:
        taken: list[Samples] = []

        def sample() -> None:
            taken.append(probe(lambda: self._sample(request), Samples(request.id)))

        threading.Thread(target=sample, name="ddp-samples", daemon=True).start()
        return lambda: next(iter(taken), None)

    def _sample(self, request: SampleRequest) -> Samples:
        source = self._source
        processes = {rank: source.process(rank) for rank in source.identities}
        chosen = [rank for rank in request.ranks if rank in processes]
        followed = {
            rank: _Calls(JournalReader(source.folder.files(processes[rank].pid)))
            for rank in (processes if request.wants_waits else chosen)
        }
        addresses = adapters.read_addresses()
        links = LinkMeter((process.pid for process in processes.values()), addresses)
        with ThreadPoolExecutor() as pool:
            profiling = {
                rank: pool.submit(profile_rank, processes[rank], request.seconds, _SAMPLES)
                for rank in chosen
            }
            for look in range(_LOOKS_AT_LINKS if followed else 0):
                time.sleep(request.seconds / _LOOKS_AT_LINKS)
                if request.wants_waits and source.settings.route.hosts != 1:
                    probe(links.look, None)
                if look % _LOOKS_PER_READING == 0:
                    if not any(process.state() for process in processes.values()):
                        break
                    for calls in followed.values():
                        calls.read()
        profiles = {rank: future.result()[0] for rank, future in profiling.items()}
        for rank, profile in profiles.items():
            if not profile.lines:  # it is compiled, or may not be traced
                profiles[rank] = replace(profile, lines=followed[rank].lines(), are_calls=True)
        return Samples(
            request.id,
            host=source.settings.host,
            profiles=profiles,
            rounds={r: calls.rounds() for r, calls in followed.items() if request.wants_waits},
            links=links.busiest(_MOST_LINKS),
            in_transit=links.in_transit,
            addresses=addresses,
        )


class _Calls:
    """Collects a rank's steps and calls while it is sampled, since its journal keeps only a few."""

    def __init__(self, reader: JournalReader) -> None:
        self._reader = reader
        self._steps: dict[int, Round] = {}
        self._collectives: dict[str, dict[int, Round]] = defaultdict(dict)  # those of all ranks
        self._gaps: dict[float, tuple[Call, Call]] = {}  # by the start of the later call

    def read(self) -> None:
        if not (contents := self._reader.read()):
            return
        self._steps |= self._reader.training.steps()
        ended = [call for call in contents.facts["recent"] if call.ended]
        for call in ended:
            if call.collective and call.comm not in contents.groups:
                self._collectives[call.comm][call.seq] = Round(call.ended - call.started)
        pairs = itertools.pairwise(call for call in ended if call.main)
        self._gaps |= {later.started: (earlier, later) for earlier, later in pairs}

    def rounds(self) -> dict[int, Round]:
        """Return its latest steps, or if it makes none, the calls of its busiest communicator."""
        rounds = self._steps or max(self._collectives.values(), key=len, default={})
        return {number: rounds[number] for number in sorted(rounds)[-_MOST_ROUNDS:]}

    def lines(self) -> tuple[Line, ...]:
        """Return the share of the time that it spent outside calls before each line's call."""
        before_s: dict[Frame | None, float] = defaultdict(float)
        total_s = 0.0
        for earlier, later in self._gaps.values():
            before_s[later.site] += max(later.started - earlier.ended, 0)
            total_s += later.ended - earlier.ended
        return tuple(Line(site, Doing.CODE, s / total_s) for site, s in before_s.items() if total_s)
