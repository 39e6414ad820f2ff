"""Builds the C and Fortran programs of the tests, and reads the verdicts that they expect."""

import re
import subprocess

from launching import PROGRAMS, job_environment
from verdicts import Case, assert_verdict

SOURCE = PROGRAMS / "plain_mpi.c"
FORTRAN_SOURCE = PROGRAMS / "plain_mpi.F90"


def _read_cases(source, heading):
    cases, lines = {}, []
    for number, line in enumerate(source.read_text().splitlines(), 1):
        if found := re.match(heading, line):
            cases[found[1]] = Case.parse(found[2], lines := [])
        elif line.endswith(("// here", "! here")):
            lines.append(number)
    return cases


CASES = _read_cases(SOURCE, r'CASE\((\w+), "(\w.*)"')
FORTRAN_CASES = _read_cases(FORTRAN_SOURCE, r" +subroutine (\w+)\(\) ! case: (.*)")


def build(folder, *options, source=SOURCE, compiler="mpicc"):
    """With the mpicc that belongs to the tests' mpirun, unless another is given."""
    program = folder / source.stem
    command = [compiler, "-O1", "-pthread", *options, source, "-o", program]
    subprocess.run(command, env=job_environment(), check=True, timeout=120)
    return program


def assert_case(job, name, source=SOURCE):
    case, function = (
        (CASES[name], name) if source == SOURCE else (FORTRAN_CASES[name], f"cases::{name}")
    )
    if case.cause == "healthy":
        assert "ddp" not in job.succeed().output
        return None
    report = assert_verdict(job, case.cause, case.culprits)
    assert case.op in ("-", report["collective"] and report["collective"]["op"]), job.output
    for culprit in case.culprits:
        stack = report["ranks"][culprit]["stack"]
        own = [(f["line"], f["function"]) for f in stack if f["file"] == str(source)]
        assert {(line, function) for line in case.lines} <= set(own), job.output
    return report
