"""Takes snapshots of ranks that keep no journal. It never signals a rank or writes to it."""

import os
import shutil
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from ddp_watchdog.diagnosis.silence import Work
from ddp_watchdog.journal.folder import Identity
from ddp_watchdog.model.evidence import Call, Counts, JobSnapshot, RankSnapshot, Stack
from ddp_watchdog.model.frames import source_line
from ddp_watchdog.model.gpu_kinds import GPU_KINDS
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.model.route import Route
from ddp_watchdog.sources.stacks import calls
from ddp_watchdog.sources.stacks.ranks import FoundJob, uses_mpi
from ddp_watchdog.sources.stacks.traffic import SharedMemory
from ddp_watchdog.system import native
from ddp_watchdog.system.host_facts import listed_variables, program_of
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import is_python, python_stack, sample_rank, symbols_below_python
from ddp_watchdog.system.unwinder import NoStack, program_stack, unwind
from ddp_watchdog.system.waits import sleep_left_s

_GPU_DRIVERS = ["/libnccl", *(f"/{kind.driver}" for kind in GPU_KINDS.values())]
_LIBRARY_THREADS = ("pt_gloo", "gloo_", "pt_nccl", "pt_tcpstore", "NCCL", "cuda")
_MOVES = "moves from line to line"
_RESAMPLE_DELAYS_S = (0.03, 0.1, 0.2)
_MOST_FAILURES = 2
_RECENT_LOOKS = 12
_READERS = max(len(os.sched_getaffinity(0)), 4)


@dataclass
class _Reading:
    """What a rank's native frames showed."""

    call: Call | None = None
    symbols: list[str] = field(default_factory=list)
    place: Hashable = None  # for a compiled rank: its call and its stack
    library_threads: list[int] = field(default_factory=list)
    failure: str = ""


class _Rank:
    """What has been observed of a rank since its last progress."""

    def __init__(self, process: Process) -> None:
        self.process = process
        maps = process.read("maps")
        self.compiled = not is_python(process) and "/libpython" not in maps
        # Horovod's threads exchange messages all the time, also when the job hangs.
        self.always_talks = "/horovod/" in maps
        self.spins_in_calls = uses_mpi(process) or any(name in maps for name in _GPU_DRIVERS)
        has_segments = uses_mpi(process) and not self.always_talks
        self._memory = SharedMemory(process) if has_segments else None
        self.stack: Stack = ()
        self.states: list[str] = []  # the kernel's state letter at each look; "" once it is dead
        self.reading: _Reading | None = None
        self._python_call: Call | None = None
        self._failures = 0  # how often py-spy has failed in a row
        self._last_values: dict[str, Hashable] = {}

    @property
    def call(self) -> Call | None:
        return self._python_call or (self.reading.call if self.reading else None)

    def look_without_pausing(self) -> str:
        """Sample the rank. Return what has changed since the last look, in words, or ""."""
        self.states = [*self.states, self.process.state() or ""][-_RECENT_LOOKS:]
        changes = [self._compare("has ended", not self.states[-1])]
        if self._memory:
            digest = self._memory.digest()
            changes.append(self._compare("passes messages through shared memory", digest))
        if not self.compiled and self.states[-1] and self._failures < _MOST_FAILURES:
            place = self._python_place()
            # A loop that sleeps and polls is sometimes caught on its other line, so sample again
            # before taking that for progress.
            for delay_s in _RESAMPLE_DELAYS_S:
                if self.reading and not self.call and place != self._last_values.get(_MOVES):
                    time.sleep(delay_s)
                    place = self._python_place()
            changes.append(self._compare(_MOVES, place) if place else "")
        return next(filter(None, changes), "")

    def read_native_frames(self) -> str:
        """Unwind the rank, which pauses it. Return what has changed, in words, or "".

        A Python rank is unwound at most once between two signs of progress.
        """
        is_known = self._python_call or (
            self.reading and not (self.reading.failure or self.compiled)
        )
        if is_known or self.states[-1] not in ("R", "S"):
            return ""
        try:
            self.reading = self._unwind()
        except NoStack as reason:
            self.reading = self.reading or _Reading(failure=str(reason))
            return ""
        return self._compare("moves from call to call", self.reading.place)

    def forget(self) -> None:
        """Drop what was observed before the job's latest progress."""
        self.states = self.states[-1:]
        self.reading = None
        self._failures = 0

    def _python_place(self) -> Hashable:
        """Read the Python stack, and return a value that changes only if the rank moves on."""
        try:
            self.stack = python_stack(self.process)
            self._failures = 0
        except NoStack:  # Python has shut down by the time that it waits in MPI_Finalize
            self.stack = ()
            self._python_call = None
            self._failures = self._failures + 1
            return None
        self._python_call, frames = calls.call_in_python(self.stack)
        return self._python_call, frames

    def _compare(self, change: str, value: Hashable) -> str:
        """Remember the value under `change`. Return `change` if the value differs from the last."""
        before = self._last_values.get(change, value)
        self._last_values[change] = value
        return change if value != before else ""

    def _unwind(self) -> _Reading:
        process = self.process
        line = source_line(self.stack[0]) if self.stack else ""
        # py-spy pauses a large process for longer than eu-stack does, but not as long as gdb.
        if self.stack and not shutil.which("eu-stack"):
            symbols = symbols_below_python(process)
            return _Reading(calls.call_in_symbols(symbols, line=line), symbols)
        frames = unwind(process, all_threads=True, lines=False)
        threads = {t: native.inside_python([f.function for f in frames[t]]) for t in frames}
        symbols = threads.pop(process.pid)
        call = calls.call_in_symbols(symbols, threads.values(), line)
        for thread, name in process.thread_names().items():
            # On a GPU, backward runs in a thread for which the main one waits.
            if name.startswith("pt_autograd") and thread in threads:
                call = call or calls.call_in_symbols(threads[thread], threads.values())
        stack = program_stack(frames[process.pid], process) if self.compiled else ()
        spinning = [thread for thread in threads if calls.is_library_thread(threads[thread])]
        place = self.compiled and (call and call.op, stack)
        return _Reading(call, symbols, place, library_threads=spinning)


class StackSource:
    """The `EvidenceSource` for ranks that have no recorder, read from their stacks."""

    silent_before_end_s = 0.0

    def __init__(self, job: FoundJob, host: str, hang_timeout_s: float = 0.0) -> None:
        self.name = job.name
        first = next(iter(job.ranks.values()), None)
        self.settings = Identity(
            rank=0,
            size=job.size,
            host=host,
            pid=0,
            start_ticks=0,
            run_dir="",
            hang_timeout_s=hang_timeout_s,
            route=Route(hosts=0),
            program=program_of(first) if first else "",
            variables=listed_variables(first.environment()) if first else {},
        )
        self._ranks = {number: _Rank(process) for number, process in job.ranks.items()}
        self._looks = 0
        self._changes = 0
        self.change = ""  # the latest sign of progress, in words
        self.changed_at = time.monotonic()

    @property
    def always_talks(self) -> bool:
        return any(rank.always_talks for rank in self._ranks.values())

    @property
    def spins_in_calls(self) -> bool:
        return any(rank.spins_in_calls for rank in self._ranks.values())

    def look(self) -> JobSnapshot:
        with ThreadPoolExecutor(_READERS) as pool:
            changes = list(pool.map(_Rank.look_without_pausing, self._ranks.values()))
            looked_at = time.monotonic()
            # While the job is seen to move, no rank is paused.
            if self._looks and not any(changes):
                changes = list(pool.map(_Rank.read_native_frames, self._ranks.values()))
        self._looks += 1
        for number, change in zip(self._ranks, changes, strict=True):
            if change:
                self.change = f"rank {number} {change}"
                self.changed_at = looked_at
                self._changes += 1
        if any(changes):
            for rank in self._ranks.values():
                rank.forget()
        living = (number for number, rank in self._ranks.items() if rank.states[-1])
        return JobSnapshot(
            self.settings.size, {number: self._snapshot(number) for number in living}
        )

    def _snapshot(self, number: int) -> RankSnapshot:
        rank = self._ranks[number]
        states = set(rank.states)
        call = rank.call
        stopped = states <= {"T", "t"}
        finalising = call is not None and call.op == "finalize"
        waits = (call,) if call and not (stopped or finalising) else ()
        return RankSnapshot(
            number,
            self.settings.host,
            rank.process.pid,
            stopped=stopped,
            debugged=states == {"t"},
            in_kernel=states == {"D"},
            finalising=finalising,
            progress=self._changes,
            counts={call.comm: Counts() for call in waits},
            waits=waits,
            last_stack=rank.stack,
        )

    def running(self) -> list[int]:
        """List the ranks that were runnable at most looks, even if they got little CPU time."""
        states = {number: rank.states for number, rank in self._ranks.items()}
        return [number for number, seen in states.items() if 2 * seen.count("R") > len(seen)]

    def sleeps_left_s(self) -> list[float]:
        """List the most time left in each sleep of a rank outside a call, or of its children."""
        late = [rank.process for rank in self._ranks.values() if not rank.call]
        family = {member for process in late for member in (process, *process.descendants())}
        return [left_s for left_s in map(sleep_left_s, family) if left_s is not None]

    def unread(self) -> dict[int, str]:
        """Return, for each rank whose native frames could not be read, the reason."""
        readings = ((number, rank.reading) for number, rank in self._ranks.items())
        return {number: seen.failure for number, seen in readings if seen and seen.failure}

    def work(self, rank: RankSnapshot) -> Work:
        process = self._ranks[rank.rank].process
        reading = self._ranks[rank.rank].reading
        names = process.thread_names()
        spinning = [thread for thread in names if names[thread].startswith(_LIBRARY_THREADS)]
        spinning += reading.library_threads if reading else []
        workers = process.worker_processes(other.process for other in self._ranks.values())
        cpu_s, io_bytes = process.work_done(workers)
        # All of a waiting rank's CPU time may be spent on the wait.
        cpu_s = 0.0 if rank.waits else cpu_s - process.thread_cpu_s(spinning)
        may_run = workers if rank.waits else {process, *workers}
        return Work(
            cpu_s,
            io_bytes,
            wants_core=any(map(Process.wants_core, may_run)),
            output_bytes=process.bytes_written(workers),
        )

    def sample(self, rank: int, native_samples: int) -> Sample:
        seen = self._ranks[rank]
        sample = sample_rank(seen.process, late=not seen.call, children=not seen.call)
        symbols = seen.reading.symbols if seen.reading and seen.call else []
        return replace(
            sample,
            native=tuple(native.frames_that_matter(symbols)) or sample.native,
            transports=tuple(native.polled_transports(symbols)),
        )

    def note_silence(self, seconds: float) -> None:
        """Do nothing: these ranks have no journal folder in which to note it."""

    def wait_for_a_death(self, timeout_s: float) -> None:
        time.sleep(timeout_s)

    def let_waits_time_out(self) -> None:
        """Do nothing: these ranks handle their own timeouts."""

    def prepare_end(self, samples: dict[int, Sample]) -> dict[int, Sample]:
        """Return the samples unchanged, since this source never signals a rank for its stack."""
        return samples
