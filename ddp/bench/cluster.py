"""What `ddp bench` measures, and how it prints it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ddp.bench import workload
from ddp.bench.timing import Spread, interleave
from ddp.comm.communicator import Communicator
from ddp.comm.paths import gpus
from ddp.comm.paths.choice import paths_of
from ddp.session import Session
from ddp.sync.buckets import DEFAULT_CAP_MB
from ddp.sync.wrapper import DistributedDataParallel
from ddp_watchdog.report.phrases import counted, duration_text, size_text

FORMAT = 1
_SIZES = (4, 1 << 10, 64 << 10, 256 << 10, *(1 << power for power in range(20, 29, 2)))
_LONGEST_CALL_S = 0.15  # the next size would take four times as long
_NEAR_PEAK = 0.8

Record = dict[str, Any]


def measure(session: Session, device: torch.device, rounds: int, most_bytes: int) -> Record:
    """Time allreduces of growing sizes and a training step, and return the record. Collective."""
    comm = Communicator(session.world, session.local_rank)
    rows: list[Record] = []
    for size in (size for size in _SIZES if size <= most_bytes):
        call = functools.partial(_allreduce, comm, torch.zeros(size // 4, device=device))
        seconds = Spread.of(interleave(comm, {size: call}, rounds, turn_s=0.01)[size])
        # Bus bandwidth counts what each rank sends in the best algorithm, to compare with a link.
        bus = 2 * (comm.size - 1) / comm.size * size / seconds.median
        rows.append({"bytes": size, "seconds": seconds._asdict(), "bus_bytes_per_s": bus})
        if seconds.median > _LONGEST_CALL_S:
            break
    bucket_mb = suggest_bucket_mb(rows)
    return {
        "format": FORMAT,
        "ranks": comm.size,
        "hosts": len(session.hosts),
        "threads": torch.get_num_threads(),
        "device": device.type,
        "mpi": session.watchdog.identity.mpi,
        "transport": _transport(session),
        "latency_s": rows[0]["seconds"]["median"],
        "allreduce": rows,
        "step": _measure_step(comm, device, rounds, bucket_mb),
        "bucket_cap_mb": bucket_mb,
    }


def _allreduce(comm: Communicator, tensor: torch.Tensor) -> None:
    gpus.settle(comm.allreduce(tensor))  # NCCL returns before it is done


def _transport(session: Session) -> str:
    if library := paths_of(session.world).library:
        return library.name
    return str(session.route) if session.route.networked else "shared memory"


def suggest_bucket_mb(rows: list[Record]) -> int:
    """Return the smallest size that comes near the best rate, since small buckets leave earlier."""
    rates = {row["bytes"] >> 20: row["bus_bytes_per_s"] for row in rows if row["bytes"] >> 20}
    good = (size for size, rate in rates.items() if rate >= _NEAR_PEAK * max(rates.values()))
    return int(min(good, default=DEFAULT_CAP_MB))


def _measure_step(comm: Communicator, device: torch.device, rounds: int, bucket_mb: int) -> Record:
    alone = workload.mlp().to(device)
    synced = DistributedDataParallel(workload.mlp().to(device), bucket_cap_mb=bucket_mb)
    steps: dict[str, Callable[[], None]] = {
        name: workload.stepper(model, workload.adamw(model), comm.rank)
        for name, model in (("alone", alone), ("synced", synced))
    }
    times = interleave(comm, steps, rounds, turn_s=0.15)
    return {
        "parameters": sum(parameter.numel() for parameter in alone.parameters()),
        "batch_per_rank": workload.BATCH,
        "seconds": Spread.of(times["synced"])._asdict(),
        "seconds_without_sync": Spread.of(times["alone"])._asdict(),
        "scaling_efficiency": Spread.of_ratios(times["alone"], times["synced"])._asdict(),
    }


def as_text(record: Record) -> str:
    def timed(spread: Record) -> str:
        median, low, high = (duration_text(spread[key]) for key in Spread._fields)
        return f"{median:>9}  ({low} to {high})"

    step = record["step"]
    lines = [
        f"{counted(record['ranks'], 'rank')} on {counted(record['hosts'], 'host')}, "
        f"{counted(record['threads'], 'thread')} each, {record['device']}; "
        f"{record['transport']}; {record['mpi']}",
        "",
        f"{'allreduce':>9}  {'bus bandwidth':>14}  {'median':>9}  (quartiles)",
    ]
    for row in record["allreduce"]:
        rate = f"{size_text(round(row['bus_bytes_per_s']))}/s"
        lines.append(f"{size_text(row['bytes']):>9}  {rate:>14}  {timed(row['seconds'])}")
    lines += [
        "",
        f"latency             {duration_text(record['latency_s']):>9}",
        f"step time           {timed(step['seconds'])}",
        f"  with no sync      {timed(step['seconds_without_sync'])}",
        f"scaling efficiency  {step['scaling_efficiency']['median']:9.0%}",
        f"The step is of an MLP with {step['parameters']:,} parameters, at batch "
        f"{step['batch_per_rank']} a rank. More work for each parameter scales better.",
        "",
        f"Suggested bucket size: {record['bucket_cap_mb']} MiB "
        "(--bucket-cap-mb, or the wrapper's bucket_cap_mb).",
    ]
    return "\n".join(lines)
