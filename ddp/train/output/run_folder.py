"""The run folder, which only rank 0 writes."""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.monitor.post_mortem import close_earlier_attempt
from ddp_watchdog.system.files import nearest_existing, replacing

METRICS_FORMAT = 1
_LONGEST_ROW = 4096
METRICS_NAME = "metrics.jsonl"
WEIGHTS_NAME = "model.safetensors"
CHECKPOINTS_NAME = "checkpoints"
BEST_NAME = "best.safetensors"
BEST_FOLDER = "best"
PAGE_NAME = "training.html"
_OF_A_RUN = (METRICS_NAME, WEIGHTS_NAME, CHECKPOINTS_NAME)


def require_free(run_dir: Path, resume: bool) -> None:
    """Refuse a folder that already holds a run, unless that run is to be resumed."""
    if not resume and any(os.path.lexists(run_dir / name) for name in _OF_A_RUN):
        raise _taken(run_dir)


def require_usable(run_dir: Path, resume: bool) -> None:
    """Check the folder without creating it, so that bad input leaves no folder behind."""
    require_free(run_dir, resume)
    nearest = nearest_existing(run_dir)
    if not os.path.isdir(nearest):
        raise _unwritable(run_dir, f"{nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise _unwritable(run_dir, f"{nearest} is read-only")


class Metrics:
    """The log `metrics.jsonl`.

    A checkpoint stores the file's length, so that a resume can cut off the rows that it will
    repeat.
    """

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._descriptor = -1
        self._length = 0

    def state_dict(self) -> dict[str, int]:
        return {"bytes": self._length}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._length = state["bytes"]

    def open(self, resume: bool, resumed: bool) -> None:
        """Open the file, and cut it to the last whole row of the checkpoint.

        `resume` says that resuming was asked for, and `resumed` that a checkpoint was found. The
        caller must hold the folder's lock.
        """
        run_dir = self._run_dir
        # A finished run without a usable checkpoint is set aside, not trained over.
        finished = not resumed and (run_dir / WEIGHTS_NAME).exists()
        with writing_to(run_dir):
            require_free(run_dir, resume)
            results = (METRICS_NAME, WEIGHTS_NAME, PAGE_NAME) if finished else ()
            close_earlier_attempt(run_dir, results if resumed else (*results, BEST_NAME))
            # An earlier attempt's host may come back, with the old file still open.
            with replacing(path := run_dir / METRICS_NAME) as aside:
                if path.exists():
                    shutil.copy(path, aside)
                self._descriptor = os.open(aside, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
                os.fsync(self._descriptor)
            start = max(min(self._length, os.fstat(self._descriptor).st_size) - _LONGEST_ROW, 0)
            tail = os.pread(self._descriptor, min(self._length - start, _LONGEST_ROW), start)
            self._length = start + tail.rfind(b"\n") + 1
            os.ftruncate(self._descriptor, self._length)

    def rows(self) -> Iterator[dict[str, Any]]:
        with (self._run_dir / METRICS_NAME).open("rb") as file:
            for line in file:
                with ignoring(ValueError):  # a damaged row is no reason to stop a run
                    yield json.loads(line)

    def add(self, **fields: Any) -> None:
        # JSON has no NaN.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in fields.items()
        }
        line = f"{json.dumps({'format': METRICS_FORMAT} | row)}\n".encode()
        self._length += len(line)
        with writing_to(self._run_dir):
            while line:
                line = line[os.write(self._descriptor, line) :]


@contextlib.contextmanager
def writing_to(run_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unwritable(run_dir, error.strerror) from None


def _taken(run_dir: Path) -> UsageError:
    return UsageError(
        f"The run folder {run_dir} already holds a run.\n"
        "Continue it with --resume, or choose another with --run-dir or DDP_RUN_DIR."
    )


def _unwritable(run_dir: Path, reason: str | None) -> UsageError:
    return UsageError(
        f"Cannot write to the run folder {run_dir}: {reason}.\n"
        "Make room or mend it, or choose another with --run-dir or DDP_RUN_DIR."
    )
