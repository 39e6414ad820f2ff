"""The trainer's command line."""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from ddp.train.common.drill import Drill
from ddp_launch.arguments import add_device_option, add_job_options
from ddp_watchdog.launch.arguments import real, whole
from ddp_watchdog.launch.settings import is_restart
from ddp_watchdog.model.errors import UsageError

BUILT_IN_MODELS = ("mlp", "cnn", "resnet", "transformer")
PRETRAINED = "hf:"
TASKS = ("classification", "regression", "binary", "multilabel")
DEFAULT_EPOCHS = 20
_MODELS = f"{', '.join(BUILT_IN_MODELS)}, hf:NAME_OR_FOLDER or FILE.py:FUNCTION"
DEFAULT_LR = {"adamw": 0.002, "sgd": 0.05}
DEFAULT_WEIGHT_DECAY = {"adamw": 0.01, "sgd": 0.0}


@dataclass(kw_only=True)
class Options:
    """The trainer's options, with their defaults."""

    model: str = "mlp"
    data: str | None = None
    target: str | None = None
    text: str | None = None
    ignore: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    task: str | None = None
    image_size: int | None = None
    augment: bool = False
    loss: str | None = None
    val_fraction: float | None = None
    patience: int | None = None
    tensorboard: bool = False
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
    compress_rank: int | None = None
    bucket_cap_mb: float | None = None
    trace: bool = False

    @property
    def built_in(self) -> bool:
        return self.model in BUILT_IN_MODELS

    @property
    def pretrained(self) -> str:
        """The name or folder of the Hugging Face model. It is empty for any other model."""
        name = self.model.removeprefix(PRETRAINED) if self.model.startswith(PRETRAINED) else ""
        return os.path.expanduser(name)

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def resumes(self) -> bool:
        return self.resume or is_restart()

    @property
    def most_epochs(self) -> int | None:
        """The limit on epochs, or None if only --steps limits the run."""
        return self.epochs or (None if self.steps else DEFAULT_EPOCHS)


class _Parser(argparse.ArgumentParser):
    """Raises where argparse would print and exit, so that only one rank prints the error."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}.\nSee python -m ddp.train --help.")


def parse_options(arguments: list[str], show_help: bool) -> Options:
    parser = _build_parser()
    if not show_help and {"-h", "--help"} & set(arguments):
        sys.exit(0)
    options = parser.parse_args(arguments, Options())
    if options.compress_rank and options.compress != "powersgd":
        parser.error("--compress-rank needs --compress powersgd")
    if options.keep and options.text:
        parser.error("--keep does nothing with --text, which reads one column")
    if not options.pretrained:
        if options.text:
            parser.error(
                "--text needs a model that reads text, such as --model hf:distilbert-base-uncased"
            )
        return options
    # Fine-tuning has other defaults, so the arguments are parsed again on top of those.
    fine_tuning = Options(
        epochs=None if options.steps else 3,
        batch_size=16,
        lr=5e-5 if options.optimizer == "adamw" else None,
        clip_norm=1.0,
    )
    return parser.parse_args(arguments, fine_tuning)


def refuse_options(options: Options, data: str, names: Sequence[str]) -> None:
    """Raise if any of the named options is set, since it does nothing for this kind of `data`."""
    if options.pretrained and "text" in names and data != "a text file":
        raise UsageError(
            f"--model {options.model} reads text, and cannot train on {data}.\n"
            "Give --data a .txt file, or a table with --text COLUMN and --target COLUMN."
        )
    for name in names:
        if getattr(options, name):
            option = f"--{name.replace('_', '-')}"
            raise UsageError(f"{option} does nothing for {data}.\nLeave it out, or check --data.")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mpirun -n 4 python -m ddp.train",
        usage="%(prog)s [options]",
        description="Train a model on all ranks. With no options: an MLP on the UCI digits.",
        epilog="For --model hf: the defaults are 3 epochs, batch 16, --lr 5e-5, --clip-norm 1.",
        allow_abbrev=False,  # or a new option could change what an old script means
    )
    add = parser.add_argument_group("model and data").add_argument
    add("--model", type=_model, help=f"{_MODELS} (mlp)")
    add("--data", help="a table, images, text, arrays, or FILE.py:FUNCTION (the digits)")
    add("--target", metavar="COLUMN", help="what to predict, in a table or in dict samples")
    add("--text", metavar="COLUMN", help="the table's text, for --model hf:")
    add("--ignore", nargs="+", action="extend", metavar="COLUMN", help="not to learn from")
    add("--keep", nargs="+", action="extend", metavar="COLUMN", help="though it seems an ID")
    add("--task", type=str.lower, choices=TASKS, help="(as the targets suggest)")
    add("--image-size", type=whole(4, 4096), metavar="PIXELS", help="the side of a square")
    add("--augment", action="store_true", help="crop and flip the training images at random")
    add("--loss", metavar="FILE.py:FUNCTION", help="of the model's output and the targets")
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

    add = parser.add_argument_group("validation").add_argument
    add("--val-fraction", type=_fraction, metavar="X", help="(0.1 of tables, images and text)")
    add("--patience", type=whole(1), metavar="EPOCHS", help="stop after so many with no new best")
    add("--tensorboard", action="store_true", help="write event files into the run folder")

    add = parser.add_argument_group("speed").add_argument
    add_device_option(add)
    add("--compress", choices=["bf16", "powersgd"], help="send fewer bytes, inexactly (off)")
    add("--compress-rank", type=whole(1), metavar="R", help="of powersgd; higher is closer (4)")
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
    pretrained = text.startswith(PRETRAINED) and text != PRETRAINED
    if text not in BUILT_IN_MODELS and ".py" not in text and not pretrained:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {_MODELS}")
    return text


def _fraction(text: str) -> float:
    if (value := real(zero=True)(text)) >= 1:
        raise argparse.ArgumentTypeError(f"must be below 1, such as 0.2 for a fifth, not {text!r}")
    return value
