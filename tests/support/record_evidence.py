"""Runs each watched program for real, and stores what its monitor saw for the unit tier.

Usage: record_evidence.py [PART ...]. With parts, only the cases whose names contain one are run.
The environment with the simulated GPU records those on NCCL, and any other records the rest.
"""

import functools
import site
import sys
import tempfile
from pathlib import Path

import compiling
import nccl_jobs
import plain_jobs
import torch_jobs
from launching import Job
from replay import store

# A sentinel ignores PYTHONPATH, so only a .pth file can make it record what it sees.
HOOK_FILE = Path(site.getsitepackages()[0], "record_evidence.pth")
HOOK = (
    "import os, sys; 'TEST_EVIDENCE' in os.environ and 'ddp_watchdog.monitor.sentinel' in sys.argv "
    f"and (sys.path.append({str(Path(__file__).parent)!r}), "
    "__import__('replay').record_in(os.environ['TEST_EVIDENCE']))"
)


def watch_c(start, name, env):
    program = compiling.build(Path(env["TEST_EVIDENCE"]).parent, "-g")
    env = compiling.CASES[name].variables(1.5) | env
    return start(["watch", "--", "mpirun", "-n", 3, program, name], 0, env=env, program="ddp")


RECORDERS = {
    "mpi4py": (plain_jobs.CASES, plain_jobs.watch),
    "c": (compiling.CASES, watch_c),
    "torch": ([*torch_jobs.EXPECTED, "healthy"], torch_jobs.watch),
}
if "simulated_gpu" in sys.modules:
    RECORDERS = {"nccl": ([*nccl_jobs.FAULTY, *nccl_jobs.HEALTHY], nccl_jobs.watch)}


def main(parts):
    for recorder, (names, watch) in RECORDERS.items():
        for name in names:
            if any(part in f"{recorder}/{name}" for part in parts):
                with tempfile.TemporaryDirectory() as folder:
                    log = Path(folder, "evidence.jsonl")
                    env = {"PYTHONPATH": None, "TEST_EVIDENCE": str(log)}
                    watch(functools.partial(Job, log.parent), name, env=env).finish()
                    store(log, f"{recorder}/{name}")
                print(f"recorded {recorder}/{name}", flush=True)


if __name__ == "__main__":
    HOOK_FILE.write_text(HOOK)
    try:
        main(sys.argv[1:] or [""])
    finally:
        HOOK_FILE.unlink()
