"""Refuses the processes of torchrun, each of which MPI would take for a whole job."""

import contextlib
import os
import sys
import time
from pathlib import Path

from ddp_watchdog.launch.launcher import TORCHRUN_MARK, detect_launch
from ddp_watchdog.rank.watchdog import Watchdog
from ddp_watchdog.system.processes import Process

_WAIT_FOR_MESSAGE_S = 5.0


def is_one_of_several_from_torchrun() -> bool:
    size = os.environ.get("WORLD_SIZE", "")
    launch = detect_launch()
    # With one torchrun for each task, and one process for each torchrun, MPI is right after all.
    if TORCHRUN_MARK not in os.environ or not size.isdecimal() or int(size) in (1, launch.size):
        return False
    process = Process.of(os.getpid()).parent()
    while process and _has_our_place(process):
        # Not a wrapper script: a process of torchrun's has started us, or a launcher of its own.
        if process == launch.parent or Path(process.program).name.startswith("python"):
            return False
        process = process.parent()
    return not (launch.launcher and process == launch.parent)


def _has_our_place(process: Process) -> bool:
    variables = process.environment()
    return all(variables.get(name) == os.environ.get(name) for name in (TORCHRUN_MARK, "RANK"))


def refuse_torchrun() -> None:
    """Exit if torchrun started this process as one of several. One on each host prints why."""
    if not is_one_of_several_from_torchrun():
        return
    if Watchdog.running:  # this is no failure to report
        Watchdog.running.journal.mark_finalising()
    if _should_print():
        size = os.environ["WORLD_SIZE"]
        print(
            f"ddp: torchrun started {size} processes of a program that uses MPI, so each would "
            f"train alone, as rank 0 of 1.\nStart it with `ddp run -n {size} -- python ...`. To "
            "keep torchrun, go back to torch.distributed.init_process_group, and start it with "
            "`ddp watch -- torchrun ...`.",
            file=sys.stderr,
            flush=True,
        )
    else:  # torchrun ends them all as soon as one exits
        time.sleep(_WAIT_FOR_MESSAGE_S)
    sys.exit(2)


def _should_print() -> bool:
    """Choose one process to print: the first to mark torchrun's folder, or else local rank 0.

    torchrun names each error file FOLDER/ATTEMPT/RANK/FILE.
    """
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    if own.parent.name.startswith("attempt_"):
        with contextlib.suppress(OSError):
            try:
                (own.parent.parent / "ddp-refused").touch(exist_ok=False)
            except FileExistsError:
                return False
            return True
    return os.environ.get("LOCAL_RANK", "0") == "0"
