"""`ddp report`: the post-mortem of a run, from its run folder or from its logs."""

import argparse
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ddp_watchdog.diagnosis.logs.verdict import diagnose_logs
from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.launch.slurm import find_job
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.finding import Finding
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.run_folder import LIVE, OUR_NAMES, REPORT_NAME
from ddp_watchdog.model.trends import Part
from ddp_watchdog.monitor.post_mortem import collect_journals, update_report
from ddp_watchdog.report.build import build_report
from ddp_watchdog.report.explain.from_logs import no_failure_text
from ddp_watchdog.report.findings import finding_text, load_findings, load_times, time_table
from ddp_watchdog.report.page import render_html
from ddp_watchdog.report.record import Report
from ddp_watchdog.report.storage import load_report
from ddp_watchdog.report.text import printable, render
from ddp_watchdog.sources.logs.reading import read_logs
from ddp_watchdog.system.files import write_text
from ddp_watchdog.system.records import encode


def register(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dirs",
        nargs="*",
        type=Path,
        metavar="RUN_DIR",
        help="the job's run folder; or if its hosts shared none, a copy of each one's",
    )
    parser.add_argument("--job", metavar="ID", help="find the run folder of this SLURM job")
    parser.add_argument(
        "--logs",
        nargs="+",
        action="extend",
        metavar="PATH",
        help="for a job that was not watched: its logs and dumps, as files, folders or -",
    )
    parser.add_argument("--json", action="store_true", help="print the record itself")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as one web page")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if sum(map(bool, (arguments.run_dirs, arguments.job, arguments.logs))) != 1:
        raise UsageError(
            "Name one run.\nGive its run folder, or for a SLURM job, --job ID. "
            "For a job that was not watched, give --logs PATH."
        )
    (_report_on_logs if arguments.logs else _report_on_run)(arguments)


def _report_on_logs(arguments: argparse.Namespace) -> None:
    evidence = read_logs(arguments.logs)
    conclusion = diagnose_logs(evidence)
    report = build_report(conclusion) if conclusion else None
    if arguments.html:
        _write_page(arguments.html, report)
    if arguments.json:
        print(encode(report, indent=1))
    else:
        print(render(report) if report else printable(no_failure_text(evidence)))


def _report_on_run(arguments: argparse.Namespace) -> None:
    nodes = ""
    if arguments.job:
        found, nodes = find_job(arguments.job)
        arguments.run_dirs = [found]
    run_dirs = [path.parent if path.name == REPORT_NAME else path for path in arguments.run_dirs]
    run_dir = run_dirs[0]
    try:
        running = bool(sum(map(collect_journals, run_dirs)))
        for path in [] if running or arguments.job else run_dirs:
            _refuse_if_not_ours(path)
        if missing := [folder for folder in run_dirs if not folder.is_dir() and not running]:
            raise UsageError(
                f"There is no run folder {missing[0]}.\n"
                "Give the job's --run-dir or DDP_RUN_DIR. By default it is a folder under runs/."
            )
        run_dir = next((folder for folder in run_dirs if (folder / REPORT_NAME).exists()), run_dir)
        late = None if running else update_report(run_dirs)
        report = late or (load_report(run_dir) if (run_dir / REPORT_NAME).exists() else None)
        findings = [finding for folder in run_dirs for finding in load_findings(folder)]
        times = load_times(run_dirs)
    except OSError as error:
        raise UsageError(f"Cannot use {run_dir}: {error.strerror}.") from None
    if arguments.html:
        _write_page(arguments.html, report, findings, times)
    sections = [*map(finding_text, findings)]
    if report is None:
        state = "its job is still running" if running else "no failure was recorded there"
        print("null" if arguments.json else f"ddp: {run_dir} has no report: {state}.")
        if nodes and not running and not arguments.json and (run_dir / LIVE).exists():
            print(
                "If SLURM killed it, the ranks' journals are still on its nodes. To read them: "
                f"srun --nodelist={shlex.quote(nodes)} ddp report --job {arguments.job}"
            )
        sections += ["\n".join(time_table(times))] if times else []
        for section in [] if arguments.json else sections:
            print(f"\n{section}")
    elif not arguments.json:
        print("\n\n".join([render(report), *sections]))
    elif late:
        print(encode(report, indent=1))
    else:  # the stored file may hold fields that a later release added
        print((run_dir / REPORT_NAME).read_text().rstrip())


def _refuse_if_not_ours(path: Path) -> None:
    """To say that no failure was recorded would mislead, if nothing of ours was there to record."""
    names = {inner.name for inner in path.iterdir()} if path.is_dir() else set()
    if path.is_file() or (names and names.isdisjoint(OUR_NAMES) and not _is_the_librarys(path)):
        raise UsageError(
            f"{path} is not the run folder of a watched job.\n"
            f"For a verdict from a job's logs: ddp report --logs {shlex.quote(str(path))}"
        )


def _is_the_librarys(folder: Path) -> bool:
    """A healthy job leaves no more than its checkpoints, or the trainer's metrics."""
    if any(folder.glob("*/step-*/checkpoint.json")):
        return True
    with ignoring(OSError), open(folder / "metrics.jsonl", "rb") as metrics:
        return metrics.read(10) == b'{"format":'
    return False


def _write_page(
    path: Path,
    report: Report | None,
    findings: Sequence[Finding] = (),
    times: Mapping[int, Sequence[Part]] | None = None,
) -> None:
    """Call it before printing, which fails if the output goes to `head` or the like."""
    if not (report or findings or times):
        print(f"ddp: {path} was not written: there is nothing to show.", file=sys.stderr)
        return
    try:
        write_text(path, render_html(report, findings, times), resolve_settings().share_evidence)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not a file name")
        raise UsageError(f"Cannot write {path}: {reason}.\nChoose another --html FILE.") from None
