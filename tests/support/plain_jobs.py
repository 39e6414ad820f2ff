"""Starts the mpi4py programs of plain_mpi.py, and reads the verdicts in their docstrings."""

import ast
import sys

from launching import PROGRAMS
from verdicts import Case

WATCH, PLAIN = ["-m", "ddp.watch"], PROGRAMS / "plain_mpi.py"


def _read_cases():
    cases, source = {}, PLAIN.read_text()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("case_"):
            body = enumerate(source.splitlines()[node.lineno : node.end_lineno], node.lineno + 1)
            marked = [number for number, line in body if line.endswith("# here")]
            cases[node.name.removeprefix("case_")] = Case.parse(ast.get_docstring(node), marked)
    return cases


CASES = _read_cases()


def run_watched(start, arguments, ranks, env, recorder):
    """Under `ddp watch` the recorder in C journals mpi4py's calls, and otherwise Python's does."""
    if recorder == "python":
        return start([*WATCH, *arguments], ranks=ranks, env=env)
    command = ["watch", "--", "mpirun", "-n", ranks, sys.executable, *arguments]
    return start(command, ranks=0, env=env, program="ddp")


def watch(start, name, env=None, recorder="python"):
    env = CASES[name].variables(1.5) | (env or {})
    return run_watched(start, [PLAIN, f"case_{name}"], 3, env, recorder)
