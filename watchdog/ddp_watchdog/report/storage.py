"""A report's place in the run folder."""

import itertools
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.run_folder import (
    ATTEMPTS,
    FINDINGS_NAME,
    NOTIFIED,
    REPORT_NAME,
    TESTIMONIES,
    TIMES,
)
from ddp_watchdog.model.verdict import Cause
from ddp_watchdog.report.record import FORMAT, Report
from ddp_watchdog.system.fence import refuse_if_fenced_off
from ddp_watchdog.system.records import decode, write_json


def save_report(report: Report, run_dir: Path, shared: bool) -> None:
    run_dir.mkdir(parents=True, exist_ok=True)
    path = run_dir / REPORT_NAME
    # To the other hosts, a job that failed on one host looks cancelled. Keep the real verdict.
    if report.cause not in (Cause.CANCELLED, Cause.UNDECIDED) or not path.exists():
        write_json(path, report, shared)


def load_report(run_dir: Path) -> Report:
    path = run_dir / REPORT_NAME
    try:
        text = path.read_text()
        if (version := int(json.loads(text)["format"])) <= FORMAT:
            return decode(text, Report)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{path} is damaged, or is not a report of mpi-ddp.\n"
            "The job's own output holds the report as text."
        ) from None
    raise UsageError(
        f"{path} has format {version}, and this mpi-ddp reads up to {FORMAT}.\nUpgrade mpi-ddp."
    )


def shelves(run_dir: Path) -> list[Path]:
    """List the folders of the earlier attempts, oldest first."""
    folders = run_dir.glob(f"{ATTEMPTS}/*")
    return sorted(folders, key=lambda folder: (len(folder.name), folder.name))


def shelve_report(run_dir: Path, also: Sequence[str] = ()) -> None:
    """Begin an attempt: move the previous one's report, findings and evidence to attempts/N/."""
    refuse_if_fenced_off()
    names = [REPORT_NAME, TESTIMONIES, FINDINGS_NAME, NOTIFIED, *also]
    if any((run_dir / name).exists() for name in names):
        shelve(run_dir, [*names, TIMES])
    else:  # a healthy run's times alone are not worth an attempt's folder
        shutil.rmtree(run_dir / TIMES, ignore_errors=True)


def shelve(run_dir: Path, names: Sequence[str]) -> None:
    if paths := [path for name in names if (path := run_dir / name).exists()]:
        places = (run_dir / ATTEMPTS / str(number) for number in itertools.count(1))
        shelf = next(place for place in places if not place.exists())
        shelf.mkdir(parents=True)
        for path in paths:
            path.rename(shelf / path.name)
