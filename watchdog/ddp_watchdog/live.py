"""What each rank is doing now, as a host publishes it in the run folder for `ddp status`."""

import contextlib
import json
import threading
import time
from pathlib import Path
from typing import Any

from ddp_watchdog.evidence import JobSnapshot, RankSnapshot
from ddp_watchdog.files import write_json
from ddp_watchdog.phrases import call_text

FORMAT = 1
PUBLISH_EVERY_S = 5.0
_FOLDER = "live"

Row = dict[str, Any]


def status_rows(job: JobSnapshot) -> list[Row]:
    now = time.monotonic()
    return [_row(job.ranks[rank], now) for rank in sorted(job.ranks)]


def _row(rank: RankSnapshot, now: float) -> Row:
    call = next(iter(sorted(rank.waits, key=lambda call: not call.main)), None)
    since = call.started if call else max((c.ended for c in rank.recent), default=0.0)
    states = {
        "failed": rank.failure,
        "finished": rank.finalising,
        "dead": not rank.alive,
        "stopped": rank.stopped,
        "waiting": call,
        "polling": rank.polled,
        "running": True,
    }
    call = call or next(iter(rank.polled), None)
    return {
        "rank": rank.rank,
        "host": rank.host,
        "pid": rank.pid,
        "state": next(state for state, holds in states.items() if holds),
        "step": rank.step,
        "phase": rank.phase,
        "seconds": round(max(now - since, 0), 1) if since else None,
        "call": call_text(call.as_json()) if call else "",
    }


class Publisher:
    """Writes from a thread of its own, so that a hung file system cannot hold up the monitor."""

    def __init__(self, name: str) -> None:
        self._name = f"{name}.json"
        self._due = time.monotonic() + PUBLISH_EVERY_S
        self._writer: threading.Thread | None = None
        self._path: Path | None = None

    def publish(self, job: JobSnapshot, run_dir: Path, shared: bool) -> None:
        if time.monotonic() >= self._due and not (self._writer and self._writer.is_alive()):
            self._due = time.monotonic() + PUBLISH_EVERY_S
            self._path = run_dir / _FOLDER / self._name
            record = {"format": FORMAT, "written": time.time(), "ranks": status_rows(job)}
            self._in_background(self._write, self._path, record, shared)

    def withdraw(self) -> None:
        if self._writer and self._path:
            self._writer.join(1.0)
            self._in_background(self._remove, self._path).join(1.0)

    def _in_background(self, action: Any, *arguments: Any) -> threading.Thread:
        self._writer = threading.Thread(target=action, args=arguments, daemon=True)
        self._writer.start()
        return self._writer

    @staticmethod
    def _write(path: Path, record: Any, shared: bool) -> None:
        with contextlib.suppress(OSError):
            path.parent.mkdir(exist_ok=True)  # but not the run folder, which nobody may want
            write_json(path, record, shared)

    @staticmethod
    def _remove(path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
            path.parent.rmdir()


def published(run_dir: Path) -> list[tuple[float, list[Row]]]:
    """When each host last wrote, by its own clock, and what. Damaged files are passed over."""
    found = []
    for path in sorted((run_dir / _FOLDER).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(path.read_text())
            if record["format"] == FORMAT:
                blank = _row(RankSnapshot(0), 0.0)
                found.append((float(record["written"]), [blank | row for row in record["ranks"]]))
    return found
