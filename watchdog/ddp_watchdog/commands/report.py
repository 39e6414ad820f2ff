"""`ddp report`: the post-mortem of a run, its findings, and where its ranks' time went."""

import argparse
import shlex
import sys
from pathlib import Path

from ddp_watchdog.launch.settings import resolve_settings
from ddp_watchdog.launch.slurm import find_job
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.run_folder import LIVE, REPORT_NAME
from ddp_watchdog.monitor.post_mortem import collect_journals, update_report
from ddp_watchdog.report.findings import finding_text, load_findings, load_times, time_table
from ddp_watchdog.report.page import render_html
from ddp_watchdog.report.storage import load_report
from ddp_watchdog.report.text import render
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
    parser.add_argument("--json", action="store_true", help="print the record itself")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write it as one web page")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if bool(arguments.job) == bool(arguments.run_dirs):
        raise UsageError("Name one run.\nGive its run folder, or for a SLURM job, --job ID.")
    nodes = ""
    if arguments.job:
        found, nodes = find_job(arguments.job)
        arguments.run_dirs = [found]
    run_dirs = [path.parent if path.name == REPORT_NAME else path for path in arguments.run_dirs]
    run_dir = run_dirs[0]
    try:
        running = bool(sum(map(collect_journals, run_dirs)))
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
    # The page comes first, because printing fails if the output goes to `head` or the like.
    if arguments.html and (report or findings or times):
        _write_page(render_html(report, findings, times), arguments.html)
    elif arguments.html:
        print(f"ddp: {arguments.html} was not written: there is nothing to show.", file=sys.stderr)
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


def _write_page(page: str, path: Path) -> None:
    try:
        write_text(path, page, resolve_settings().share_evidence)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "not a file name")
        raise UsageError(f"Cannot write {path}: {reason}.\nChoose another --html FILE.") from None
