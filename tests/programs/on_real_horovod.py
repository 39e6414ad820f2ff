"""Runs each of horovod_cases.py on Horovod itself, and prints the statements that fail there."""

import ast
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from cases import case_names

CASES = Path(__file__).with_name("horovod_cases.py")
# These are about what our layer refuses or detects, and Horovod does not.
OURS_ALONE = {
    "disagreements_are_caught",
    "what_is_lacking_is_named",
    "calls_out_of_order_are_refused",
    "adasum_replicas_are_checked",
}
# The differences that docs/horovod.md lists, taken out so that they hide no others.
CHANGES = {
    "ddp.horovod": "horovod.torch",
    "ddp.init().size > 2": "True",
    " is PAIR.included() is": " is",
    "lr=0.01 + RANK": "lr=0.01",
    "hvd.broadcast_optimizer_state(optimizer, root_rank=0)": "pass",
    "set_to_none=bool(step)": "",
    "splits=torch.arange(SIZE)": "splits=torch.arange(SIZE).int()",
    "hvd.synchronize(handles[name]).tolist()": "first(hvd.synchronize(handles[name])).tolist()",
    "mine(2, 3).t()": "mine(3, 2)",
    "mine().long()": "mine(1).long()",
    "[mine(RANK, 2), mine()]": "[mine(RANK, 2), mine(1)]",
    "([RANK, 2], [])": "([RANK, 2], [1])",
    ".char()": ".int()",
}


def first(result):
    return result[0] if isinstance(result, tuple) else result


class GoingOn(ast.NodeTransformer):
    """Puts each plain statement under `noting`, and drops those that expect an error."""

    def visit_With(self, node):
        expects_error = "pytest.raises" in ast.unparse(node.items[0])
        return ast.Pass() if expects_error else self.generic_visit(node)

    def visit_Assert(self, node):
        guarded = ast.parse(f"with noting({node.lineno}): pass").body[0]
        guarded.body = [node]
        return guarded

    visit_Expr = visit_Assign = visit_Assert


@contextlib.contextmanager
def noting(line):
    try:
        yield
    except Exception as error:
        words = " ".join(str(error).split())[:170]
        os.write(1, f"  line {line}: {type(error).__name__} {words}\n".encode())


def run_on_this_rank(name):
    source = CASES.read_text()
    for ours, theirs in CHANGES.items():
        assert ours in source, ours
        source = source.replace(ours, theirs)
    tree = ast.parse(source)
    for function in tree.body:
        if getattr(function, "name", "") == f"case_{name}":
            GoingOn().generic_visit(function)
    namespace = {"__name__": "cases", "noting": noting, "first": first}
    exec(compile(ast.fix_missing_locations(tree), CASES.name, "exec"), namespace)
    namespace[f"case_{name}"]()
    namespace["hvd"].barrier()  # the first rank to exit shuts Horovod down for all


def differences(name):
    """In a job of its own, which may hang. Horovod's Adasum needs a power of two of ranks."""
    launcher = ["mpirun", "--oversubscribe", "--timeout", "40", "-n", "4"]
    command = [*launcher, "-x", "HOROVOD_DYNAMIC_PROCESS_SETS=1", sys.executable, __file__, name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90)
    by_line = {line.partition(":")[0]: line for line in reversed(done.stdout.splitlines())}
    return [*sorted(by_line.values()), *["  the job failed"] * bool(done.returncode)]


if __name__ == "__main__":
    if sys.argv[1:]:
        run_on_this_rank(sys.argv[1])
    else:
        for name in (name for name in case_names(CASES.stem) if name not in OURS_ALONE):
            print(name, *differences(name), sep="\n", flush=True)
