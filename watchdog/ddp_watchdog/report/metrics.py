"""A job's state in the text format of Prometheus, for node_exporter's textfile collector."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ddp_watchdog.model.finding import Finding, Trouble
from ddp_watchdog.model.verdict import Cause

SHARE_NAMES = ("work", "waiting", "input", "gc")
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})

_Sample = tuple[Mapping[str, object], float | None]  # labels, and a value if there is one


def render_metrics(
    run_dir: str,
    *,
    is_running: bool,
    cause: Cause | None,
    ranks: Sequence[Mapping[str, Any]],
    findings: Sequence[Finding],
) -> str:
    """`ranks` are as `ddp status --json` prints them. Every metric is a gauge."""
    # A job of several launches may have each rank several times, and a series must be unique.
    named = {(r["rank"], r["host"]): r for r in ranks}
    rows = [({"rank": rank, "host": host}, row) for (rank, host), row in named.items()]
    found = Counter(finding.kind for finding in findings)
    metrics: dict[str, tuple[str, Iterable[_Sample]]] = {
        "job_running": ("1 while the job's ranks run.", [({}, is_running)]),
        "job_failed": (
            "1 for the cause in the report of the job's latest attempt.",
            (({"cause": each.value}, each is cause) for each in Cause),
        ),
        "findings": (
            "How many findings of this kind the attempt has.",
            (({"kind": kind.value}, found[kind]) for kind in Trouble),
        ),
        "rank_state": (
            "1 for the state that the rank is in.",
            ((labels | {"state": row["state"]}, 1) for labels, row in rows),
        ),
        "rank_step": ("The rank's step.", ((labels, row["step"]) for labels, row in rows)),
        "rank_state_seconds": (
            "The time that the rank has spent in its call, or since its last one.",
            ((labels, row["seconds"]) for labels, row in rows),
        ),
        "rank_age_seconds": (
            "How old these values of the rank are.",
            ((labels, row["age_s"]) for labels, row in rows),
        ),
        "rank_time_ratio": (
            "The share of the rank's recent time that went to this part.",
            (
                (labels | {"part": part}, share)
                for labels, row in rows
                for part, share in (row["shares"] or {}).items()
            ),
        ),
    }
    lines = []
    for name, (meaning, samples) in metrics.items():
        values = [
            f"ddp_{name}{{{_labels({'run_dir': run_dir, **labels})}}} {value:.15g}"
            for labels, value in samples
            if value is not None
        ]
        if values:
            lines += [f"# HELP ddp_{name} {meaning}", f"# TYPE ddp_{name} gauge", *values]
    return "\n".join(lines).encode(errors="replace").decode()


def _labels(labels: Mapping[str, object]) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in labels.items())
