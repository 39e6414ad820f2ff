"""`preparation.json`: how a run read its data and called its model, for `ddp predict` to repeat."""

from dataclasses import dataclass
from pathlib import Path

from ddp.train.common.reading import Reading
from ddp.train.common.recipe_formats import RECIPE_NAME, upgraded_text
from ddp.train.common.task import Task
from ddp.train.data.inputs import Presentation
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.system.records import decode


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The contents of `preparation.json`."""

    format: int
    model: str  # as for --model, with any file's path made absolute
    reading: Reading
    presentation: Presentation
    task: Task
    input_shape: tuple[int, ...]  # of one sample as it is read; empty if that varies
    pixels: bool  # whether the inputs were uint8
    seed: int  # so that a data function repeats its random split


def load_recipe(run_dir: Path) -> Recipe:
    path = run_dir / RECIPE_NAME
    try:
        return decode(upgraded_text(path), Recipe)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"Cannot read {path}: {getattr(error, 'strerror', error)}.\nGive a run folder of the "
            "trainer. If it is one, repeat its command with --resume, which writes that file."
        ) from None
