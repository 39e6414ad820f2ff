"""Starts the mpi4py programs of plain_mpi.py, and reads the verdicts in their docstrings."""

import ast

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


def watch(start, name, env=None):
    env = CASES[name].variables(1.5) | (env or {})
    return start([*WATCH, PLAIN, f"case_{name}"], ranks=3, env=env)
