"""The lines that open a run's output."""

from collections.abc import Sequence

import torch

from ddp.checkpoint.saver import Saver
from ddp.comm.core.transport_check import confirmation
from ddp.comm.paths.choice import paths_of
from ddp.session import Session
from ddp.sync.averaging.reduction import DEFAULT_LOW_RANK
from ddp.sync.reducer import Reducer
from ddp.train.data.datasets import Source
from ddp.train.data.survey import Survey
from ddp.train.learner import Learner
from ddp.train.options import Options
from ddp.train.reading import SPLITS
from ddp.train.schedule import Schedule
from ddp_watchdog.report.phrases import counted, first_few


def header(
    session: Session,
    learner: Learner,
    source: Source,
    facts: Survey,
    schedule: Schedule,
    saver: Saver,
    left_out: Sequence[str],
) -> dict[str, str]:
    options, objective = learner.options, learner.objective
    hosts = first_few(session.hosts, 4)
    buckets = [bucket for reducer in Reducer.active for bucket in reducer.layout.buckets]
    window = any(bucket.buffer.shared for bucket in buckets)
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    present, example = objective.present, facts.examples.batch(1)[0]
    shape: object = list(present(example).shape[1:])
    if present.passing != "lone":
        shape = f"({', '.join(present.fields or example)})"
    sizes = f"{facts.train_size:,} train" if facts.train_size else "streamed"
    for split in ("val", "test"):
        if hasattr(dataset := source.splits.get(split, 0), "__len__"):
            sizes += f", {len(dataset):,} {SPLITS[split]}"
    sizes += ", no test set" * (len(source.splits) == 1)
    batch = f"{options.batch_size}" + (f" x {options.accumulate}" if options.accumulate > 1 else "")
    rows = {
        "ranks": f"{session.size} on {counted(len(session.hosts), 'host')} ({hosts}), "
        f"{counted(torch.get_num_threads(), 'thread')} each",
        "transport": _transport(session, window),
        "model": f"{options.model}, {parameters:,} parameters, {options.precision}"
        + f", on {learner.device.type}" * (learner.device.type != "cpu"),
        "data": f"{source.name}: {sizes}, inputs {shape}, {objective.task}",
        **source.description.notes,
        "training": f"{schedule.steps:,} steps, batch {batch}, "
        f"{options.optimizer}, lr {schedule.peak:g}",
        "run folder": str(session.run_dir),
    }
    if objective.function or objective.from_model:
        rows["loss"] = options.loss or "the model's own"
    if options.compress:
        rows["compress"] = _compression(session, options, window)
    if saver.step:
        rows["resumed"] = f"after step {saver.step:,}, from {saver.latest}"
    elif options.init_from:
        rows["weights"] = f"from {options.init_from}"
        rows["weights"] += f"; left out {', '.join(left_out)}, for a new head" * bool(left_out)
    return rows


def as_text(rows: dict[str, str]) -> str:
    shown = {name: text if text.isprintable() else ascii(text) for name, text in rows.items()}
    return "\n".join(f"{name:11}{text}" for name, text in shown.items())


def _compression(session: Session, options: Options, window: bool) -> str:
    low_rank = options.compress == "powersgd"
    name = f"powersgd of rank {options.compress_rank or DEFAULT_LOW_RANK}" if low_rank else "bf16"
    if session.size == 1 or (len(session.hosts) == 1 and (window or low_rank)):
        return f"{name}, unused: no gradient leaves this host (between hosts it is inexact)"
    return f"{name}, inexact: the result differs from one process's"


def _transport(session: Session, window: bool) -> str:
    route, library = session.route, paths_of(session.world).library
    carrier = "shared window" if window else "MPI Allreduce"
    parts = [f"data path {library.name}" if library else carrier, session.watchdog.identity.mpi]
    if route.networked or route.overruled_by:
        parts.insert(
            0, ", ".join(filter(None, [str(route), confirmation(route, session.carriers)]))
        )
    return "; ".join(parts) if len(parts) > 2 else ", ".join(parts)
