"""When `ddp watch` says that it has nothing to watch, and when it keeps quiet."""

import os
import uuid
from dataclasses import dataclass, field

import pytest

from ddp_watchdog.journal import arrivals, folder
from ddp_watchdog.journal.folder import Identity, JournalFolder
from ddp_watchdog.launch.commands import Command
from ddp_watchdog.supervise.fallback.unwatched import Unwatched
from ddp_watchdog.system.processes import Process

VARIABLES = {"DDP_WATCH": "/run", "PYTHONPATH": "/hooks", "LD_PRELOAD": "/preload.so"}
IN_MPI = "/dev/shm/sm_segment.n1.0 "


@dataclass
class Rank:
    maps: str = ""
    words: str = "./solver"
    name: str = "solver"
    threads: str = ""
    mounts: str = ""
    variables: dict = field(default_factory=lambda: VARIABLES | {"PMI_SIZE": "2"})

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
        monkeypatch.setattr(Unwatched, "_processes", lambda self: processes)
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
        (Rank(IN_MPI + "/libmpi.so"), "LD_PRELOAD was replaced"),
        (Rank(IN_MPI + "/libmpi.so /preload.so"), "sessions"),
        (Rank(IN_MPI + "/mpi4py/", "python3 -uI a.py"), "started with -I"),
        (Rank(IN_MPI + "/mpi4py/", "python3 -m a -I"), "sessions"),
        (Rank("/libtorch_python", "python -X dev -E a.py", threads="pt_gloo_runloop"), "with -I"),
    ],
)
def test_a_rank_that_has_joined_without_a_journal_is_told_at_once(watch, rank, cause):
    (said,) = watch(rank, rank, seconds=1)
    assert "nothing is being watched" in said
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
        ([Rank(IN_MPI + "/dev/shm/ddp-0-a/7.journal"), Rank(IN_MPI)], {}),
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
