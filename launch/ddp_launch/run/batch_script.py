"""Writes a batch script. The user's arguments reach the program unchanged, unseen by SLURM."""

import os
import re
import shlex
from collections.abc import Sequence

from ddp_launch.allocation import gpus_in
from ddp_watchdog.launch.settings import ONE_OFF_RUN_DIR
from ddp_watchdog.model.errors import UsageError

_WARNING_S = 120
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_DIRECTIVE = re.compile(r"(-{0,2})([A-Za-z][\w-]*)(?:[= ](.*))?", re.DOTALL)

Directive = tuple[str, str | None]  # an option of sbatch with its dashes, and its value


def parse_directive(text: str) -> Directive:
    if not (match := _DIRECTIVE.fullmatch(text.strip(" "))):
        raise UsageError(f"--directive got {text!r}.\nWrite one option of sbatch, as in mem=8G.")
    dashes, name, value = match.groups()
    return f"{dashes or '-' * min(len(name), 2)}{name}", value


def begins_a_component(directive: str) -> bool:
    """Whether it is one of the separators that make a job heterogeneous."""
    return directive.strip(" -").lower() in ("hetjob", "packjob", ":")


def with_a_task_for_each_gpu(directives: list[Directive]) -> list[Directive]:
    """Add --ntasks-per-node for a job with GPUs, unless the directives already count tasks.

    SLURM allots CPUs by the task, and by default starts one task on each node.
    """
    given = {option: value or "" for option, value in directives}
    if any(option.startswith(("-n", "--ntasks", "--tasks")) for option in given):
        return directives
    kinds = filter(None, given.get("--gpus-per-node", "").split(","))
    gpus = gpus_in(",".join(f"gpu:{kind}" for kind in kinds) or given.get("--gres", ""))
    return [*directives, ("--ntasks-per-node", str(gpus))] if gpus else directives


def warning_seconds(time_limit: str | None) -> int:
    """How long before its limit a job is told to save. SLURM may tell it a minute sooner."""
    if time_limit is None or time_limit.upper() in ("INFINITE", "UNLIMITED"):
        return _WARNING_S
    if not (match := _TIME.fullmatch(time_limit)):
        raise UsageError(f"--time got {time_limit!r}.\nWrite MINUTES, HH:MM:SS or DAYS-HH:MM:SS.")
    days, *fields = match.groups()
    numbers = [int(field) for field in fields if field]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    limit_s = int(days or 0) * 86400 + sum(
        n * unit for n, unit in zip(numbers, units, strict=False)
    )
    return min(_WARNING_S, limit_s // 3) or _WARNING_S


def batch_script(
    directives: Sequence[Directive], setup: Sequence[str], command: Sequence[str]
) -> str:
    # sbatch obeys #PBS and #BSUB lines anywhere in a script, but only from the first column.
    shell_lines = [re.sub("^#", " #", line) for text in setup for line in text.splitlines()]
    lines = [
        "#!/bin/bash",
        *(_directive_line(*directive) for directive in directives),
        "",
        "set -e",
        "trap '' USR1  # until ddp run is there to take it",
        *shell_lines,
        f'export {ONE_OFF_RUN_DIR}="runs/job-$SLURM_JOB_ID"',
        f'export DDP_RUN_DIR="${{DDP_RUN_DIR:-${ONE_OFF_RUN_DIR}}}"',
        f"exec {' '.join(map(_quoted, command))}",
    ]
    return "\n".join(lines) + "\n"


def _directive_line(option: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {option}"
    if not value.isprintable():
        raise UsageError(f"The value of {option} has a line break or the like.\nRemove it.")
    if not re.fullmatch(r"[\w@%+=:,./\[\]-]+", value):
        value = '"' + re.sub(r"""(["'\\#])""", r"\\\1", value) + '"'
    return f"#SBATCH {option}{'=' if option.startswith('--') else ' '}{value}"


def _quoted(word: str) -> str:
    """Quote a word for bash, on one line even if it contains a line break."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(0x20, 0x7F)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"
