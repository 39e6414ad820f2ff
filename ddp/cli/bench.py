"""`ddp bench`: how fast is this cluster?"""

import argparse
import os
import sys

from ddp_launch.arguments import add_device_option, add_job_options, settings_from
from ddp_launch.refusals import refuse
from ddp_watchdog.launch.arguments import whole
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.model.errors import UsageError


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run it under the launcher of your job: mpirun ... ddp bench. Alone, it starts two ranks."
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print the figures as JSON")
    add("--rounds", type=whole(2), default=9, metavar="N", help="of each measurement (9)")
    add("--max-mb", type=whole(1), default=64, metavar="N", help="the largest allreduce (64)")
    add_device_option(add)
    add_job_options(add)
    parser.set_defaults(run=run, device="auto")


def run(arguments: argparse.Namespace) -> int:
    from ddp.bench.entry import bench

    launch = detect_launch()
    if not launch.launcher:
        ddp = [sys.executable, sys.argv[0]]
        folder = ["--run-dir", arguments.run_dir] if arguments.run_dir else []
        os.execv(ddp[0], [*ddp, "run", "-n", "2", *folder, "--", *ddp, *sys.argv[1:]])
    try:
        if launch.size == 1:
            raise UsageError("One rank has nothing to exchange.\nStart ddp bench on two or more.")
        most_bytes = arguments.max_mb << 20
        settings = settings_from(arguments)
        return bench(settings, arguments.device, arguments.rounds, most_bytes, arguments.json)
    except UsageError as error:
        return refuse(error)
