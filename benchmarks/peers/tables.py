"""The results as Markdown tables. A cell is a median, with its quartiles in brackets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import mean, median
from typing import Any

from ddp.bench.timing import Spread
from ddp_watchdog.report.phrases import duration_text, size_text
from peers import names

Results = dict[str, Any]
Times = dict[str, list[float]]

_ON_A_LINK = ("mpi-ddp", "raw MPI", "Gloo")


def _table(title: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return f"{title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _time(seconds: list[float]) -> str:
    return duration_text(median(seconds))


def _ratio(above: list[float], below: list[float]) -> str:
    return "{:.2f} ({:.2f}-{:.2f})".format(*Spread.of_ratios(above, below))


def best_torch(times: Times) -> list[float]:
    return min(times[names.TORCH_DEFAULT], times[names.TORCH_TUNED], key=median)


def allreduce(results: Results) -> Iterator[str]:
    heads = ["size", "mpi-ddp", "raw MPI", "Gloo", "memcpy", "raw MPI / ours", "Gloo / ours"]
    for mpi, run in results.items():
        rows = (
            [size_text(int(size)), *(_time(times[name]) for name in heads[1:5])]
            + [_ratio(times[peer], times["mpi-ddp"]) for peer in heads[2:4]]
            for size, times in run["times"].items()
        )
        yield _table(f"Allreduce on 2 ranks, {mpi}", heads, rows)


def _steps(title: str, run: Results) -> str:
    times = run["times"]
    peers = {
        "the faster DDP": best_torch(times),
        "DDP's defaults": times[names.TORCH_DEFAULT],
    }
    peers |= {
        name: times[name]
        for name in (names.ZERO, names.TORCH_LOW_RANK, names.NO_SYNC)
        if name in times
    }
    rows = (
        [name, _time(own), *(_ratio(peer, own) for peer in peers.values())]
        for name, own in times.items()
    )
    heads = ["", "a step", *(f"speed over {name}" for name in peers)]
    return _table(f"Steps: {title}, {run['parameters']:,} parameters", heads, rows)


def steps(results: Results) -> Iterator[str]:
    return (_steps(title, run) for title, run in results.items())


def links(results: Results) -> Iterator[str]:
    for gigabits, runs in results.items():
        where = f"two hosts at {gigabits} Gbit/s" if gigabits.isdigit() else "two hosts, no limit"
        rows = (
            [size_text(int(size)), run["threads"], *(_time(times[name]) for name in _ON_A_LINK)]
            + [_ratio(times[peer], times["mpi-ddp"]) for peer in _ON_A_LINK[1:]]
            for run in (runs["allreduce"], runs["crowded"])
            for size, times in run["times"].items()
        )
        heads = ["size", "threads", *_ON_A_LINK, "raw MPI / ours", "Gloo / ours"]
        yield _table(f"Allreduce: {where}", heads, rows)
        if "step" in runs:
            yield _steps(where, runs["step"])


def accuracy(results: Results) -> Iterator[str]:
    rows = ([way, ", ".join(map(str, each)), f"{mean(each):.2f}"] for way, each in results.items())
    yield _table("Test accuracy on Fashion-MNIST, %", ["", "by seed", "mean"], rows)


def memory(results: Results) -> Iterator[str]:
    pss = {name: run["readings"][-1]["pss_bytes"] for name, run in results.items()}
    rows = (
        [
            name,
            size_text(own),
            *(f"{own / pss[peer]:.0%}" for peer in (names.TORCH_TUNED, names.ZERO)),
        ]
        for name, own in pss.items()
    )
    yield _table("Memory of 4 ranks", ["", "PSS", "of PyTorch DDP's", "of ZeRO's"], rows)


def growth(results: Results) -> Iterator[str]:
    readings = {model: run["readings"] for model, run in results["footprints"].items()}
    times = results["steps"]["times"]
    rows = []
    for what, small in (("parameters", "mlp"), ("tensors", "tiny tensors")):
        large = f"{small} x10"
        ours, bare = (_ratio(times[f"{large}: {n}"], times[f"{small}: {n}"]) for n in names.GROWING)
        memory = readings[large][0]["pss_bytes"] / readings[small][0]["pss_bytes"]
        rows.append([what, ours, bare, f"{memory:.2f}"])
    few, many = readings["mlp"]
    time, memory = (f"{many[key] / few[key]:.2f}" for key in ("seconds", "pss_bytes"))
    rows.append(["steps", time, "", memory])
    yield _table("Growth", ["ten times the", "time", "time with no sync", "memory"], rows)


TABLES: dict[str, Callable[[Results], Iterator[str]]] = {
    table.__name__: table for table in (allreduce, steps, links, accuracy, memory, growth)
}
