"""The lines that open a run's output."""

import torch
from mpi4py import MPI

from ddp.comm.session import Session
from ddp.sync.reducer import Reducer
from ddp.train.learner import Learner
from ddp.train.schedule import Schedule
from ddp.train.sources import Source
from ddp.train.survey import Survey


def header(
    session: Session, learner: Learner, source: Source, facts: Survey, schedule: Schedule
) -> str:
    options = learner.options
    hosts = ", ".join(session.hosts[:4] + ["..."] * (len(session.hosts) > 4))
    vendor, version = MPI.get_vendor()
    buckets = [bucket for reducer in Reducer.active for bucket in reducer.layout.buckets]
    path = "shared window" if any(b.buffer.shared for b in buckets) else "MPI Allreduce"
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    shape = list(learner.present(facts.examples[0][:1]).shape[1:])
    sizes = f"{facts.train_size:,} train" if facts.train_size else "streamed"
    if source.test is None:
        sizes += ", no test set"
    elif hasattr(source.test, "__len__"):
        sizes += f", {len(source.test):,} test"
    batch = f"{options.batch_size}" + (f" x {options.accumulate}" if options.accumulate > 1 else "")
    rows = {
        "ranks": f"{session.size} on {_counted(len(session.hosts), 'host')} ({hosts}), "
        f"{_counted(torch.get_num_threads(), 'thread')} each",
        "transport": f"{path}, {vendor} {'.'.join(map(str, version))}",
        "model": f"{options.model}, {parameters:,} parameters, {options.precision}",
        "data": f"{source.name}: {sizes}, inputs {shape}, {facts.task}",
        "training": f"{schedule.steps:,} steps, batch {batch}, "
        f"{options.optimizer}, lr {schedule.peak:g}",
        "run folder": session.run_dir,
    }
    return "\n".join(f"{name:11}{value}" for name, value in rows.items())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
