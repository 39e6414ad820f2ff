"""The run folder, which only rank 0 writes."""

import json
import math
import os
from pathlib import Path
from typing import Any

from ddp.train.weights import WEIGHTS_NAME
from ddp_watchdog.errors import UsageError
from ddp_watchdog.report import shelve_report

METRICS_FORMAT = 1
METRICS_NAME = "metrics.jsonl"


def require_usable(run_dir: Path) -> None:
    """A first look that makes nothing, so that bad input leaves no folder behind."""
    if any(os.path.lexists(run_dir / name) for name in (METRICS_NAME, WEIGHTS_NAME, "checkpoints")):
        raise _taken(run_dir)
    nearest = next(place for place in (run_dir, *run_dir.parents) if os.path.lexists(place))
    if not os.path.isdir(nearest):
        raise _unwritable(run_dir, f"{nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _unwritable(run_dir, f"{nearest} is read-only")


class Metrics:
    """Creating the file is what claims the folder, so two jobs cannot both have it."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._descriptor = os.open(run_dir / METRICS_NAME, flags, 0o666)
            shelve_report(run_dir)
        except FileExistsError:
            raise _taken(run_dir) from None
        except OSError as error:
            raise _unwritable(run_dir, error.strerror) from None

    def add(self, **fields: Any) -> None:
        # JSON has no NaN.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in fields.items()
        }
        line = f"{json.dumps({'format': METRICS_FORMAT} | row)}\n".encode()
        try:
            while line:
                line = line[os.write(self._descriptor, line) :]
        except OSError as error:
            raise _unwritable(self._run_dir, error.strerror) from None


def _taken(run_dir: Path) -> UsageError:
    return UsageError(
        f"The run folder {run_dir} already holds a run.\n"
        "Choose another with --run-dir or DDP_RUN_DIR, or move that one away."
    )


def _unwritable(run_dir: Path, reason: str | None) -> UsageError:
    return UsageError(
        f"Cannot write to the run folder {run_dir}: {reason}.\n"
        "Choose another with --run-dir or DDP_RUN_DIR."
    )
