"""Opens what --data names on every rank."""

import contextlib
import json
import os
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ddp.comm.core.agreement import AgreedError, together
from ddp.data.batches import is_stream, share_of
from ddp.data.loader import DataLoader
from ddp.session import Session, phase
from ddp.train.common import user_code
from ddp.train.common.options import Options, refuse_options
from ddp.train.common.reading import SPLITS, Reading
from ddp.train.common.recipe_formats import RECIPE_NAME, upgraded_text
from ddp.train.common.task import Task
from ddp.train.data.collating import Collator, as_tensor
from ddp.train.data.datasets import Arrays, Description, Source, hold_out
from ddp.train.data.files import FOR_TABLES, make_dataset, read_files
from ddp.train.data.own_data import from_function
from ddp.train.data.scratch import Scratch, Stored
from ddp.train.data.tokenizer import download
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.system.records import decode, encode

_DOWNLOAD_S = 3600.0


def make_loader(source: Source, split: str, batch_size: int, options: Options) -> DataLoader:
    loader = DataLoader(
        source.splits[split],
        batch_size,
        shuffle=split == "train",
        seed=options.seed,
        num_workers=options.workers,
        collate_fn=source.collate,
    )
    loader._own_randomness = False  # the trainer gives each rank a seed of its own
    return loader


def open_source(session: Session, options: Options) -> Source:
    """Collective. Open the datasets that --data names, or the built-in digits."""
    if options.pretrained:
        with phase("download model", _DOWNLOAD_S), together(session.world, "download model"):
            if session.local_rank == 0:
                download(options.pretrained)
    if options.data and not user_code.names_function(options.data):
        return _from_files(session, options.data, options)
    with together(session.world, "data"):
        if options.data:
            refuse_options(options, "a data function", ["text", "keep", "image_size", "augment"])
            reading = Reading(target=options.target or "", ignored=tuple(options.ignore))
            source = from_function(options.data, reading)
        else:
            refuse_options(options, "the digits", [*FOR_TABLES, "image_size", "augment"])
            source = _digits()
    return source


def _digits() -> Source:
    with (resources.files("ddp.train") / "digits" / "digits.npz").open("rb") as file:
        arrays = np.load(file, allow_pickle=False)
        images = arrays["images"].astype(np.float32) / 16
        labels = arrays["labels"]
    held_out = np.arange(len(labels)) % 5 == 0
    train, test = (Arrays(images[rows], labels[rows]) for rows in (~held_out, held_out))
    return Source("UCI optical digits", {"train": train, "test": test})


def _from_files(session: Session, data: str, options: Options) -> Source:
    """Have one rank on each host read and convert the files. All its ranks map the result."""
    path = Path(data).expanduser()
    earlier = _reading_to_keep(session, options)
    with contextlib.closing(Scratch()) as scratch:
        found = ""
        with together(session.world, "find data"):
            if session.local_rank == 0:
                found = encode((os.getpid(), *read_files(path, options, scratch, earlier)))
        found = session.world.exchange(found, "data files")[session.local_ranks[0]]
        pid, located, description = decode(found, tuple[int, dict[str, Stored], Description])
        with together(session.world, "share data"):
            try:
                if session.local_rank:
                    located = {key: stored.in_process(pid) for key, stored in located.items()}
            except OSError:  # as between containers, so this rank needs a copy of its own
                located, _ = read_files(path, options, scratch, earlier)
        reading = description.reading
        seed = options.seed if options.augment else None
        with (
            together(session.world, "map data"),
            user_code.reporting_failure_of(f"--data: mapping {data}"),
        ):
            arrays = {key: stored.map() for key, stored in located.items()}
            splits = {
                s: make_dataset(reading, arrays, s, seed) for s in SPLITS if f"x_{s}" in arrays
            }
    alike = reading.labels, reading.image_size, reading.image_mode, reading.image_range
    if len(set(session.world.exchange(repr(alike), "classes"))) > 1:
        raise AgreedError(
            f"--data: {data} has other classes or images on some hosts.\nGive all the same copy."
        )
    return Source(data, splits, Collator(padding_id=reading.padding_id), description)


def _reading_to_keep(session: Session, options: Options) -> Reading | None:
    """Collective. If this run began under format 1, return how it read its data.

    Its weights were trained on the inputs of that format, so the data must be read the same way.
    """
    if not options.resumes:
        return None
    text = ""
    if session.rank == 0:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, UsageError):
            stored = json.loads(upgraded_text(session.run_dir / RECIPE_NAME))["reading"]
            if stored["as_format_1"] and any(session.run_dir.glob("checkpoints/step-*")):
                text = json.dumps(stored)
    text = session.world.exchange(text, "earlier reading")[0]
    return decode(text, Reading) if text else None


def with_validation(session: Session, source: Source, task: Task, options: Options) -> Source:
    """Collective. Holds out --val-fraction of arrays, or of the user's own dataset."""
    train = source.train
    groups = list[Any]()
    if is_stream(train) or "val" in source.splits:
        reason = "is a stream" if is_stream(train) else "has a validation set of its own"
        raise AgreedError(f"--data {reason}, and cannot be split.\nLeave out --val-fraction.")
    mine = range(len(train))[share_of(len(train), session.rank, session.size)]
    with (
        together(session.world, "read labels"),
        user_code.reporting_failure_of("--data: reading a sample"),
    ):
        if not task.classes or task.per_position:
            groups = [0 for _ in mine]  # without classes, all samples are one group
        elif isinstance(train, Arrays):
            labels = as_tensor(train.targets[mine.start : mine.stop])
            groups = task.targets(labels).tolist()
        else:
            groups = [int(task.targets(source.collate([train[index]])[1])) for index in mine]
    everyones = np.concatenate(session.world.exchange(groups, "labels"))
    with together(session.world, "validation set"):
        held = hold_out(everyones, options.val_fraction, options.seed)
    parts = {split: Subset(train, rows.tolist()) for split, rows in held.items()}
    return replace(source, splits=parts | {s: d for s, d in source.splits.items() if s != "train"})
