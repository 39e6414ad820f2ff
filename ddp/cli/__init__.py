"""The `ddp` command."""

import argparse
import sys

import ddp
from ddp.cli import bench, doctor, predict, run, sbatch
from ddp_watchdog.commands import attach, report, status, watch
from ddp_watchdog.model.errors import UsageError


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="ddp", description="Tools for mpi-ddp jobs. To train: mpirun -n 4 python -m ddp.train"
    )
    parser.add_argument("--version", action="version", version=f"mpi-ddp {ddp.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    watch.register(commands.add_parser("watch", help="run any launch command under the watchdog"))
    report.register(commands.add_parser("report", help="show why a job failed"))
    status.register(
        commands.add_parser("status", help="show what each rank of a live job is doing")
    )
    attach.register(commands.add_parser("attach", help="show why a running job hangs, read-only"))
    doctor.register(commands.add_parser("doctor", help="check whether a job will work here"))
    run.register(commands.add_parser("run", help="launch a job, and restart it after a failure"))
    sbatch.register(commands.add_parser("sbatch", help="write or submit a SLURM batch script"))
    bench.register(commands.add_parser("bench", help="measure how fast this cluster is"))
    predict.register(commands.add_parser("predict", help="use a trained model on new samples"))
    arguments = parser.parse_args()
    try:
        return int(arguments.run(arguments) or 0)
    except UsageError as error:
        print(f"ddp: {error}", file=sys.stderr)
        return 2
