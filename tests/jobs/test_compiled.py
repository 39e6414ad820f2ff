"""`ddp watch` on programs that call MPI from C."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from compiling import CASES, assert_case, build
from ddp_watchdog.journal.reader import JournalReader
from ddp_watchdog.model.evidence import ANY, Kind
from ddp_watchdog.recorders.native.functions import declared_in
from launching import BIN, PROGRAMS, job_environment
from tiers import marks_for
from verdicts import NEVER, SHORT, assert_verdict, journal_folders_of, monitored_ranks, sentinel_of

QUICK = {"blocked", "every_kind_of_call", "bcast_of_another_type"}
OTHER_CAUSES = {"stopped", "segfault", "exits_without_finalize", "everyone_sends_first"}
CORE = {"every_kind_of_call", "exits_without_finalize"}
FURTHER = [pytest.mark.slow, pytest.mark.repeat]
WITH_EXTENSION = PROGRAMS / "with_extension.py"
_ROLES_BY_TYPE = {
    "": "_",
    r"(const )?void ?\*": "buffer",
    r"(int|MPI_Count) \w+$": "count other_count",
    r"const (int|MPI_Count) \w+\[": "counts",
    r"int \w+$": "root dest source send_tag receive_tag code lock_type",
    r"int (\*|\w+\[)": "flag index indices done_count",
    r"MPI_Datatype \w+$": "type other_type",
    r"MPI_Op \w+$": "operation",
    r"MPI_(Comm|Win|File|Request) \w+$": "comm win file peeked",
    r"MPI_Comm ?\*": "copy new_comm old_comm",
    r"MPI_Win ?\*": "new_win old_win",
    r"MPI_File ?\*": "new_file old_file",
    r"MPI_Request (\*|\w+\[)": "request requests persistent",
}
TYPES_OF_ROLES = {role: kind for kind, roles in _ROLES_BY_TYPE.items() for role in roles.split()}


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    return build(tmp_path_factory.mktemp("compiled"), "-g")


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    options = "-g", "-shared", "-fPIC"
    return build(tmp_path_factory.mktemp("extension"), *options, source=PROGRAMS / "extension.c")


@pytest.fixture
def watch(start):
    def start_watched(*command, env=None, mpirun="mpirun"):
        return start(["watch", "--", mpirun, "-n", 3, *command], 0, env=env, program="ddp")

    return start_watched


def marks_of(name):
    return marks_for(name, QUICK, OTHER_CAUSES) + ([pytest.mark.core] if name in CORE else [])


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(name)) for name in CASES])
def test_the_verdict_is_right(watch, program, name):
    assert_case(watch(program, name, env=CASES[name].variables(1.5)), name)


@pytest.mark.repeat("core")
@pytest.mark.parametrize(
    ("case", "cause", "culprit"),
    [
        pytest.param("stalls_after_calls_in_both_languages", "stalled", 2, marks=pytest.mark.core),
        pytest.param("c_starts_mpi_and_makes_another_call", "mismatch", 1, marks=FURTHER),
        pytest.param("stalls_without_mpi4py", "stalled", 2, marks=FURTHER),
    ],
)
def test_calls_from_an_extension_are_matched_with_pythons(watch, extension, case, cause, culprit):
    env = SHORT if cause == "stalled" else NEVER
    job = watch(sys.executable, WITH_EXTENSION, extension, case, env=env)
    report = assert_verdict(job, cause, [culprit])
    assert report["collective"]["op"] == "allreduce"
    assert report["collective"]["arguments"] == "sum of 2,000 int32"
    functions = [frame["function"] for frame in report["ranks"][culprit]["stack"]]
    assert functions[:-1] == ["barrier", "in_c"] * (cause == "mismatch") + [case], job.output
    # A rank that named the communicator differently would have a wait of its own.
    assert len(report["wait_for"]) <= 1


@pytest.mark.repeat
@pytest.mark.slow
def test_the_function_is_named_with_no_unwinder_and_no_debug_symbols(watch, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    for name in ("cc", "gcc", "as", "ld", "sh", "mpicc", "mpirun"):
        (tools / name).symlink_to(shutil.which(name, path=f"{BIN}:{os.environ['PATH']}"))
    job = watch(build(tmp_path), "blocked", env=SHORT | {"PATH": f"{BIN}:{tools}"})
    report = assert_verdict(job, "stalled", [2])
    assert "plain_mpi in blocked" in report["summary"]
    assert "neither eu-stack" in report["ranks"][2]["stack_note"]


@pytest.mark.slow
def test_a_cancelled_job_blames_nobody(watch, program):
    job = watch(program, "steady", env=NEVER)
    monitored_ranks(job)
    job.process.send_signal(signal.SIGTERM)
    assert_verdict(job, "cancelled", [])


@pytest.mark.repeat
@pytest.mark.slow
def test_a_sentinel_that_dies_is_replaced(watch, program):
    job = watch(program, "steady", env=SHORT)
    sentinel_of(job).kill()
    (job.folder / "block").touch()
    assert_verdict(job, "stalled", [1])


def test_without_a_compiler_it_says_so_once_and_the_job_runs(watch, program):
    job = watch(program, "every_kind_of_call", env={"MPICC": "absent-mpicc"}).succeed()
    assert job.output.count("ddp: warning") == 1
    assert "there is no absent-mpicc" in job.output


def test_a_job_without_mpi_hears_of_no_compiler_and_loads_no_mpi(start):
    for env in ({"MPICC": "absent-mpicc"}, {}):
        job = start(["watch", "--", "cat", "/proc/self/maps"], 0, env=env, program="ddp").succeed()
        assert ("/preload.so" in job.output) == (not env)
        assert "libmpi" not in job.output
        assert ["nothing was watched" in line for line in job.warnings] == [True]


def test_locks_and_sends_are_journalled_with_their_peers(watch, tmp_path):
    job = watch(build(tmp_path, source=PROGRAMS / "locks_and_sends.c"), env=NEVER)
    first = monitored_ranks(job)[0]
    (journals,) = journal_folders_of(job)
    calls = JournalReader(journals.files(first.pid)).read().facts["recent"]
    (job.folder / "go").touch()
    job.succeed()
    # Its communicator has the world's ranks in reverse.
    locks = [call for call in calls if call.kind is Kind.SHARED]
    assert [(call.op, call.peer, call.arguments) for call in locks] == [
        *(("win_lock", 2, "exclusive"), ("win_unlock", 2, "")),
        *(("win_lock", 1, "shared"), ("win_unlock", 1, "")),
        *(("win_lock_all", ANY, "shared"), ("win_unlock_all", ANY, "")),
    ]
    assert {call.comm for call in locks} == {c.comm for c in calls if c.op == "win_free"}
    sends = [(c.op, c.peer, c.tag, c.comm[:5]) for c in calls if c.kind is Kind.SEND]
    assert sends == [("send", 2, 5, "split"), ("isend", 2, 6, "split"), ("send", 2, 7, "split")]


@pytest.mark.repeat
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_only_the_sentinel_may_trace_a_rank_and_mpi_has_the_last_word(watch, program):
    strace = "strace", "-D", "-qq", "-ff", "-o", "calls", "-e", "trace=prctl,connect"
    job = watch(*strace, program, "steady", env=NEVER)
    sentinel = sentinel_of(job)
    for rank in monitored_ranks(job):
        calls = (job.folder / f"calls.{rank.pid}").read_text()
        before_mpi = calls.partition("connect(")[0]
        assert re.findall(r"PR_SET_PTRACER, (\w+)", before_mpi)[:1] == [str(sentinel.pid)]
        assert calls.count(f"PR_SET_PTRACER, {sentinel.pid}") == 1


@pytest.mark.repeat("core")
@pytest.mark.core
@pytest.mark.slow
def test_a_program_of_the_systems_mpi_is_watched_or_left_alone(watch, tmp_path):
    """Open MPI 4 and 5 have one ABI, and MPICH has another."""
    if not Path("/usr/bin/mpicc.openmpi").exists():
        pytest.skip("the system has no Open MPI to build with")
    program = build(tmp_path, "-g", compiler="/usr/bin/mpicc.openmpi")
    mpirun = "mpirun.openmpi"  # with a path, the recorder would be built by the mpicc beside it
    if (BIN / "hydra_pmi_proxy").exists():
        job = watch(program, "every_kind_of_call", mpirun=mpirun).succeed()
        assert job.output.count("does not fit it") == 1
    else:
        assert_case(watch(program, "bcast_of_another_type", mpirun=mpirun), "bcast_of_another_type")


@pytest.mark.core
def test_each_function_has_the_parameters_that_mpi_declares():
    """One too few would hand MPI a wrong argument, and a role out of place would misread one."""
    command = ["mpicc", "-E", "-x", "c", "-"]
    header = subprocess.check_output(
        command, input="#include <mpi.h>", text=True, env=job_environment()
    )
    functions = declared_in(header)
    assert len(functions) > 150
    for function in functions:
        declared = re.search(rf"\bPMPI_{function.name}\s*\((.*?)\)", header, re.DOTALL)[1]
        parameters = [text.strip() for text in declared.split(",") if text.strip() != "void"]
        for role, parameter in zip(function.signature.split(), parameters, strict=True):
            assert re.match(TYPES_OF_ROLES[role], parameter), (function.name, role, parameter)
