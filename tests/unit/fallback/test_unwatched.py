"""When `ddp watch` says that it has nothing to watch, and when it keeps quiet."""

import os
import sys
import uuid
from dataclasses import dataclass, field

import pytest

from ddp_watchdog.journal import arrivals, folder
from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.launch.commands import Command
from ddp_watchdog.supervise.fallback import unwatched as module_under_test
from ddp_watchdog.supervise.fallback.reasons import SITE_FOLDER, is_monitored, why_no_journal
from ddp_watchdog.supervise.fallback.unwatched import Unwatched
from ddp_watchdog.system.processes import Process

VARIABLES = {
    "DDP_WATCH": "/run",
    "DDP_PYTHON": sys.executable,
    "PYTHONPATH": SITE_FOLDER,
    "LD_PRELOAD": "/preload.so",
}
IN_MPI = " /dev/shm/sm_segment.n1.0\n"
MPI4PY = " /env/mpi4py/MPI.so\n"
TORCH = " /env/torch/_C.so\n"


@dataclass
class Rank:
    maps: str = ""
    words: str = "./solver"
    name: str = "solver"
    threads: str = ""
    mounts: str = ""
    variables: dict = field(default_factory=lambda: VARIABLES | {"PMI_SIZE": "2"})

    pid = os.getpid()
    has_mpi_segment = Process.has_mpi_segment
    mpi_libraries = Process.mpi_libraries

    def state(self):
        return "S"

    def environment(self):
        return self.variables

    def read(self, name):
        return self.maps

    def command(self):
        return self.words.split()

    def thread_names(self):
        return dict(enumerate(self.threads.split()))

    def namespace(self, kind):
        return self.mounts


@pytest.fixture
def watch(monkeypatch, tmp_path):
    """Gives what is said while these processes run for that long, and then end well."""
    for module in (arrivals, folder):
        monkeypatch.setattr(module, "BASES", (tmp_path,))

    def run(*processes, seconds=10, words="mpirun ./solver", hosts=False, then=None, failed=False):
        monkeypatch.setattr(module_under_test, "processes_of_the_command", lambda _: processes)
        said = []
        unwatched = Unwatched(Command(words.split(), VARIABLES), hosts, 3.0, said.append)
        for tick in range(1, 2 * seconds):
            unwatched.look(tick / 2)
        if then:
            then()
        unwatched.finish(failed)
        unwatched.close()
        return said

    return run


def begin_journal():
    journals, process = JournalFolder.for_job(uuid.uuid4().hex), Process.of(os.getpid())
    identity = Identity(0, 2, "n1", process.pid, process.start_ticks, "/run", 3.0)
    journals.files(process.pid).save_identity(identity)
    return journals


@pytest.mark.parametrize(
    ("rank", "cause"),
    [
        (Rank(IN_MPI), "linked statically"),
        (Rank(IN_MPI + " /lib/libmpi.so"), "LD_PRELOAD was replaced"),
        (Rank(IN_MPI + " /lib/libmpi.so\n /preload.so"), "sessions"),
        (Rank(IN_MPI + MPI4PY, "python3 -uI a.py"), "started with -I"),
        (Rank(IN_MPI + MPI4PY, "python3 -m a -I"), "sessions"),
        (Rank(TORCH, "python -X dev -E a.py", threads="pt_gloo_runloop"), "with -I"),
        (Rank(IN_MPI + MPI4PY, variables={"PYTHONPATH": "."}), "PYTHONPATH was replaced"),
        (Rank(IN_MPI + " /usr/lib/libpython3.9.so"), "Python 3.9, and journals need 3.10"),
    ],
)
def test_a_rank_that_has_joined_without_a_journal_is_told_at_once(watch, rank, cause):
    (said,) = watch(rank, rank, seconds=1)
    assert "watched from outside" in said
    assert cause in said


@pytest.mark.parametrize(("seconds", "words"), [(0, "nothing was watched"), (300, "so far")])
def test_a_program_without_mpi_is_told_once(watch, seconds, words):
    assert [words in said for said in watch(Rank(), seconds=seconds)] == [True]


def test_a_journal_that_came_and_went_between_two_looks_counts(watch):
    assert watch(Rank(), seconds=19, then=lambda: begin_journal().remove()) == []


@pytest.mark.parametrize(("owner", "warnings"), [("/run", 0), ("/another", 1)])
def test_only_the_jobs_own_journal_counts(watch, monkeypatch, owner, warnings):
    monkeypatch.setattr(Process, "environment", lambda self: {"DDP_WATCH": owner})
    assert len(watch(Rank(), seconds=19, then=begin_journal)) == warnings


@pytest.mark.parametrize(
    ("processes", "options"),
    [
        ([Rank(IN_MPI + " /dev/shm/ddp-0-a/7.journal"), Rank(IN_MPI)], {}),
        ([], {"hosts": True}),
        ([], {"words": "srun ./solver"}),
        ([Rank(name="ssh", variables=VARIABLES)], {"words": "./launch.sh"}),
        ([Rank(mounts="mnt:[1]")], {}),
        ([], {"failed": True, "seconds": 1}),
    ],
    ids=["watched in part", "other hosts", "srun", "ssh", "a container", "a failed launch"],
)
def test_nothing_is_claimed_that_cannot_be_known(watch, processes, options):
    assert watch(*processes, **({"seconds": 300} | options)) == []


def test_ranks_on_this_host_are_spoken_of_although_others_are_elsewhere(watch):
    assert len(watch(Rank(), hosts=True)) == 1


@pytest.mark.parametrize(("version", "reason"), [("2.5.1+cu121", "torch 2.5"), ("2.10.0a0", "")])
def test_a_torch_that_is_too_old_is_a_reason(tmp_path, version, reason):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "version.py").write_text(f"__version__ = '{version}'\n")
    found = why_no_journal(Rank(f" {tmp_path}/torch/_C.so"), VARIABLES)
    assert reason in found and bool(found) == bool(reason)


def test_a_python_of_ours_that_the_rank_cannot_see_is_a_reason():
    given = VARIABLES | {"DDP_PYTHON": "/absent/python"}
    assert "cannot see /absent/python" in why_no_journal(Rank(TORCH), given)


def test_a_journal_counts_only_while_a_monitor_can_judge_by_it(monkeypatch, tmp_path):
    monkeypatch.setattr(folder, "BASES", (tmp_path,))
    journals = begin_journal()
    files = journals.files(os.getpid())
    rank = Rank(f" {files.journal}\n")
    assert is_monitored(rank)  # its sentinel may be starting
    os.utime(files.identity, (0, 0))
    assert not is_monitored(rank)
    files.followed.touch()
    assert is_monitored(rank)
    journals.partly_watched_mark.touch()
    assert not is_monitored(rank)
    journals.remove()  # as when the job has finished
    assert is_monitored(rank)
