"""`ddp doctor`: will a job work here?"""

import argparse

from ddp_launch.arguments import add_job_options, settings_from
from ddp_launch.refusals import refuse
from ddp_watchdog.model.errors import UsageError


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run it alone, or under the launcher of your job: mpirun ... ddp doctor"
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_job_options(parser.add_argument)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ddp.doctor.run import run_doctor

    try:
        settings = settings_from(arguments)
    except UsageError as error:
        return refuse(error)
    return run_doctor(settings, arguments.json)
