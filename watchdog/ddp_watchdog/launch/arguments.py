"""The pieces of a command line that `ddp watch` shares with other commands."""

import argparse
import math
import shutil
from collections.abc import Callable

from ddp_watchdog.model.errors import UsageError


def add_watch_options(add: Callable[..., object]) -> None:
    """Add the watchdog's flags, by calling a parser's `add_argument`."""
    add("--run-dir", metavar="DIR", help="(DDP_RUN_DIR, or a new folder under runs/)")
    add(
        "--hang-timeout",
        type=real(zero=True),
        metavar="SECONDS",
        help="end a hung job after this long; 0 only warns (DDP_HANG_TIMEOUT, or 300)",
    )


def add_notify_option(add: Callable[..., object]) -> None:
    add(
        "--notify",
        metavar="COMMAND",
        help="a shell command that gets each verdict, finding and restart as JSON (DDP_NOTIFY)",
    )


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


def real(zero: bool) -> Callable[[str], float]:
    """Make an argparse type for a positive number, which may also be 0 if `zero` is true."""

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


def whole(least: int, most: int = 2**40) -> Callable[[str], int]:
    """Make an argparse type for a whole number within these bounds."""

    def parse(text: str) -> int:
        try:
            if least <= int(text) <= most:
                return int(text)
            bound = f"at least {least}" if int(text) < least else f"at most {most}"
        except ValueError:
            bound = "a whole number"
        raise argparse.ArgumentTypeError(f"must be {bound}, not {text!r}")

    return parse
