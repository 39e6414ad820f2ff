"""Locks the run folder, and resumes the run in it if that is wanted."""

import hashlib
import itertools
import math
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
from ddp.train.output.run_folder import BEST_NAME, CHECKPOINTS_NAME, METRICS_NAME, Metrics
from ddp.train.run.learner import Learner
from ddp.train.run.schedule import Schedule
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_difference

_HASHED_BYTES = 64 << 20  # of each array
_HASHED_ROWS_AT_LEAST = 16
_CHUNKS = 64  # an array is read in this many pieces, to bound the memory
_HASHED_SAMPLES = 16  # of any other dataset


def open_run(
    session: Session,
    *,
    learner: Learner,
    schedule: Schedule,
    source: Source,
    loader: DataLoader,
    held_out: Mapping[str, DataLoader],
) -> tuple[Saver, Metrics]:
    """Collective. Lock the run folder, load its newest checkpoint if resuming, and open its log."""
    options = learner.options
    optimizer = learner.optimizer
    run_dir = session.run_dir
    metrics = Metrics(run_dir)
    decay = optimizer.param_groups[0]["weight_decay"]
    planned = asdict(schedule) | {"weight_decay": decay}
    stored = dict(planned)  # a resume overwrites this with the checkpoint's schedule
    objects: dict[str, Any] = {
        "model": learner.model,
        "optimizer": optimizer,
        "dataset": loader,
        "schedule": stored,
    }
    if session.rank == 0:
        objects["metrics"] = metrics
    objects.update(held_out)  # for the random generators that their datasets own
    traits = {
        "model": {"the kind": options.model if options.built_in else "your own"},
        "training set": _digests(source, session.rank),
    }
    # Rank 0's buffers will do at any number of ranks, since each evaluation uses them too.
    state = TrainingState(objects, traits, from_rank_0=["model"], optional=held_out)
    cadence = Cadence(
        steps=options.checkpoint_every,
        minutes=options.checkpoint_minutes,
        keep=options.keep_checkpoints,
    )
    # The best weights decide, with the metrics, what a resumed run takes for its best epoch.
    names = [METRICS_NAME, BEST_NAME] if "val" in held_out else [METRICS_NAME]
    companions = [run_dir / name for name in names]
    saver = Saver(session, state, run_dir / CHECKPOINTS_NAME, cadence, companions)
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
    if change := first_difference(_as_texts(stored), _as_texts(planned)):
        session.warn(f"the checkpoint had another schedule ({change}). The new one applies.")
    stored.update(planned)
    optimizer.param_groups[0]["weight_decay"] = decay
    return saver, metrics


def _as_texts(values: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def _digests(source: Source, rank: int) -> dict[str, str]:
    """Hash a part of the training set, so that a resume knows it even if it has been moved."""
    dataset = source.train
    # Only rank 0 needs the digests. But a stream may count its passes, so every rank reads that.
    if rank != 0 and not is_stream(dataset):
        return {}
    if isinstance(dataset, Arrays):
        inputs = _array_digest(dataset.inputs)
        targets = _array_digest(dataset.targets)
    else:
        # Samples that differ between two readings from the same seed cannot be compared.
        with undisturbed(dataset):
            once = _sample_digests(dataset, source.collate)
            again = _sample_digests(dataset, source.collate)
        inputs, targets = (a if a == b else "random" for a, b in zip(once, again, strict=True))
    return {"the digest of the inputs": inputs, "the digest of the targets": targets}


def _array_digest(array: np.ndarray | Expanded) -> str:
    """Hash evenly spaced rows of an array."""
    row_bytes = max(array[:1].size * 8, 1)  # as if each value took 8 bytes
    rows = max(_HASHED_BYTES // row_bytes, _HASHED_ROWS_AT_LEAST)
    step = math.ceil(len(array) / rows)
    chunk = step * math.ceil(rows / _CHUNKS)
    starts = range(0, len(array), chunk)
    return _digest(as_tensor(array[start : start + chunk : step]) for start in starts)


def _sample_digests(dataset: Any, collate: Collator) -> list[str]:
    """Hash a few samples. Returns the digest of their inputs, and that of their targets."""
    with OwnRandomness(0).in_force():
        if is_stream(dataset):
            samples = list(itertools.islice(dataset, _HASHED_SAMPLES))
        else:
            places = range(0, len(dataset), math.ceil(len(dataset) / _HASHED_SAMPLES))
            samples = [dataset[place] for place in places]
        pairs = [collate([sample]) for sample in samples]
    return [
        _digest(tensors_of([inputs for inputs, _ in pairs])),
        _digest(tensors_of([targets for _, targets in pairs])),
    ]


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach()
        # Floats are rounded, since different CPUs may compute a dataset with different rounding.
        values = values.bfloat16().float() if values.is_floating_point() else values.long()
        digest.update(values.contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]
