"""Which line is named, and which words of an exception."""

import pytest

import ddp
from ddp_watchdog.journal import exit_record
from ddp_watchdog.journal.exit_record import describe_error, main_stack
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Failure, Frame, JobSnapshot, Kind, RankSnapshot
from ddp_watchdog.model.frames import is_ours, telling_frame, without_interception
from ddp_watchdog.model.verdict import Cause, Verdict
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.phrases import size_text

USERS = Frame("/project/job.py", 6, "<module>")
IN_OUR_HOOK = (
    Frame("/usr/lib/python3.11/json/encoder.py", 258, "iterencode"),
    Frame(exit_record.__file__, 76, "record_exception"),
)


def test_the_line_is_the_users_also_in_an_installed_project():
    files = "torch/nn/linear.py", "theirs/data.py", "theirs/cli.py"
    stack = [Frame(f"/env/lib/site-packages/{file}", 1, "f") for file in files]
    assert telling_frame(tuple(stack)) == stack[1]


@pytest.mark.parametrize(
    ("file", "is_passed_over"),
    [
        ("/opt/conda/envs/nlp/lib/python3.10/threading.py", True),
        ("/usr/lib64/python3.12/concurrent/futures/_base.py", True),
        ("/home/a/.pyenv/versions/3.13t/lib/python3.13t/queue.py", True),
        ("/app/lib/python311.zip/queue.py", True),
        ("src/mpi4py/MPI.src/msgpickle.pxi", True),
        ("/project/lib/python/queue.py", False),
        ("/project/threading.py", False),
        ("/project/solver.pyx", False),
    ],
)
def test_the_files_of_any_python_and_of_extensions_are_passed_over(file, is_passed_over):
    inner = Frame(file, 1, "wait")
    assert telling_frame((inner, USERS)) == (USERS if is_passed_over else inner)


def test_another_pythons_runpy_is_left_out():
    assert without_interception((USERS, Frame("/env/lib/python3.10/runpy.py", 1, "f"))) == (USERS,)


def test_an_environments_entry_script_is_not_the_users_but_one_in_a_project_is(tmp_path):
    for name in ("env", "project"):
        (tmp_path / name / "bin").mkdir(parents=True)
    (tmp_path / "env" / "pyvenv.cfg").touch()
    installed = Frame(f"{tmp_path}/env/lib/python3.12/site-packages/theirs/data.py", 1, "load")
    entry, own = (Frame(f"{tmp_path}/{name}/bin/fit", 8, "<module>") for name in ("env", "project"))
    assert telling_frame((installed, entry)) == installed
    assert telling_frame((installed, own)) == own


def test_our_frames_are_known_in_another_environment(tmp_path):
    (package := tmp_path / "with" / "site-packages" / "ddp").mkdir(parents=True)
    (package / "mpi_library.py").touch()
    assert is_ours(Frame(f"{tmp_path}/with/site-packages/ddp/session.py", 1, "f"))
    assert not is_ours(Frame(f"{tmp_path}/without/site-packages/ddp/session.py", 1, "f"))


def crash_at(stack, last_call):
    failure = Failure("signal", "Aborted", stack)
    recent = (Call("call", 1, kind=last_call, site=USERS),)
    rank = RankSnapshot(0, "n1", alive=False, failure=failure, recent=recent)
    return build_report(Conclusion(JobSnapshot(1, {0: rank}), Verdict(Cause.CRASHED, (0,))))


@pytest.mark.parametrize("stack", [IN_OUR_HOOK, IN_OUR_HOOK[:1], ()], ids=["ours", "json", "none"])
def test_a_rank_that_dies_outside_its_program_after_a_receive_is_shown_at_that_receive(stack):
    report = crash_at(stack, Kind.RECEIVE)
    assert "crashed at job.py:6 in <module>" in report.summary
    assert "too small" in " ".join(report.advice)


def test_after_another_call_no_line_is_named():
    assert crash_at(IN_OUR_HOOK, Kind.COLLECTIVE).summary == "rank 0 crashed on host n1: Aborted"


@pytest.mark.parametrize("file", ["/project/loop.py", f"{ddp.__path__[0]}/train/loop.py"])
def test_a_crash_in_the_program_keeps_its_own_line(file):
    assert "at loop.py:9 in step" in crash_at((Frame(file, 9, "step"),), Kind.RECEIVE).summary


def test_an_exception_keeps_its_type_and_message_before_its_notes():
    error = ValueError("bad sample")
    error.__notes__ = ["while loading"]
    assert describe_error("exception", error).message == "ValueError: bad sample"


def test_a_c_stack_after_the_python_one_is_passed_over():
    dump = """Current thread 0x1 [python] (most recent call first):
  File "job.py", line 6 in <module>

Current thread's C stack trace (most recent call first):
  Binary file "python", at +0x1
"""
    assert main_stack(dump) == (Frame("job.py", 6, "<module>"),)


@pytest.mark.parametrize("size", [999, 999.7, 1000, 1023, 999.6 * 1024])
def test_no_size_is_written_with_an_exponent(size):
    assert "e+" not in size_text(size)
