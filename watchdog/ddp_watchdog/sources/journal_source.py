"""Turns a host's journals and process table into snapshots."""

import dataclasses
import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ddp_watchdog.diagnosis.interrupted_waits import still_waiting
from ddp_watchdog.diagnosis.silence import Work
from ddp_watchdog.journal import exit_record
from ddp_watchdog.journal.folder import Identity, Joined, JournalFolder, RankFiles
from ddp_watchdog.journal.reader import JournalContents, JournalReader
from ddp_watchdog.journal.records import read_identities, read_record
from ddp_watchdog.model.evidence import BAD_ARGUMENTS, Failure, JobSnapshot, RankSnapshot, Stack
from ddp_watchdog.model.host_evidence import Sample
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.sources.absent_ranks import find_absent
from ddp_watchdog.system.exits import Exits
from ddp_watchdog.system.memory import kernel_killed
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.stacks import sample_rank
from ddp_watchdog.system.symbols import is_address

_DUMP_DEADLINE_S = 1.0


class JournalSource:
    """The `EvidenceSource` for ranks that keep a journal."""

    def __init__(self, folder: JournalFolder, monitors: bool = False) -> None:
        self.folder, self.name, self._monitors = folder, folder.path.name, monitors
        self.identities: dict[int, Identity] = {}
        self.joined: Joined | None = None
        self._died_at: dict[int, float] = {}
        self._alive_at: dict[int, float] = {}
        self._looked_at, self._noted_s = 0.0, 0
        self._ranks: dict[int, RankSnapshot] = {}
        self._exits = Exits()
        self._out_of_memory: dict[int, bool] = {}
        self._killed_after_sigterm: set[int] = set()
        self._readers: dict[int, JournalReader] = {}
        self._ever_seen: dict[int, Identity] = {}
        self._outlives_folder = False

    @property
    def settings(self) -> Identity:
        """Those of the lowest rank, but with the most patient rank's timeout."""
        timeouts = [identity.timeout_now_s for identity in self.identities.values()]
        lowest = self.identities[min(self.identities)]
        if lowest.finds_peers and len(self.identities) == lowest.size:
            lowest = dataclasses.replace(lowest, route=dataclasses.replace(lowest.route, hosts=1))
        lowest = self.joined.apply(lowest) if self.joined else lowest
        return dataclasses.replace(lowest, hang_timeout_s=max(timeouts) * all(timeouts))

    @property
    def silent_before_end_s(self) -> float:
        with ignoring(OSError, ValueError):
            return float(self.folder.silence_note.read_text())
        return 0.0

    def note_silence(self, seconds: float) -> None:
        """In the folder, so that a job that is killed with its monitor is known to have hung."""
        if round(seconds) != self._noted_s and all(rank.alive for rank in self._ranks.values()):
            self._noted_s = round(seconds)
            with ignoring(OSError):
                self.folder.silence_note.write_text(str(self._noted_s))

    def outlive_folder(self) -> None:
        """Go on with the ranks that were seen, now that the last of them has removed the folder."""
        self._outlives_folder = True
        for rank, identity in self._ever_seen.items():  # a short job ends between two looks
            self._ever_seen[rank] = dataclasses.replace(identity, start_timeout_s=0.0)

    def process(self, rank: int) -> Process:
        identity = self.identities[rank]
        return Process(identity.pid, identity.start_ticks)

    def reader(self, rank: int) -> JournalReader:
        pid = self.identities[rank].pid
        if pid not in self._readers:
            self._readers[pid] = JournalReader(self.folder.files(pid))
        return self._readers[pid]

    def living(self) -> list[Process]:
        return [process for process in map(self.process, self.identities) if process.state()]

    def wait_for_a_death(self, timeout_s: float) -> None:
        self._exits.wait(timeout_s)

    def work(self, rank: RankSnapshot) -> Work:
        process = self.process(rank.rank)
        workers = process.worker_processes(map(self.process, self.identities))
        cpu_s, io_bytes = process.work_done(workers)
        polling_s = process.thread_cpu_s(rank.polling_threads)
        spinning_s = process.thread_cpu_s(rank.waiting_threads)
        main_polls = process.pid in rank.polling_threads
        in_mpi = main_polls or process.pid in rank.waiting_threads
        return Work(
            cpu_s - spinning_s - polling_s,
            io_bytes,
            polling_s,
            rank.polls,
            wants_core=any(map(Process.wants_core, workers if in_mpi else {process, *workers})),
            poller_wants_core=main_polls and process.wants_core(),
            output_bytes=process.bytes_written(workers),
        )

    def sample(self, rank: int, native_samples: int) -> Sample:
        late = rank in self._ranks and not any(call.main for call in self._ranks[rank].waits)
        return sample_rank(self.process(rank), native_samples, late)

    def prepare_end(self, samples: dict[int, Sample]) -> dict[int, Sample]:
        with ignoring(OSError):
            self.folder.ending_mark.touch()
        with ThreadPoolExecutor() as pool:
            samples = dict(zip(samples, pool.map(self._dump, samples.items()), strict=True))
        if any(sample.at_debugger_prompt for sample in samples.values()):
            self.folder.ending_mark.unlink(missing_ok=True)  # somebody is at work on the job
        return samples

    def let_waits_time_out(self) -> None:
        with ignoring(OSError):
            self.folder.ending_mark.unlink(missing_ok=True)
            self.folder.mark_timeout()

    def _dump(self, sampled: tuple[int, Sample]) -> Sample:
        """Get a missing stack from faulthandler. Its signal can cut short a system call."""
        rank, sample = self._ranks.get(sampled[0]), sampled[1]
        # A finalising Python has taken its signal handlers down, and would die of the signal.
        if sample.stack or not rank or rank.finalising or not rank.alive:
            return sample
        path = self.folder.files(rank.pid).requested_dump
        # So would a rank that never set the handler.
        if not (path.exists() and self.process(rank.rank).catches(exit_record.DUMP_SIGNAL)):
            return sample
        with ignoring(OSError):
            os.truncate(path, 0)
        self.process(rank.rank).send(exit_record.DUMP_SIGNAL)
        deadline, dump, previous = time.monotonic() + _DUMP_DEADLINE_S, "", ""
        while time.monotonic() < deadline and not (dump and dump == previous):
            time.sleep(0.05)
            previous, dump = dump, exit_record.read_dump(path)
        stack = exit_record.main_stack(dump)
        giver = "the rank itself" if stack and is_address(stack[0]) else "faulthandler"
        outcome = f"{giver} gave {'this' if stack else 'nothing'}"
        return dataclasses.replace(sample, stack=stack, note=f"{sample.note}; {outcome}")

    def look(self) -> JobSnapshot | None:
        """Return None when there is no job to see. A rank with a damaged journal is left out."""
        identities = (
            [*self._ever_seen.values()] if self._outlives_folder else read_identities(self.folder)
        )
        if not identities:
            return None
        self.identities = {identity.rank: identity for identity in identities}
        self._ever_seen |= self.identities
        ranks, groups, self._looked_at = {}, {}, time.monotonic()
        for rank, identity in self.identities.items():
            # State first: a rank that finishes and exits between the reads must not seem killed.
            state = self.process(rank).state()
            if journal := self.reader(rank).read():
                groups.update(journal.groups)
                ranks[rank] = self._snapshot(identity, state, journal)
        self._ranks = ranks
        if identities[0].finds_peers:
            self.joined = self.joined or read_record(self.folder.joined_note, Joined)
        job = JobSnapshot(self.settings.size, ranks, groups)
        if (
            self._outlives_folder
            and self.settings.route.hosts != 1
            and len(ranks) == len(identities)
        ):
            job = without_other_hosts(job)
        elif any(call.op == "init" for rank in ranks.values() for call in rank.waits):
            job = dataclasses.replace(job, ranks=ranks | dict(self._absent_ranks(job)))
        return job

    def _absent_ranks(self, job: JobSnapshot) -> Iterator[tuple[int, RankSnapshot]]:
        like = self.identities[min(self.identities)]
        absent = [rank for rank in job.unseen if rank not in self.identities]
        known = [identity.pid for identity in self.identities.values()]
        for rank, process in find_absent(like, absent, known).items() if absent else ():
            if process.state():
                self.identities[rank] = dataclasses.replace(like, rank=rank, **vars(process))
                yield rank, snapshot_without_journal(self.identities[rank])

    def _exited_after_a_sigterm(self, process: Process) -> bool:
        """Open MPI's SIGKILL follows its SIGTERM as soon as one rank is gone, so the others may
        have had no time to run their handlers."""
        dumps = (self.folder.files(other.pid).sigterm_dump for other in self._exits.before(process))
        return any(map(exit_record.read_dump, dumps))

    def _snapshot(
        self, identity: Identity, state: str | None, journal: JournalContents
    ) -> RankSnapshot:
        files, process = self.folder.files(identity.pid), self.process(identity.rank)
        failure = read_record(files.exception, Failure)
        cancelled_by = ""
        last_stack: Stack = ()
        if failure and failure.kind == "interrupt":
            cancelled_by, last_stack, failure = "SIGINT", failure.stack, None
        if state is None:
            if identity.pid not in self._died_at:
                self._died_at[identity.pid] = self._looked_at  # one look gives deaths no order
                # One that was dead before we ever saw it has no place in the order of exits.
                if identity.pid in self._alive_at and self._exited_after_a_sigterm(process):
                    self._killed_after_sigterm.add(identity.pid)
            # A program may handle these signals and carry on, so they count only once it is dead.
            failure = failure or exit_record.read_fatal_signal(files)
            if not journal.facts["finalising"] and (
                dump := exit_record.read_dump(files.sigterm_dump)
            ):
                cancelled_by, last_stack = "SIGTERM", exit_record.main_stack(dump)
            elif identity.pid in self._killed_after_sigterm and not (
                failure or journal.facts["finalising"]
            ):
                cancelled_by = cancelled_by or "SIGTERM"
        else:
            self._alive_at[identity.pid] = self._looked_at
            self._exits.follow(process, files.exit_pipe)
            if self._monitors and not self._outlives_folder:
                with ignoring(OSError):
                    files.followed.write_text(str(os.getpid()))
        first_to_exit = self._exits.first() == process
        snapshot = RankSnapshot(
            rank=identity.rank,
            host=identity.host,
            pid=identity.pid,
            failure=failure,
            noted=read_record(files.noted, Failure),
            exit_status=None if state else self._exits.status(process),
            cancelled_by=cancelled_by,
            last_stack=last_stack,
            died_at=self._died_at.get(identity.pid),
            seen_alive_at=None if state else self._alive_at.get(identity.pid),
            # A failure of MPI_Init has the launcher kill all, in no telling order.
            died_first=bool(identity.mpi and identity.launcher_kills_at_once) and first_to_exit,
            first_to_exit=first_to_exit,
            **_flags(state),
            **journal.facts,
        )
        if snapshot.died_silently and self._was_killed_for_memory(identity, snapshot.exit_status):
            return dataclasses.replace(snapshot, out_of_memory=True)
        snapshot = dataclasses.replace(snapshot, failure=self._with_network_in_mind(snapshot))
        if snapshot.failure or snapshot.cancelled_by:
            snapshot = still_waiting(snapshot, identity.route, self.silent_before_end_s)
        if snapshot.network_failed:  # one look may find it dead together with those killed after it
            first = first_to_exit or self._aborted_before_any_sigterm(files)
            return dataclasses.replace(snapshot, died_first=first)
        return snapshot

    def _was_killed_for_memory(self, identity: Identity, status: int | None) -> bool:
        def ask() -> bool:
            by_the_log = kernel_killed(self.process(identity.rank))
            return identity.memory_kills.has_risen() if by_the_log is None else by_the_log

        if identity.pid not in self._out_of_memory:
            killed = status in (None, signal.SIGKILL)
            self._out_of_memory[identity.pid] = killed and probe(ask, False)
        return self._out_of_memory[identity.pid]

    def _aborted_before_any_sigterm(self, files: RankFiles) -> bool:
        """By the ranks' own records, which also tell a monitor that started too late to see it."""
        aborted_at = exit_record.dumped_at(files.fatal_dump)
        dumps = (self.folder.files(other.pid).sigterm_dump for other in self.identities.values())
        signalled_at = list(filter(None, map(exit_record.dumped_at, dumps)))
        return bool(aborted_at and signalled_at and aborted_at < min(signalled_at))

    def _with_network_in_mind(self, rank: RankSnapshot) -> Failure | None:
        """MPI gives up on a connection by raising an error, by aborting, or by a bare exit."""
        identity = self.identities[rank.rank]
        failure, route = rank.failure, identity.route
        if failure and failure.kind == "network" and not route.networked:
            return dataclasses.replace(failure, kind="exception")
        if identity.is_without_mpi or not (route.networked and rank.waiting_threads):
            return failure
        if failure and (failure.kind, failure.message) == ("signal", "Aborted"):
            if route.transport != "tcp":
                return dataclasses.replace(failure, kind="network", message="it aborted inside MPI")
        elif rank.died_silently and rank.exit_code and rank.exit_code not in BAD_ARGUMENTS:
            return Failure("network", f"MPI ended it with exit code {rank.exit_code}")
        return failure


def snapshot_without_journal(identity: Identity) -> RankSnapshot:
    state = Process(identity.pid, identity.start_ticks).state()
    return RankSnapshot(identity.rank, identity.host, identity.pid, **_flags(state))


def without_other_hosts(job: JobSnapshot) -> JobSnapshot:
    """Their ranks count as having finished, so that this host's are judged by themselves."""
    gone = {rank: RankSnapshot(rank, alive=False, finalising=True) for rank in job.unseen}
    return dataclasses.replace(job, ranks={**gone, **job.ranks})


def _flags(state: str | None) -> dict[str, Any]:
    """The fields of a snapshot that the kernel's letter for a process gives."""
    letters = {"stopped": "T", "in_kernel": "D", "debugged": "t"}
    return {"alive": state is not None} | {name: state == it for name, it in letters.items()}


def jobs_on_this_host(run_dir: Path) -> Iterator[tuple[JournalSource, JobSnapshot]]:
    """This user's jobs, alive or dead, that have that run folder."""
    place = run_dir.resolve().parent
    for folder in JournalFolder.on_this_host():
        # A host may have taken over another name for the run folder, but not another place.
        if all(Path(rank.run_dir).resolve().parent != place for rank in folder.ranks()):
            continue
        source = JournalSource(folder)
        job = source.look()
        if job and Path(source.settings.run_dir).resolve() == run_dir.resolve():
            yield source, job
