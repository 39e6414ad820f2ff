"""`ddp predict`: what a trained model makes of new samples."""

import argparse
from pathlib import Path

from ddp_launch.arguments import add_device_option
from ddp_launch.refusals import refuse
from ddp_watchdog.launch.arguments import whole
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.model.errors import UsageError

_OPTIONS = ("run_dir", "data", "out", "model", "batch_size", "device")


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = "Writes a row for each sample. Run it alone, or under a launcher."
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR", help="the trainer's run folder")
    add("--data", required=True, metavar="PATH", help="of the kind that the run was trained on")
    add("--out", required=True, type=Path, metavar="FILE.csv", help="is replaced if it exists")
    add("--model", metavar="FILE.py:FUNCTION", help="if your own model's file has moved")
    add("--batch-size", type=whole(1), metavar="N", help="on each rank (256; 16 for text)")
    add_device_option(add)
    parser.set_defaults(run=run, device="auto")


def run(arguments: argparse.Namespace) -> int:
    options = {name: getattr(arguments, name) for name in _OPTIONS}
    if (launch := detect_launch()).launcher and launch.size != 1:
        from ddp.train.predict.on_ranks import predict_on_ranks

        try:
            return predict_on_ranks(options)
        except UsageError as error:
            return refuse(error)
    from ddp.train.predict.alone import predict_alone

    return predict_alone(options)
