"""A run's findings and times: their files in the run folder, and their text."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.finding import FORMAT, Finding
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import FINDINGS_NAME, TIMES
from ddp_watchdog.model.trends import HostTimes, Part
from ddp_watchdog.report import views
from ddp_watchdog.report.text import printable
from ddp_watchdog.system.fence import refuse_if_fenced_off
from ddp_watchdog.system.files import write_text
from ddp_watchdog.system.records import decode, encode

_MOST_ROWS = 16
SHARES = ("work", "waiting for ranks", "input", "garbage collection")


def save_finding(finding: Finding, run_dir: Path, shared: bool) -> None:
    refuse_if_fenced_off()
    run_dir.mkdir(parents=True, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    with open(os.open(run_dir / FINDINGS_NAME, flags, 0o666 if shared else 0o600), "w") as file:
        file.write(f"{encode(finding)}\n")


def load_findings(run_dir: Path) -> list[Finding]:
    """A line that was cut short is passed over."""
    findings = []
    path = run_dir / FINDINGS_NAME
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with ignoring(ValueError):
            findings.append(decode(line.decode(), Finding))
    if any(finding.format > FORMAT for finding in findings):
        raise UsageError(f"{path} is of a later format than {FORMAT}.\nUpgrade mpi-ddp.")
    return findings


def save_times(times: HostTimes, run_dir: Path, shared: bool) -> None:
    """Raises OSError if there is no run folder, since a healthy job gets none unasked."""
    (run_dir / TIMES).mkdir(exist_ok=True)
    write_text(run_dir / TIMES / f"{min(times.ranks)}.json", encode(times), shared)


def load_times(run_dirs: Sequence[Path]) -> dict[int, tuple[Part, ...]]:
    """Return each rank's parts, in the order of the ranks. A damaged file is passed over."""
    ranks: dict[int, tuple[Part, ...]] = {}
    for path in (path for run_dir in run_dirs for path in (run_dir / TIMES).glob("[!.]*.json")):
        with ignoring(OSError, ValueError):
            ranks |= decode(path.read_text(), HostTimes).ranks
    return {rank: ranks[rank] for rank in sorted(ranks) if ranks[rank]}


def finding_text(finding: Finding) -> str:
    lines = [f"ddp: warning: {finding.summary}", *(f"  - {line}" for line in finding.advice)]
    return "\n".join(printable(line.replace("\n", " ")) for line in lines)


def shares_of(parts: Sequence[Part]) -> list[float]:
    """Return the `SHARES` of some parts together. They add up to 1."""
    seconds = sum(part.seconds for part in parts) or 1.0
    left = 1.0
    shares = []
    for name in ("waited", "input", "gc"):  # a collection may fall into either of the others
        shares.append(min(sum(getattr(p, name) * p.seconds for p in parts) / seconds, left))
        left -= shares[-1]
    return [left, *shares]


def ranks_to_show(times: Mapping[int, Sequence[Part]], most: int) -> list[int]:
    """Of too many ranks, choose those that waited least and those that waited most."""
    ordered = sorted(times, key=lambda rank: shares_of(times[rank])[1])
    return sorted({*ordered[: most // 2], *ordered[-most // 2 :]})


def time_table(times: Mapping[int, Sequence[Part]]) -> list[str]:
    rows = [["rank", "over", *SHARES]]
    for rank in (shown := ranks_to_show(times, _MOST_ROWS)):
        seconds = sum(part.seconds for part in times[rank])
        rows.append([str(rank), f"{seconds:,.0f} s", *(f"{s:.0%}" for s in shares_of(times[rank]))])
    hidden = len(times) - len(shown)
    return [*views.aligned(rows), *([f"{hidden:,} more ranks lie between."] if hidden else [])]
