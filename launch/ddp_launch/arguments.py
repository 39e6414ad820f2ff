"""Pieces of command lines that several commands share."""

import argparse
import math
import shutil
from collections.abc import Callable
from typing import Any

from ddp_watchdog.launch.settings import DATA_PATHS, TRANSPORTS, Settings, resolve_settings
from ddp_watchdog.model.errors import UsageError


def add_watch_options(add: Callable[..., object]) -> None:
    """`add` is a parser's add_argument."""
    add("--run-dir", metavar="DIR", help="(DDP_RUN_DIR, or a new folder under runs/)")
    add(
        "--hang-timeout",
        type=real(zero=True),
        metavar="SECONDS",
        help="end a hung job after this long; 0 only warns (DDP_HANG_TIMEOUT, or 300)",
    )


def add_job_options(add: Callable[..., object]) -> None:
    """The flags that stand for DDP_* variables."""
    add_watch_options(add)
    add("--transport", choices=TRANSPORTS, help="ib is InfiniBand or RoCE (DDP_TRANSPORT, or auto)")
    add("--iface", metavar="NAME|CIDR", help="the interface, port or subnet to use (DDP_IFACE)")
    add(
        "--no-shm",
        action="store_true",
        help="no shared window; with --transport, no shared memory at all (DDP_NO_SHM)",
    )
    add(
        "--data-path",
        choices=DATA_PATHS,
        help="what carries the tensors; auto takes NCCL for GPUs (DDP_DATA_PATH, or auto)",
    )


def settings_from(options: Any) -> Settings:
    """From what was parsed after `add_job_options`."""
    return resolve_settings(
        options.run_dir,
        options.hang_timeout,
        options.no_shm,
        options.transport,
        options.iface,
        options.data_path,
    )


def add_device_option(add: Callable[..., object]) -> None:
    add("--device", choices=["auto", "cpu", "cuda"], help="auto takes a GPU if there is one (auto)")


def command_after_options(
    words: list[str], example: str, program: str = "python -m ddp.train"
) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError(f"Name the command to run.\nFor example: {example} -- {program}")
    return words


def find_program(name: str, path: str | None = None) -> str:
    if not (found := shutil.which(name, path=path)):
        hint = f"Write: python {name}" if name.endswith(".py") else "Check its name and PATH."
        raise UsageError(f"{name} is not a program that can be run.\n{hint}")
    return found


def whole(least: int, most: int = 2**40) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
            bound = f"at least {least}" if int(text) < least else f"at most {most}"
        except ValueError:
            bound = "a whole number"
        raise argparse.ArgumentTypeError(f"must be {bound}, not {text!r}")

    return parse


def real(zero: bool) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (0 < value < math.inf or (zero and value == 0)):
            bound = "from 0" if zero else "above 0"
            raise argparse.ArgumentTypeError(f"must be a number {bound}, not {text!r}")
        return value

    return parse
