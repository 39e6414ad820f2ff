"""The private folder, one for each job on each host, in which ranks leave their evidence."""

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import NamedTuple

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.route import Route
from ddp_watchdog.system.files import dataclass_text, write_text
from ddp_watchdog.system.memory import KillCounter
from ddp_watchdog.system.processes import Process

# Not $TMPDIR: it may be shared between hosts, or differ between a job and `ddp report`.
BASES = (Path("/dev/shm"), Path("/tmp"))
_ROOM_BYTES = 4 << 20
_MONITOR_STARTS_S = 5.0


@dataclass(frozen=True)
class Identity:
    """Who a rank is, and the settings that its monitor is to use."""

    rank: int
    size: int
    host: str
    pid: int
    start_ticks: int  # tells the rank from a later process with its pid
    run_dir: str
    hang_timeout_s: float
    share_evidence: bool = False
    mpi: str = ""
    program: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    attempt: str = ""  # the same on all hosts of one launch
    job_folder: str = ""
    route: Route = field(default_factory=Route)
    launcher: Process | None = None  # its process on this host, if it serves this job alone
    launcher_kills_at_once: bool = False
    launcher_is_mpirun: bool = False  # and not its daemon for another host
    memory_kills: KillCounter = field(default_factory=KillCounter)
    # Under `ddp watch`: what started the rank, and how it tells each process which rank it is.
    parent: Process | None = None
    rank_variable: str = ""
    finds_peers: bool = False  # `attempt` is local until rank 0's host has sent the job's
    start_timeout_s: float = 0.0  # the rank sets this to 0 once it has joined the job
    supervised: bool = False  # by `ddp watch` or `ddp run`, which print the closing lines
    closes_at_exit: bool = False  # a Python rank may work on, and fail, after it has left the job
    # These describe the rank's own Python, which need not be the monitor's.
    python_version: str = ""
    import_path: tuple[str, ...] = ()

    @property
    def is_without_mpi(self) -> bool:
        """Whether it is a rank of torch.distributed alone."""
        return bool(self.route.library) and not self.mpi

    @property
    def timeout_now_s(self) -> float:
        """The hang timeout, or during start-up the start timeout if that is longer. 0 is never."""
        return self.hang_timeout_s and max(self.hang_timeout_s, self.start_timeout_s)


class RegisteredRank(NamedTuple):
    """The few fields of an `Identity` that one rank needs to know of another."""

    rank: int
    process: Process
    run_dir: str
    closes_at_exit: bool


@dataclass(frozen=True)
class Joined:
    """The attempt and the run folder's name, as another host learns them from rank 0's host."""

    attempt: str
    run_dir_name: str

    def apply(self, identity: Identity) -> Identity:
        """Put these names into the identity.

        Its paths stay, since hosts' mount points may differ.
        """
        run_dir = Path(identity.run_dir)
        job_folder = Path(identity.job_folder)
        if not job_folder.is_relative_to(run_dir):  # the user named none
            run_dir = run_dir.with_name(self.run_dir_name)
        job_folder = job_folder.with_name(self.attempt)
        return replace(
            identity, attempt=self.attempt, run_dir=str(run_dir), job_folder=str(job_folder)
        )


@dataclass(frozen=True)
class RankFiles:
    """The paths of one rank's files. Each has its field's name as its extension."""

    identity: Path
    journal: Path
    exception: Path
    noted: Path  # an error that has not ended the process
    fatal_dump: Path
    sigterm_dump: Path
    requested_dump: Path
    sites: Path
    followed: Path  # the pid of the monitor that follows this rank, written at each look
    exit_pipe: Path

    def save_identity(self, identity: Identity) -> None:
        write_text(self.identity, dataclass_text(identity))

    def monitor_pid(self) -> int:
        """Return the pid of the monitor that follows this rank, or 0 if none does yet."""
        with contextlib.suppress(OSError, ValueError):
            return int(self.followed.read_text())
        return 0

    def await_monitor(self) -> int:
        """Wait a few seconds for a monitor to follow this rank. Return its pid, or 0."""
        deadline = time.monotonic() + _MONITOR_STARTS_S
        while not (pid := self.monitor_pid()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return pid

    def save_group(self, members: Sequence[int]) -> int:
        """Store a communicator's members, once for the host, and return their key."""
        ordered = sorted(members)
        key = int(hashlib.blake2b(repr(ordered).encode(), digest_size=7).hexdigest(), 16) + 1
        if not (path := self.journal.with_name(f"{key}.group")).exists():
            write_text(path, json.dumps(ordered))
        return key

    def load_group(self, key: int) -> list[int]:
        return list(map(int, json.loads(self.journal.with_name(f"{key}.group").read_text())))


@dataclass(frozen=True)
class JournalFolder:
    """Holds the files of one job's ranks on this host, and the monitor's lock."""

    path: Path

    @classmethod
    def for_job(cls, job: str) -> "JournalFolder":
        """Join the job's folder, or make it. Raises OSError where there is no place for one."""
        places = [base / f"{name_prefix()}{job}" for base in BASES]
        for place in sorted(places, key=lambda place: not place.exists()):
            with ignoring(OSError):
                if place.exists() or shutil.disk_usage(place.parent).free >= _ROOM_BYTES:
                    place.mkdir(mode=0o700, exist_ok=True)
                    if _is_private(place):
                        return cls(place)
        raise OSError(f"no room for a private folder in {' or '.join(map(str, BASES))}")

    @classmethod
    def name_for(cls, job: str, rank: int) -> str:
        """Return the job's name, with a number added if an earlier job still has its folder."""
        taken = {
            folder.path.name.removeprefix(name_prefix()): folder.ranks()
            for folder in cls.on_this_host()
            if folder.path.name.startswith(f"{name_prefix()}{job}")
        }
        for name, ranks in sorted(taken.items()):
            others = [other for other in ranks if other.process.pid != os.getpid()]
            if all(other.rank != rank and other.process.state() for other in others):
                return name
        return next(name for n in itertools.count() if (name := f"{job}{n or ''}") not in taken)

    @classmethod
    def on_this_host(cls) -> Iterator["JournalFolder"]:
        for base in BASES:
            yield from map(cls, filter(_is_private, base.glob(f"{name_prefix()}*")))

    @property
    def monitor_lock(self) -> Path:
        return self.path / "monitor.lock"

    @property
    def ending_mark(self) -> Path:
        return self.path / "ending"

    @property
    def silence_note(self) -> Path:
        return self.path / "silence"

    @property
    def joined_note(self) -> Path:
        return self.path / "joined"

    @property
    def partly_watched_mark(self) -> Path:
        """This file exists if some of the host's ranks have no journal."""
        return self.path / "partly-watched"

    def mark_timeout(self) -> None:
        write_text(self.path / "timeout", str(time.monotonic()))

    def timeout_marked_within(self, seconds: float) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return time.monotonic() - float((self.path / "timeout").read_text()) <= seconds
        return False

    def save_joined(self, joined: Joined) -> None:
        write_text(self.joined_note, dataclass_text(joined))

    def outlives_its_monitor(self, deadline_s: float) -> bool:
        """Wait for the monitor to finish, and return whether the folder is still there.

        A monitor removes the folder once it has reported.
        """
        deadline = time.monotonic() + deadline_s
        with ignoring(OSError), self.monitor_lock.open() as lock:
            while time.monotonic() < deadline and self.path.exists():
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        return self.path.exists()

    def files(self, pid: int) -> RankFiles:
        return RankFiles(*(self.path / f"{pid}.{kind.name}" for kind in fields(RankFiles)))

    def ranks(self) -> list[RegisteredRank]:
        """List the ranks that have registered here. `records.read_identities` tells more."""
        found = []
        with ignoring(OSError):
            for path in self.path.glob("*.identity"):
                with ignoring(OSError, ValueError, LookupError, TypeError):
                    saved = json.loads(path.read_text())
                    process = Process(saved["pid"], saved["start_ticks"])
                    found.append(
                        RegisteredRank(
                            saved["rank"], process, saved["run_dir"], saved["closes_at_exit"]
                        )
                    )
        return found

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def name_prefix() -> str:
    return f"ddp-{os.getuid()}-"


def _is_private(place: Path) -> bool:
    """Whether only this user can use the folder.

    Its evidence decides which processes get killed.
    """
    try:
        status = place.lstat()
    except OSError:
        return False
    mode = status.st_mode
    return stat.S_ISDIR(mode) and status.st_uid == os.getuid() and not mode & 0o077
