"""Launches the jobs of each section of the benchmark."""

import itertools
import json
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lab import Lab
from launching import BIN, Job
from peers import names

Results = dict[str, Any]

_ROOT = Path(__file__).parents[2]
_FASHION = "/usr/share/datasets/fashion-mnist"
_DEADLINE_S = 1200
_MIB = 1 << 20
_SIZES = [4, 256, 4096, 16 << 10, 64 << 10, 256 << 10, _MIB, 4 * _MIB, 25 * _MIB, 256 * _MIB]
_OTHER_MPIS = ("mpich", "impi-rt")
_ENVIRONMENT = {
    "PYTHONPATH": str(_ROOT / "benchmarks"),
    "OMP_NUM_THREADS": "1",
    # No launcher binds a rank, so that the threads of Gloo and ours may use an idle core.
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "I_MPI_PIN": "0",
}


def _run(
    job: str,
    arguments: Sequence[object],
    ranks: int = 2,
    bin_dir: Path = BIN,
    across: tuple[Lab, str] | None = None,
    threads: int = 1,
) -> Results:
    print(f"running {job} {' '.join(map(str, arguments[:3]))}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = ["-m", "peers.rank", job, folder / "out.json", *arguments]
        environment = _ENVIRONMENT | {"OMP_NUM_THREADS": str(threads)}
        if across:
            started = across[0].mpirun(folder, command, environment, across[1])
        else:
            started = Job(folder, command, ranks, environment, bin_dir=bin_dir)
        started.succeed(_DEADLINE_S)
        return json.loads((folder / "out.json").read_text())


def allreduce(rounds: int) -> Results:
    """One process holds one MPI, so each has its own job, with us and Gloo beside it."""
    folders = [BIN, *(_ROOT / "build" / name / "bin" for name in _OTHER_MPIS)]
    runs = [_run("allreduce", [rounds, *_SIZES], bin_dir=f) for f in folders if f.exists()]
    return {run["mpi"]: run for run in runs}


def steps(rounds: int) -> Results:
    jobs = [(model, 2) for model in ("mlp", "transformer", "resnet", "tiny tensors")] + [("mlp", 4)]
    return {
        f"{model}, {ranks} ranks": _run("step", [rounds, model, *names.ON_ONE_HOST], ranks)
        for model, ranks in jobs
    }


def links(rounds: int) -> Results:
    if os.geteuid() != 0:
        raise SystemExit("The section `links` makes network namespaces, and so needs root.")
    results = {}
    with Lab() as lab:
        for gigabits in (1, 10):
            for host in ("h1", "h2"):
                lab.slow_down(host, f"{gigabits}gbit", burst="256k")
            pair = (lab, "h1:1,h2:1")
            sizes = [4, 4 * _MIB, 25 * _MIB]
            results[str(gigabits)] = {
                "allreduce": _run("allreduce", [rounds, *sizes], across=pair),
                "crowded": _run("allreduce", [rounds, sizes[-1]], across=pair, threads=2),
                "step": _run("step", [rounds, "mlp", *names.ACROSS_HOSTS], across=pair),
            }
            lab.mend()
        results["unlimited"] = {
            name: _run("allreduce", [rounds, 25 * _MIB], across=pair, threads=threads)
            for name, threads in (("allreduce", 1), ("crowded", 2))
        }
    return results


def accuracy(_: int) -> Results:
    """The trainer's CNN on Fashion-MNIST, on two hosts, for three seeds."""
    train = ["-m", "ddp.train", "--data", _FASHION, "--model", "cnn", "--epochs", 2]
    low_rank = ["--compress", "powersgd", "--compress-rank"]
    results = defaultdict(list)
    ways = {"exact": [], "PowerSGD of rank 1": [*low_rank, 1], "of rank 4": [*low_rank, 4]}
    with Lab() as lab:
        for seed, (way, options) in itertools.product(range(3), ways.items()):
            with tempfile.TemporaryDirectory() as name:
                command = [*train, "--seed", seed, *options]
                job = lab.mpirun(Path(name), command, _ENVIRONMENT, "h1:1,h2:1")
                found = re.findall(r"accuracy ([\d.]+)", job.succeed(_DEADLINE_S).output)
            results[way].append(float(found[-1]))
            print(f"seed {seed}, {way}: {found[-1]}%", flush=True)
    return results


def memory(_: int) -> Results:
    contenders = (names.TORCH_TUNED, names.ZERO, names.WRAPPER, names.SHARED)
    return {name: _run("footprint", ["mlp x10", name, 2], ranks=4) for name in contenders}


def growth(rounds: int) -> Results:
    marks = {"mlp": [30, 300], "mlp x10": [1], "tiny tensors": [1], "tiny tensors x10": [1]}
    footprints = {m: _run("footprint", [m, names.WRAPPER, *steps]) for m, steps in marks.items()}
    return {"footprints": footprints, "steps": _run("growth", [rounds])}


SECTIONS: dict[str, Callable[[int], Results]] = {
    section.__name__: section for section in (allreduce, steps, links, accuracy, memory, growth)
}
