"""The names that the watchdog uses inside a run folder."""

from pathlib import Path

REPORT_NAME = "report.json"
FINDINGS_NAME = "findings.jsonl"
TIMES = "times"  # the folder with each host's record of where its ranks' time went
TESTIMONIES = "testimonies"  # the folder of evidence that hosts saved for a later verdict
NOTIFIED = "notified"  # the folder with a mark for each event that `--notify` has sent
LIVE = "live"  # the folder through which the hosts of running jobs talk
ATTEMPTS = "attempts"  # the folder with the files of earlier attempts
OUR_NAMES = (REPORT_NAME, FINDINGS_NAME, TIMES, TESTIMONIES, NOTIFIED, LIVE, ATTEMPTS)


def job_folder_for(run_dir: Path, job: str, named: bool) -> Path:
    """Return where a job's hosts meet.

    If the user did not name the run folder, the other hosts do not know its name yet, so they
    meet beside it.
    """
    return run_dir / LIVE / job if named else run_dir.parent / f".{LIVE}" / job
