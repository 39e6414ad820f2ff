"""Runs each of horovod_cases.py on Horovod itself, in a job of its own, and prints how it ends."""

import re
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


def run_on_this_rank(name):
    source = CASES.read_text().replace("ddp.horovod", "horovod.torch")
    source = source.replace("ddp.init().size > 2", "True")
    source = source.replace(" is PAIR.included() is", " is")  # Horovod raises before init
    namespace = {"__name__": "cases"}
    exec(compile(source, CASES.name, "exec"), namespace)
    namespace[f"case_{name}"]()


def outcome(name):
    command = ["mpirun", "--oversubscribe", "--timeout", "40", "-n", "3", sys.executable]
    done = subprocess.run([*command, __file__, name], capture_output=True, text=True, timeout=90)
    lines = re.findall(rf'{CASES.name}", line (\d+), in case_', done.stderr)
    errors = re.findall(r"^[\w.]*(?:Error|Failed).*", done.stderr, re.MULTILINE)
    return f"line {lines[:1]}: {errors[:1] or 'no end'}" if done.returncode else "passed"


if __name__ == "__main__":
    if sys.argv[1:]:
        run_on_this_rank(sys.argv[1])
    else:
        for name in case_names(CASES.stem):
            print(f"{name}: {'ours alone' if name in OURS_ALONE else outcome(name)}", flush=True)
