"""What a lost host costs under `ddp run`, torchrun's elastic mode and torchft. It needs root.

Three hosts on 10 Gbit/s have a rank each. One loses its links and its processes at once, and the
other two go on. The launchers take turns. Then it measures the backup's cost on two hosts.
"""

import argparse
import contextlib
import itertools
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from lab import HOSTS, Lab
from launching import Job
from remote_logins import RemoteLogins
from restart_cost import JOB, steps_in

TORCHFT = Path(__file__).parents[1] / "build" / "torchft" / "bin"
_TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "1"]
_VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth1"}
_SETTLE_S = 15.0


def with_ddp_run(lab: Lab, folder: Path, job: list[object], env: dict[str, str]) -> Job:
    options = ["-n", 3, "-H", "h1:1,h2:1,h3:1", "--min-ranks", 2]
    return lab.ddp(folder, ["run", *options, "--", "python", *job], env)


def with_torchrun(lab: Lab, folder: Path, job: list[object], env: dict[str, str]) -> Job:
    options = ["--nnodes", "2:3", "--max-restarts", 3, "--rdzv-backend", "c10d"]
    options += ["--rdzv-endpoint", "h1:29400", "--rdzv-id", "job"]
    agents = [lab.python(folder, [*_TORCHRUN, *options, *job], env, host) for host in HOSTS]
    return agents[0]


def with_torchft(lab: Lab, folder: Path, job: list[object], env: dict[str, str]) -> Job:
    options = ["--min_replicas", 2, "--quorum_tick_ms", 100, "--join_timeout_ms", 10_000]
    lab.python(folder, options, bin_dir=TORCHFT, program="torchft_lighthouse")
    env = env | {"TORCHFT_LIGHTHOUSE": "http://h1:29510"}
    agents = [lab.python(folder, [*_TORCHRUN, *job], env, host, bin_dir=TORCHFT) for host in HOSTS]
    return agents[0]


LAUNCHERS = {"ddp run": with_ddp_run, "torchrun": with_torchrun, "torchft": with_torchft}


def one_round(name: str, lab: Lab, folder: Path, width: int, settle_s: float) -> dict[str, float]:
    (folder / "steps.log").touch()
    for host in HOSTS:
        lab.slow_down(host, "10gbit", burst="256k")
    with contextlib.closing(RemoteLogins(lab, folder)) as logins:
        job = LAUNCHERS[name](lab, folder, [JOB, folder, width], _VARIABLES | logins.variables)
        job.wait_until(lambda: steps_in(folder))
        time.sleep(settle_s)
        logins.cut_off("h2")
        lab.signal("h2", signal.SIGSTOP)
        lab.signal("h2", signal.SIGKILL)
        lost = time.time()
        job.wait_until(lambda: steps_in(folder)[-1].at > lost + 1)
    last, first = next(p for p in itertools.pairwise(steps_in(folder)) if p[1].at > lost + 1)
    return {"loss to next step, s": first.at - lost, "steps redone": last.number + 1 - first.number}


def backup_cost(lab: Lab) -> str:
    """Return what backup_cost.py prints on two hosts, when nothing fails."""
    for host in HOSTS:
        lab.slow_down(host, "10gbit", burst="256k")
    command = ["run", "-n", 2, "-H", "h1,h2", "--", "python", JOB.with_name("backup_cost.py")]
    with tempfile.TemporaryDirectory() as folder:
        output = lab.ddp(Path(folder), command, _VARIABLES).succeed(900).output
    return "\n".join(line for line in output.splitlines() if line.endswith("%"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, default=256, help="of the MLP's layers")
    parser.add_argument("--only", nargs="*", choices=LAUNCHERS, default=list(LAUNCHERS))
    parser.add_argument("--no-cost", action="store_true", help="leave out the cost of each step")
    options = parser.parse_args()
    results: dict[tuple[str, str], list[float]] = defaultdict(list)
    with Lab() as lab:
        for number, name in itertools.product(range(options.rounds), options.only):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    found = one_round(
                        name, lab, Path(folder), options.width, _SETTLE_S + 2 * number
                    )
                finally:
                    lab.mend()
            for figure, value in found.items():
                results[name, figure].append(value)
        if not options.no_cost:
            print(backup_cost(lab))
    for (name, figure), values in results.items():
        spread = f"{min(values):.3g}-{max(values):.3g}"
        print(f"{name}: {figure}: {statistics.median(values):.3g} ({spread})")


if __name__ == "__main__":
    main()
