"""Which line is named, and which words of an exception."""

import pytest

from ddp_watchdog.journal.exit_record import describe_error, main_stack
from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.frames import telling_frame
from ddp_watchdog.report.phrases import size_text


def test_the_line_is_the_users_also_in_an_installed_project():
    files = "torch/nn/linear.py", "theirs/data.py", "theirs/cli.py"
    stack = [Frame(f"/env/lib/site-packages/{file}", 1, "f") for file in files]
    assert telling_frame(tuple(stack)) == stack[1]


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
