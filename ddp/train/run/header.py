"""Describes a run in the lines that open its output."""

from collections.abc import Sequence, Sized

import torch

from ddp.checkpoint.saver import Saver
from ddp.comm.core.transport_check import confirmation
from ddp.comm.paths.choice import paths_of
from ddp.session import Session
from ddp.sync.averaging.reduction import DEFAULT_LOW_RANK
from ddp.sync.reducer import Reducer
from ddp.train.common.options import Options
from ddp.train.common.reading import SPLITS
from ddp.train.data.datasets import Source
from ddp.train.data.survey import Survey
from ddp.train.model.objective import Objective
from ddp.train.run.learner import Learner
from ddp.train.run.schedule import Schedule
from ddp_watchdog.report.phrases import counted, first_few


def header(
    session: Session,
    *,
    learner: Learner,
    source: Source,
    facts: Survey,
    schedule: Schedule,
    saver: Saver,
    left_out: Sequence[str],
) -> dict[str, str]:
    """Return the text of each line, by its title. `left_out` names layers --init-from skipped."""
    options = learner.options
    objective = learner.objective
    buckets = [bucket for reducer in Reducer.active for bucket in reducer.layout.buckets]
    uses_window = any(bucket.buffer.shared for bucket in buckets)
    rows = {
        "ranks": _ranks(session),
        "transport": _transport(session, uses_window),
        "model": _model(learner),
        "data": _data(source, facts, objective),
        **source.description.notes,
        "training": _training(options, schedule),
        "run folder": str(session.run_dir),
    }
    if objective.function or objective.from_model:
        rows["loss"] = options.loss or "the model's own"
    if options.compress:
        rows["compress"] = _compression(session, options, uses_window)
    if saver.step:
        rows["resumed"] = f"after step {saver.step:,}, from {saver.latest}"
    elif options.init_from:
        rows["weights"] = f"from {options.init_from}"
        if left_out:
            rows["weights"] += f"; left out {', '.join(left_out)}, for a new head"
    return rows


def as_text(rows: dict[str, str]) -> str:
    shown = {name: text if text.isprintable() else ascii(text) for name, text in rows.items()}
    return "\n".join(f"{name:11}{text}" for name, text in shown.items())


def _ranks(session: Session) -> str:
    hosts = f"{counted(len(session.hosts), 'host')} ({first_few(session.hosts, 4)})"
    return f"{session.size} on {hosts}, {counted(torch.get_num_threads(), 'thread')} each"


def _model(learner: Learner) -> str:
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    text = f"{learner.options.model}, {parameters:,} parameters, {learner.options.precision}"
    return text if learner.device.type == "cpu" else f"{text}, on {learner.device.type}"


def _data(source: Source, facts: Survey, objective: Objective) -> str:
    presentation = objective.presentation
    example, _ = facts.examples.batch(1)
    if presentation.passing == "lone":
        inputs = str(list(presentation(example).shape[1:]))
    else:
        inputs = f"({', '.join(presentation.fields or example)})"
    sizes = [f"{facts.train_size:,} train" if facts.train_size else "streamed"]
    for split in ("val", "test"):
        dataset = source.splits.get(split)
        if isinstance(dataset, Sized):
            sizes.append(f"{len(dataset):,} {SPLITS[split]}")
    if len(source.splits) == 1:
        sizes.append("no test set")
    return f"{source.name}: {', '.join(sizes)}, inputs {inputs}, {objective.task}"


def _training(options: Options, schedule: Schedule) -> str:
    batch = str(options.batch_size)
    if options.accumulate > 1:
        batch += f" x {options.accumulate}"
    return f"{schedule.steps:,} steps, batch {batch}, {options.optimizer}, lr {schedule.peak:g}"


def _compression(session: Session, options: Options, uses_window: bool) -> str:
    low_rank = options.compress == "powersgd"
    name = f"powersgd of rank {options.compress_rank or DEFAULT_LOW_RANK}" if low_rank else "bf16"
    if session.size == 1 or (len(session.hosts) == 1 and (uses_window or low_rank)):
        return f"{name}, unused: no gradient leaves this host (between hosts it is inexact)"
    return f"{name}, inexact: the result differs from one process's"


def _transport(session: Session, uses_window: bool) -> str:
    if library := paths_of(session.world).library:
        path = f"data path {library.name}"
    else:
        path = "shared window" if uses_window else "MPI Allreduce"
    mpi = session.watchdog.identity.mpi
    route = session.route
    if not (route.networked or route.overruled_by):
        return f"{path}, {mpi}"
    network = ", ".join(filter(None, [str(route), confirmation(route, session.carriers)]))
    return f"{network}; {path}; {mpi}"
