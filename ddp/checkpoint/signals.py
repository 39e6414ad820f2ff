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
# A rank that is stuck never gets to save, and must still obey SIGTERM.
_last_resort: threading.Timer | None = None


def listen(sigterm: bool = True) -> None:
    """A handler of the program's own stays."""
    if threading.current_thread() is not threading.main_thread():
        return
    if signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        signal.signal(signal.SIGUSR1, _note)
    # Open MPI follows SIGTERM with SIGKILL within a second, which leaves no time to save.
    in_time = sigterm and detect_launch().launcher != "openmpi"
    if in_time and Watchdog.running and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        Watchdog.running.handle_sigterm(_note)
        atexit.register(leave_sigterm_to, signal.SIG_DFL)


def leave_sigterm_to(action: signal.Handlers) -> None:
    """A Python handler that outlasts the interpreter would crash it."""
    if signal.getsignal(signal.SIGTERM) is _note and Watchdog.running:
        Watchdog.running.handle_sigterm(action)


def stop_listening() -> None:
    """SIGUSR1 stays harmless, since a job that has nothing left to save should still finish."""
    global _received
    leave_sigterm_to(signal.SIG_DFL)
    received, _received = _received, 0
    if received == signal.SIGTERM:
        os.kill(os.getpid(), signal.SIGTERM)


def received() -> int:
    return _received


def take_up() -> None:
    """The rank has begun to save, which may take as long as it needs."""
    if _last_resort:
        _last_resort.cancel()


def _note(number: int, _: FrameType | None) -> None:
    global _received, _last_resort
    if number == signal.SIGTERM and not _last_resort:
        _last_resort = threading.Timer(_TO_REACH_A_STEP_S, os.kill, [os.getpid(), signal.SIGKILL])
        _last_resort.daemon = True
        _last_resort.start()
    _received = max(_received, number)  # SIGTERM is the higher
