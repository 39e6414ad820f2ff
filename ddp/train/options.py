"""The trainer's command line."""

import argparse
import sys
from dataclasses import dataclass
from typing import NoReturn

from ddp.train.drill import Drill
from ddp_launch.arguments import add_device_option, add_job_options, real, whole
from ddp_launch.settings import is_restart
from ddp_watchdog.model.errors import UsageError

BUILT_IN_MODELS = ("mlp", "cnn", "resnet", "transformer")
DEFAULT_EPOCHS = 20
DEFAULT_LR = {"adamw": 0.002, "sgd": 0.05}
DEFAULT_WEIGHT_DECAY = {"adamw": 0.01, "sgd": 0.0}


@dataclass
class Options:
    """The trainer's options, with their defaults."""

    model: str = "mlp"
    data: str | None = None
    workers: int = 0
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 64
    accumulate: int = 1
    optimizer: str = "adamw"
    lr: float | None = None
    weight_decay: float | None = None
    schedule: str = "cosine"
    warmup_steps: int | None = None
    clip_norm: float | None = None
    precision: str = "fp32"
    seed: int = 0
    run_dir: str | None = None
    hang_timeout: float | None = None
    transport: str | None = None
    iface: str | None = None
    no_shm: bool = False
    data_path: str | None = None
    inject: Drill | None = None
    checkpoint_every: int | None = None
    checkpoint_minutes: float = 10.0
    keep_checkpoints: int = 3
    resume: bool = False
    init_from: str | None = None
    device: str = "auto"
    compress: str | None = None
    bucket_cap_mb: float | None = None
    trace: bool = False

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def resumes(self) -> bool:
        return self.resume or is_restart()

    @property
    def most_epochs(self) -> int | None:
        return self.epochs or (None if self.steps else DEFAULT_EPOCHS)


class _Parser(argparse.ArgumentParser):
    """Raises where argparse would print and exit, so that one rank can say it for all."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee python -m ddp.train --help.")


def parse_options(arguments: list[str], show_help: bool) -> Options:
    parser = _build_parser()
    if not show_help and {"-h", "--help"} & set(arguments):
        sys.exit(0)
    return parser.parse_args(arguments, Options())


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mpirun -n 4 python -m ddp.train",
        usage="%(prog)s [options]",
        description="Train a model on all ranks. With no options: an MLP on the UCI digits.",
        allow_abbrev=False,  # or a new option could change what an old script means
    )
    add = parser.add_argument_group("model and data").add_argument
    add("--model", type=_model, help=f"{', '.join(BUILT_IN_MODELS)} or FILE.py:FUNCTION (mlp)")
    add("--data", help="a folder of IDX or .npy files, an .npz, or FILE.py:FUNCTION (the digits)")
    add("--workers", type=whole(0, 256), metavar="N", help="loader processes a rank (0)")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=whole(1), metavar="N", help=f"({DEFAULT_EPOCHS}, unless --steps is set)")
    add("--steps", type=whole(1), metavar="N", help="stop after this many updates")
    add("--batch-size", type=whole(1), metavar="N", help="samples a batch, over all ranks (64)")
    add("--accumulate", type=whole(1), metavar="N", help="batches an update (1)")
    add("--optimizer", choices=list(DEFAULT_LR), help="sgd has momentum 0.9 (adamw)")
    add("--lr", type=real(zero=False), help="peak learning rate (0.002; 0.05 for sgd)")
    add("--weight-decay", type=real(zero=True), metavar="X", help="(0.01; 0 for sgd)")
    add("--schedule", choices=["cosine", "constant"], help="the rate after warm-up (cosine)")
    add("--warmup-steps", type=whole(0), metavar="N", help="(a twentieth of the run)")
    add("--clip-norm", type=real(zero=False), metavar="X", help="limit on the gradient's norm")
    add("--precision", choices=["fp32", "bf16"], help="bf16 autocasts the forward pass (fp32)")
    add("--seed", type=whole(0, 2**32 - 1), metavar="N", help="(0)")

    add = parser.add_argument_group("speed").add_argument
    add_device_option(add)
    add("--compress", choices=["bf16"], help="halve the gradients' bytes on the network (off)")
    add("--bucket-cap-mb", type=real(zero=False), metavar="X", help="see `ddp bench` (4)")
    add("--trace", action="store_true", help="write trace.json into the run folder, for Perfetto")

    add = parser.add_argument_group("checkpoints").add_argument
    add("--checkpoint-every", type=whole(1), metavar="STEPS", help="(only by time, and at the end)")
    add("--checkpoint-minutes", type=real(zero=True), metavar="X", help="0 for never (10)")
    add("--keep-checkpoints", type=whole(1), metavar="N", help="(3)")
    add("--resume", action="store_true", help="continue from the newest good checkpoint, if any")
    add("--init-from", metavar="FILE", help="start from the weights in this safetensors file")

    add = parser.add_argument_group("job").add_argument
    add_job_options(add)
    add("--inject", type=Drill.parse, metavar="stall|crash:rank=R,step=S", help="a fault drill")
    return parser


def _model(text: str) -> str:
    if text not in BUILT_IN_MODELS and ".py" not in text:
        choices = ", ".join(BUILT_IN_MODELS)
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {choices} or FILE.py:FUNCTION")
    return text
