"""--tensorboard: the rows of `metrics.jsonl`, as event files too."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddp_watchdog.model.errors import UsageError

EVENTS_NAME = "tensorboard"
_NO_FIGURES = ("split", "step", "epoch")


def require_tensorboard() -> None:
    if not importlib.util.find_spec("tensorboard"):
        raise UsageError(
            "--tensorboard needs the extra `tensorboard`.\n"
            'In the clone of mpi-ddp, run: pip install ".[tensorboard]"'
        )


class Events:
    """Writes the event files. TensorBoard hides an earlier attempt's steps that are repeated."""

    def __init__(self, run_dir: Path, resumed_after: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(run_dir / EVENTS_NAME, purge_step=resumed_after + 1)
        self.close = self._writer.close

    def add(self, row: Mapping[str, Any]) -> None:
        for name in row.keys() - _NO_FIGURES:
            self._writer.add_scalar(f"{name}/{row['split']}", row[name], row["step"])
