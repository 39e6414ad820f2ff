"""Sends each rank's copy of its state to a partner on the next host, while the training goes on.

The partner's slot ends up with the same bytes as the owner's, so that either will do for a
recovery. Most of rank 0's state is what every rank has. Its partner fills that in from its own
tensors, and asks only for the rest.
"""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from mpi4py import MPI

from ddp.checkpoint.companions import Change, CompanionReader, apply_changes, remove_copies
from ddp.checkpoint.slot import STEP_BYTES, Slot
from ddp.checkpoint.snapshot import Places, Tensors, form_of
from ddp.comm.core.background import threads_may_call_mpi
from ddp.comm.core.group import Group
from ddp.comm.core.waiting import wait_until

Range = tuple[int, int]  # of bytes, without the last
Guard = Callable[[], Any]  # makes a context that records an error, and goes on after its block

_OFFER, _WANTED, _DATA = range(3)  # the tags of the messages, in their order
_MESSAGE_BYTES = 64 << 20
_SHORTEST_NAP_S = 1e-4
_LONGEST_NAP_S = 5e-3
# The requests of transfers that were given up. They hold memory that MPI may still use.
_unfinished: list[MPI.Request] = []


def partners_of(hosts: Sequence[Sequence[int]]) -> dict[int, int]:
    """Give each rank a partner on the next host. The last host's are on the first."""
    pairs = zip(hosts, [*hosts[1:], hosts[0]], strict=True) if len(hosts) > 1 else ()
    return {rank: there[n % len(there)] for here, there in pairs for n, rank in enumerate(here)}


def missing_ranges(size: int, present: Iterable[Range]) -> list[Range]:
    """Return what a slot of that size still needs, apart from its step."""
    missing = []
    reached = STEP_BYTES
    for start, stop in [*sorted(present), (size, size)]:
        if reached < start:
            missing.append((reached, start))
        reached = max(reached, stop)
    return missing


def _messages(pieces: Iterable[memoryview]) -> Iterator[memoryview]:
    for piece in pieces:
        yield from (piece[at : at + _MESSAGE_BYTES] for at in range(0, len(piece), _MESSAGE_BYTES))


@dataclass(frozen=True)
class _Arrival:
    """The memory that waits for one rank's copy, and for the changes to its companion files."""

    pieces: dict[Range, memoryview] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)


class _GivenUpError(Exception):
    pass


class Partners:
    """This rank's transfers: of its own copy to its partner, and of others' copies to it."""

    def __init__(
        self,
        world: Group,
        partners: Mapping[int, int],
        companions: Sequence[Path],
        companions_to: Path,
        guard: Guard,
    ) -> None:
        """Collective. Rank 0's `companions` go along, to the folder `companions_to`."""
        self._world = world
        self._group = world.duplicate("partner copies")
        self._partner = partners[world.rank]
        self._companions = CompanionReader(companions if world.rank == 0 else ())
        self._companions_to = companions_to
        self._companion_names = [path.name for path in companions]
        self._guard = guard
        # Two slots for each rank whose copy this one keeps. The first is the one to write next.
        self.slots = {
            rank: deque([Slot(), Slot()]) for rank, p in partners.items() if p == world.rank
        }
        self._filled: list[Range] = []  # what `fill_in` has written
        self._thread: threading.Thread | None = None
        self._given_up = False
        self._started_at = 0.0
        self._times_s = deque[float](maxlen=4)
        self.sent_bytes = math.inf  # in the latest transfer that has ended

    @property
    def time_s(self) -> float:
        """How long a transfer takes. It is infinite until the first has ended."""
        return min(tuple(self._times_s), default=math.inf)

    def finish(self) -> None:
        """Collective. Wait for this rank's transfers. After the next collective, all have ended."""
        if thread := self._thread:
            with self._world.call("barrier", "partner copies"):
                thread.join()
            self._thread = None

    def fill_in(self, tensors: Tensors, places: Places) -> None:
        """Begin rank 0's next copy with `tensors`, which equal those that it has at `places`."""
        known = {name: tensor for name, tensor in tensors.items() if name in places}
        if ranges := [(places[name], places[name] + t.nbytes) for name, t in known.items()]:
            self.slots[0][0].begin(max(stop for _, stop in ranges))
            self.slots[0][0].fill(known, places, form_of(known))
            self._filled = ranges

    def start(self, step: int, own: memoryview) -> None:
        """Start the transfers of that step. `own` is this rank's copy, or empty if it has none."""
        self._started_at = time.perf_counter()
        if threads_may_call_mpi():
            self._thread = threading.Thread(
                target=self._transfer, args=[step, own], name="ddp-partners", daemon=True
            )
            self._thread.start()
        else:
            with self._world.call("barrier", "partner copies"):
                self._transfer(step, own)

    def _transfer(self, step: int, own: memoryview) -> None:
        """Each owner offers its copy, its partner asks for what it lacks, and the owner sends that.

        A rank that meets a problem offers nothing or asks for nothing, so that no other one waits.
        """
        mpi = self._group.mpi
        changes: list[Change] = []
        with self._guard():
            changes = self._companions.changes()
        offer = len(own), [(name, start, len(content)) for name, start, content in changes]
        with contextlib.suppress(_GivenUpError):
            offers = self._swap({self._partner: offer}, self.slots, _OFFER)
            arrivals = {rank: self._make_room(rank, *offers[rank]) for rank in offers}
            asking = {rank: list(arrival.pieces) for rank, arrival in arrivals.items()}
            asked = self._swap(asking, [self._partner], _WANTED)[self._partner]
            leaving = [own[start:stop] for start, stop in asked]
            leaving += [change.content for change in changes if asked]
            requests = [mpi.Isend(part, self._partner, _DATA) for part in _messages(leaving)]
            for rank, arrival in arrivals.items():
                coming = [*arrival.pieces.values(), *(each.content for each in arrival.changes)]
                requests += [mpi.Irecv(part, rank, _DATA) for part in _messages(coming)]
            self._wait_for(requests)
            for rank, arrival in arrivals.items():
                with self._guard():
                    apply_changes(arrival.changes, self._companions_to)
                    if arrival.pieces:
                        self.slots[rank][0].complete(step)
                self.slots[rank].rotate()
            self._filled = []
            self._times_s.append(time.perf_counter() - self._started_at)
            self.sent_bytes = sum(map(len, leaving))

    def _make_room(self, rank: int, size: int, files: list[tuple[str, int, int]]) -> _Arrival:
        with self._guard():
            if size:
                memory = memoryview(self.slots[rank][0].begin(size))
                ranges = missing_ranges(size, self._filled if rank == 0 else ())
                return _Arrival(
                    {(start, stop): memory[start:stop] for start, stop in ranges},
                    [Change(name, at, memoryview(bytearray(count))) for name, at, count in files],
                )
        return _Arrival()

    def _swap(
        self, outgoing: Mapping[int, Any], senders: Iterable[int], tag: int
    ) -> dict[int, Any]:
        """Send a small object to each of some ranks, and return one from each of the `senders`."""
        mpi = self._group.mpi
        sends = [mpi.isend(value, rank, tag) for rank, value in outgoing.items()]
        received = {}
        for rank in senders:
            self._wait(partial(mpi.Iprobe, rank, tag), sends)
            received[rank] = mpi.recv(None, rank, tag)
        self._wait_for(sends)
        return received

    def _wait_for(self, requests: list[MPI.Request]) -> None:
        self._wait(partial(MPI.Request.Testall, requests), requests)

    def _wait(self, is_done: Callable[[], object], pending: list[MPI.Request]) -> None:
        """Poll without spinning, since the training needs the core."""
        if not self._thread:
            return wait_until(is_done)
        while not is_done():
            if self._given_up:
                _unfinished.extend(pending)
                raise _GivenUpError
            waited_s = time.perf_counter() - self._started_at
            time.sleep(min(_SHORTEST_NAP_S + waited_s / 1000, _LONGEST_NAP_S))

    def give_up(self) -> None:
        """Stop waiting for the other ranks, so that no thread is inside MPI when that ends."""
        self._given_up = True
        if self._thread:
            self._thread.join()

    def close(self) -> None:
        """Collective. Free the slots and the communicator."""
        self.finish()
        self._group.free()
        if 0 in self.slots:
            remove_copies(self._companion_names, self._companions_to)
        for slots in self.slots.values():
            for slot in slots:
                os.close(slot.descriptor)
