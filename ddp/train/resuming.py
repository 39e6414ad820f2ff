"""Takes the run folder, and takes up the run in it if that is wanted."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ddp.checkpoint.contents import TrainingState
from ddp.checkpoint.saver import Cadence, Saver
from ddp.comm.core.agreement import together
from ddp.data.batches import OwnRandomness, is_stream
from ddp.data.generators import undisturbed
from ddp.data.loader import DataLoader
from ddp.session import Session
from ddp.train.data.collating import Collator, as_tensor
from ddp.train.data.datasets import Arrays, Source
from ddp.train.data.inputs import tensors_of
from ddp.train.data.records import Expanded
from ddp.train.learner import Learner
from ddp.train.output.run_folder import CHECKPOINTS_NAME, METRICS_NAME, Metrics
from ddp.train.schedule import Schedule
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_difference

_HASHED_BYTES = 64 << 20  # of each array
_HASHED_ROWS_AT_LEAST, _CHUNKS = 16, 64
_HASHED_SAMPLES = 16  # of any other dataset


def open_run(
    session: Session,
    learner: Learner,
    schedule: Schedule,
    source: Source,
    loader: DataLoader,
    held_out: Mapping[str, DataLoader],
) -> tuple[Saver, Metrics]:
    """Collective."""
    options, run_dir, optimizer = learner.options, session.run_dir, learner.optimizer
    metrics, decay = Metrics(run_dir), optimizer.param_groups[0]["weight_decay"]
    planned = asdict(schedule) | {"weight_decay": decay}
    stored = dict(planned)
    kind = options.model if options.built_in else "your own"
    objects: dict[str, Any] = {"model": learner.model, "optimizer": optimizer, "dataset": loader}
    traits = {"model": {"the kind": kind}, "training set": _digests(source, session.rank)}
    objects |= {"schedule": stored} | ({"metrics": metrics} if session.rank == 0 else {})
    # The trainer takes the model's buffers from rank 0 for each evaluation, too. The held-out
    # loaders are saved for the random numbers that their datasets draw.
    state = TrainingState({**objects, **held_out}, traits, from_rank_0=["model"], optional=held_out)
    every = Cadence(options.checkpoint_every, options.checkpoint_minutes, options.keep_checkpoints)
    saver = Saver(session, state, run_dir / CHECKPOINTS_NAME, every, [run_dir / METRICS_NAME])
    try:
        resumed = options.resumes and saver.resume()
        with together(session.world, "claim run folder"):
            if saver.step > schedule.steps:
                raise UsageError(
                    f"The run in {run_dir} has reached step {saver.step}, which is past the "
                    f"{schedule.steps} asked for.\nRaise --steps or --epochs."
                )
            if session.rank == 0:
                metrics.open(options.resumes, resumed)
        saver.begin()
    except BaseException:
        saver.release()
        raise
    texts = ({name: str(value) for name, value in side.items()} for side in (stored, planned))
    if change := first_difference(*texts):
        session.warn(f"the checkpoint had another schedule ({change}). The new one applies.")
    stored.update(planned)
    optimizer.param_groups[0]["weight_decay"] = decay
    return saver, metrics


def _digests(source: Source, rank: int) -> dict[str, str]:
    """Of the contents, so that a dataset may be moved or renamed."""
    dataset = source.train
    if rank and not is_stream(dataset):  # a stream that counts its passes must stay in step
        return {}
    if isinstance(dataset, Arrays):
        fields = [_array_digest(dataset.inputs), _array_digest(dataset.targets)]
    else:
        # What varies between two readings, with the global generators alike, cannot be compared.
        with undisturbed(dataset):
            once, again = (_sample_digests(dataset, source.collate) for _ in range(2))
        fields = [a if a == b else "random" for a, b in zip(once, again, strict=True)]
    return {"the digest of the inputs": fields[0], "the digest of the targets": fields[1]}


def _array_digest(array: np.ndarray | Expanded) -> str:
    rows = max(_HASHED_BYTES // max(array[:1].size * 8, 1), _HASHED_ROWS_AT_LEAST)
    step = -(-len(array) // rows)
    chunk = step * -(-rows // _CHUNKS)
    starts = range(0, len(array), chunk)
    return _digest(as_tensor(array[start : start + chunk : step]) for start in starts)


def _sample_digests(dataset: Any, collate: Collator) -> list[str]:
    with OwnRandomness(0).in_force():
        if is_stream(dataset):
            samples = list(itertools.islice(dataset, _HASHED_SAMPLES))
        else:
            places = range(0, len(dataset), -(-len(dataset) // _HASHED_SAMPLES))
            samples = [dataset[place] for place in places]
        pairs = [collate([sample]) for sample in samples]
    return [_digest(tensors_of([pair[field] for pair in pairs])) for field in (0, 1)]


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach()
        # Coarsely, since hosts with unlike CPUs may compute a dataset with different rounding.
        values = values.bfloat16().float() if values.is_floating_point() else values.long()
        digest.update(values.contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]
