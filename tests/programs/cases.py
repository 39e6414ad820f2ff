"""Lets one MPI job run many test cases, each on every rank."""

import ast
import gc
import json
import os
import traceback
from pathlib import Path


def case_names(program):
    """Read without importing, so that collecting the tests starts neither torch nor MPI."""
    tree = ast.parse(Path(__file__).with_name(f"{program}.py").read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [name.removeprefix("case_") for name in names if name.startswith("case_")]


def run_cases(namespace, variants=None):
    """`variants` maps a suffix for the case's name to a function that runs the case."""
    import ddp

    comm, outcomes = ddp.init(), {}
    gc.freeze()  # or each collection would go through all of torch
    for name in case_names(Path(namespace["__file__"]).stem):
        if not any(part in name for part in os.environ.get("ONLY_CASE", name).split("|")):
            continue
        for suffix, run in (variants or {"": lambda case: case()}).items():
            if os.environ.get("ONLY_VARIANT", suffix) != suffix:
                continue
            try:
                run(namespace[f"case_{name}"])
                outcomes[name + suffix] = "passed"
            except BaseException:
                outcomes[name + suffix] = traceback.format_exc()
            Path(f"outcomes-{comm.rank}.json").write_text(json.dumps(outcomes))
            comm.barrier("between cases")
