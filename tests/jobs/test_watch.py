"""`python -m ddp.watch` and `ddp watch` on mpi4py programs that know nothing of them."""

import itertools
import subprocess
import sys
import tarfile
from importlib.metadata import version

import pytest

from launching import PROGRAMS, ddp_command
from plain_jobs import CASES, PLAIN, WATCH, run_watched, watch
from running_jobs import findings_of
from tiers import marks_for
from verdicts import SHORT, assert_verdict, running_ranks

QUICK = {
    "waitall_spares_the_peer_that_answered",
    "a_bystander_is_not_in_the_cycle",
    "dtypes_differ_and_mpi_lets_it_pass",
    "the_sender_sent_one_message_fewer",
    "equal_calls_spelled_differently",
}
OTHER_CAUSES = {"abort", "late_before_init", "work_between_polls"}
# These depend on what the recorder does as a rank exits, which a replay cannot show.
OTHER_CAUSES |= {"a_last_broadcast_that_only_the_root_makes", "the_root_reduces_in_an_exit_handler"}
CORE = {"dtypes_differ_and_mpi_lets_it_pass": pytest.mark.core}


# With the recorder in C, a job that takes MPI's functions by ctypes is never ended.
BY_CTYPES = {"a_rank_inside_mpi_from_c_is_innocent", "everyone_else_is_inside_mpi_from_c"}
# The recorder in C has its own cases in C, so CI tries it only where Python has a part in it.
HANDED_OVER = {"more_threads_at_once_than_a_journal_has_logs", "a_call_inside_another_on_one_rank"}


@pytest.mark.parametrize(
    ("name", "recorder"),
    [
        pytest.param(n, "python", marks=CORE.get(n) or marks_for(n, QUICK, OTHER_CAUSES))
        for n in CASES
    ]
    + [
        pytest.param(n, "c", marks=CORE.get(n) or marks_for(n, set(), HANDED_OVER))
        for n in CASES
        if n not in BY_CTYPES
    ],
)
def test_the_verdict_is_right(start, name, recorder):
    case, job = CASES[name], watch(start, name, recorder=recorder)
    if case.cause == "healthy":
        job.succeed()
        return
    report = assert_verdict(job, case.cause, case.culprits)
    op = report["collective"] and report["collective"]["op"].replace(" ", "_")
    assert case.op in ("-", op), job.output
    for culprit in case.culprits:
        lines = {frame["line"] for frame in report["ranks"][culprit]["stack"]}
        assert lines >= set(case.lines), job.output


@pytest.mark.core
def test_ranks_with_and_without_the_compiled_recorder_are_compared(start):
    program = [sys.executable, PLAIN, "through_both_recorders"]
    ranks = [["-n", 1, *before, *program, ":"] for before in ([], ["env", "-u", "LD_PRELOAD"], [])]
    command = ["watch", "--", "mpirun", *itertools.chain(*ranks)][:-1]
    report = assert_verdict(start(command, ranks=0, program="ddp"), "mismatch", [2])
    assert report["collective"]["op"] == "reduce"
    line = PLAIN.read_text().splitlines()[report["ranks"][2]["stack"][0]["line"] - 1]
    assert "part.reduce(" in line


def test_a_program_cannot_tell_that_it_is_watched(start):
    arguments = [PROGRAMS / "introspect.py", "--help", "--", "a b"]
    plain, watched = (start(how + arguments, ranks=0).finish() for how in ([], WATCH))
    assert watched.output == plain.output
    assert watched.returncode == plain.returncode == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "Name the program"), (["absent.py"], "Cannot read"), (["-m", "absent"], "no module")],
)
def test_a_missing_program_gets_one_message(start, arguments, words):
    job = start(WATCH + arguments, ranks=3).finish()
    assert (job.returncode, job.output.count(words)) == (2, 1)


def test_mpi4py_bench_runs(start):
    ring = ["-m", "mpi4py.bench", "ringtest", "--loop", 100]
    assert "time for 100 loops" in start(WATCH + ring, ranks=3, env=SHORT).succeed().output


def test_mpi4py_futures_runs(start, tmp_path):
    (tmp_path / "pool.py").write_text(
        "from mpi4py.futures import MPIPoolExecutor\n"
        "def square(x): return x * x\n"
        "if __name__ == '__main__':\n"
        "    with MPIPoolExecutor() as pool: print('total', sum(pool.map(square, range(100))))\n"
    )
    job = start([*WATCH, "-m", "mpi4py.futures", "pool.py"], ranks=3, env=SHORT)
    assert "total 328350" in job.succeed().output


@pytest.mark.repeat
@pytest.mark.slow
def test_the_library_works_in_a_watched_program(start):
    job = start(
        [*WATCH, PROGRAMS / "faults.py", "stall_inside_backward"], 2, env={"DDP_HANG_TIMEOUT": "3"}
    )
    assert assert_verdict(job, "stalled", [1])["collective"]["label"].startswith("bucket")


@pytest.mark.repeat
@pytest.mark.heavy
@pytest.mark.parametrize("recorder", ["python", "c"])
def test_mpi4pys_own_communicator_tests_pass(start, tmp_path, recorder):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "-d", tmp_path]
    source = ["--no-binary", "mpi4py", f"mpi4py=={version('mpi4py')}"]
    subprocess.run(download + source, check=True, timeout=600)
    with tarfile.open(next(tmp_path.glob("mpi4py-*.tar.gz"))) as archive:
        archive.extractall(tmp_path, filter="data")
    (tests,) = tmp_path.glob("mpi4py-*/test")
    names = "comm comm_inter comm_topo cco_buf cco_nb_buf cco_obj cco_vec cco_ngh_obj p2p_buf"
    names += " p2p_buf_matched p2p_obj p2p_obj_matched request grequest subclass"
    names += " cco_obj_inter cco_pr_buf win file"
    modules = [f"test_{name}" for name in names.split()]
    env = {"PYTHONPATH": str(tests), "DDP_HANG_TIMEOUT": "30"}
    job = run_watched(start, ["-m", "unittest", *modules], 2, env, recorder).succeed(deadline_s=600)
    assert job.output.count("\nOK") == 2


def test_status_and_the_slow_rank_of_a_live_job(start):
    job = start([*WATCH, PLAIN, "slow_rank"], ranks=3, env=SHORT)
    running_ranks(job)
    job.wait_until(lambda: "ddp: warning: rank 1 on host" in job.output)

    def status_while_rank_one_works():
        """Any one look may fall between two of its rounds."""
        text = ddp_command("status", job.run_dir, "--stacks").stdout
        states = [line.split()[3] for line in text.splitlines()[1:4]]
        return states == ["waiting", "running", "waiting"] and text

    shown = job.wait_until(status_while_rank_one_works)
    assert "allreduce #" in shown
    assert "slow_rank" in shown
    (published,) = (job.run_dir / "live").iterdir()
    assert published.stat().st_mode & 0o077 == 0

    (job.folder / "go").touch()
    (finding,) = findings_of(job.succeed())
    assert (finding["ranks"], finding["where"]["function"]) == ([1], "slow_rank")
    assert sorted(path.name for path in job.run_dir.iterdir()) == ["findings.jsonl", "times"]
    assert "No running job" in ddp_command("status", job.run_dir).stderr
