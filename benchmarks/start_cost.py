"""How much later a job starts under `ddp watch`: python benchmarks/start_cost.py [ROUNDS]

Plain and watched launches of 2 ranks take turns. A rank's start lasts from its `exec` until it
has come through `MPI_Init` or `init_process_group`. The whole launch also counts the launcher, and
`ddp watch` itself.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN = Path(sys.executable).parent
_STAMPED = ["sh", "-c", 'date "+began %s.%N"; exec "$@"', "sh"]
_JOINED = "import os, time; os.write(1, f'joined {time.time()}\\n'.encode())"
_TORCH = f"import torch.distributed as d; d.init_process_group('gloo'); {_JOINED}; d.barrier()"
_C = r"""
#include <mpi.h>
#include <stdio.h>
#include <time.h>
int main(void) {
    struct timespec now;
    MPI_Init(NULL, NULL);
    clock_gettime(CLOCK_REALTIME, &now);
    printf("joined %ld.%09ld\n", (long)now.tv_sec, now.tv_nsec);
    return MPI_Finalize();
}
"""


def launch(command: list[str], folder: str) -> tuple[float, float]:
    """Return the seconds until all ranks had joined, from the first rank and from the launch."""
    launched = time.time()
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, cwd=folder, env=variables, text=True, timeout=120)
    began = min(map(float, re.findall(r"began (\S+)", output)))
    joined = max(map(float, re.findall(r"joined (\S+)", output)))
    return joined - began, joined - launched


def main(rounds: int, folder: str) -> None:
    compiler = [f"{BIN}/mpicc", "-x", "c", "-", "-o", f"{folder}/program"]
    subprocess.run(compiler, input=_C, text=True, check=True)
    mpirun = [f"{BIN}/mpirun", "--bind-to", "none", "-n", "2", *_STAMPED]
    torchrun = [f"{BIN}/torchrun", "--nproc-per-node", "2", "--no-python", *_STAMPED]
    commands = {
        "torchrun": [*torchrun, sys.executable, "-c", _TORCH],
        "mpi4py": [*mpirun, sys.executable, "-c", f"from mpi4py import MPI; {_JOINED}"],
        "C": [*mpirun, "./program"],
    }
    print("seconds   rank: plain  added   launch: plain  added")
    for name, command in commands.items():
        watched = [f"{BIN}/ddp", "watch", "--", *command]
        launch(watched, folder)  # this one fills the caches
        pairs = [(launch(command, folder), launch(watched, folder)) for _ in range(rounds)]
        row = f"{name:9}"
        for measure, width in enumerate((12, 16)):
            plain = statistics.median(first[measure] for first, _ in pairs)
            added = statistics.median(second[measure] - first[measure] for first, second in pairs)
            row += f"{plain:{width}.2f}{added:7.2f}"
        print(row, flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 15, scratch)
