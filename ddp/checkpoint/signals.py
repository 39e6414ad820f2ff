"""The signals that ask a job to save and stop. It needs no torch, so it can listen early."""

import atexit
import os
import signal
import threading
from types import FrameType

from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.rank.watchdog import Watchdog

_TO_REACH_A_STEP_S = 60.0

_received = 0
# A rank that is stuck never gets to save. So after SIGTERM, this kills it if it reaches no step.
_kill_timer: threading.Timer | None = None


def listen(sigterm: bool = True) -> None:
    """Record SIGUSR1, and SIGTERM if asked, unless the program has its own handler for them."""
    if threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, _record)
    # Open MPI follows SIGTERM with SIGKILL within a second, which leaves no time to save.
    has_time_to_save = sigterm and detect_launch().launcher != "openmpi"
    if has_time_to_save and Watchdog.running and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        Watchdog.running.handle_sigterm(_record)
        atexit.register(leave_sigterm_to, signal.SIG_DFL)


def leave_sigterm_to(action: signal.Handlers) -> None:
    """Replace our handler of SIGTERM, which would crash an interpreter that is shutting down."""
    if signal.getsignal(signal.SIGTERM) is _record and Watchdog.running:
        Watchdog.running.handle_sigterm(action)


def stop_listening() -> None:
    """Stop handling SIGTERM, and obey one that has come meanwhile.

    SIGUSR1 stays harmless, since a job that has nothing left to save should still finish.
    """
    global _received
    leave_sigterm_to(signal.SIG_DFL)
    received = _received
    _received = 0
    if received == signal.SIGTERM:
        os.kill(os.getpid(), signal.SIGTERM)


def received() -> int:
    """Return the number of the signal that has come, or 0."""
    return _received


def cancel_kill() -> None:
    """Stop the timer, because the rank has begun to save, which may take any time."""
    if _kill_timer:
        _kill_timer.cancel()


def _record(number: int, _: FrameType | None) -> None:
    global _received, _kill_timer
    if number == signal.SIGTERM and not _kill_timer:
        _kill_timer = threading.Timer(_TO_REACH_A_STEP_S, os.kill, [os.getpid(), signal.SIGKILL])
        _kill_timer.daemon = True
        _kill_timer.start()
    _received = max(_received, number)  # SIGTERM has the higher number, and so wins
