"""The allreduce and step results as one picture. Bands and whiskers are quartiles."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddp.bench.timing import Spread
from peers import names
from peers.tables import Results, best_torch

_BARS = (names.ZERO, names.TORCH_ON_OURS, names.WRAPPER, names.SHARED, names.NO_SYNC)


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _allreduce(left, results.get("allreduce", {}))
    _steps(right, results.get("steps", {}))
    figure.savefig(path, dpi=80)


def _allreduce(axes: Axes, runs: Results) -> None:
    for number, (mpi, run) in enumerate(runs.items()):
        sizes = list(map(int, run["times"]))
        for name in ("raw MPI",) if number else ("mpi-ddp", "Gloo", "memcpy", "raw MPI"):
            spreads = (Spread.of(times[name]) for times in run["times"].values())
            middle, low, high = zip(*spreads, strict=True)
            axes.plot(sizes, middle, ".-", label=mpi if name == "raw MPI" else name)
            axes.fill_between(sizes, low, high, alpha=0.2)
    axes.set(title="Allreduce on 2 ranks (lower is better)", xlabel="bytes", ylabel="seconds")
    if runs:
        axes.set(xscale="log", yscale="log")
        axes.legend()


def _steps(axes: Axes, runs: Results) -> None:
    for number, name in enumerate(_BARS if runs else ()):
        spreads = [
            Spread.of_ratios(best_torch(r["times"]), r["times"][name]) for r in runs.values()
        ]
        whiskers = [[s.median - s.low for s in spreads], [s.high - s.median for s in spreads]]
        places = [place + (number - 2) / 6 for place in range(len(runs))]
        axes.bar(places, [s.median for s in spreads], 1 / 6, yerr=whiskers, label=name)
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xticks(range(len(runs)), [title.replace(", ", "\n") for title in runs])
    axes.set(title="A step's speed over PyTorch DDP on Gloo (higher is better)")
    if runs:
        axes.legend(ncols=2, fontsize="small")
        axes.margins(y=0.25)
