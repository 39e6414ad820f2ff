"""Which programs get a standby, and where it waits."""

import pytest

from ddp.standby import first_line_of_work
from ddp_launch.run.standby import as_standby


@pytest.mark.parametrize(
    ("program", "options"),
    [
        (["python", __file__, "-c"], []),
        (["/a/python3.12", "-u", "-W", "error", "-m", "ddp.train"], ["-u", "-W", "error"]),
    ],
)
def test_a_file_or_module_keeps_its_options_and_arguments(program, options):
    rest = program[1 + len(options) :]
    assert as_standby(program) == [program[0], *options, "-m", "ddp.standby", *rest]


@pytest.mark.parametrize(
    "program",
    [["sh", __file__], ["python", "-c", "1"], ["python", "-I", __file__], ["python", "absent.py"]],
)
def test_anything_else_restarts_cold(program):
    assert as_standby(program) is None


@pytest.mark.parametrize(
    ("preamble", "passes"),
    [
        ("os.environ['A'] = '1'", True),
        ("sys.path.append('a')", True),
        ("try: import b\nexcept ImportError: b = None", True),
        ("def f(): open('a', 'w')", True),
        ("log = open('a', 'w')", False),
        ("try: resume()\nexcept OSError: pass", False),
    ],
)
def test_it_waits_before_the_first_line_that_could_have_an_effect(preamble, passes):
    source = f"'''Trains.'''\nimport os, sys\n{preamble}\nimport torch\nmain()"
    assert first_line_of_work(source.encode()) == (source.count("\n") + 1 if passes else 3)
