"""Tells from its words whether an error of torch.distributed only means that a peer is missing."""

import re

_FROM_GLOO = re.compile(r"gloo/|^Gloo |monitoredBarrier|^Application timeout|^Operation timed out")
_GAVE_UP = {
    "connection": re.compile(
        r"connection (was likely )?(closed|reset|refused)|broken pipe|socket (unexpectedly )?closed"
        r"|failed to recv|pair closure|read error|remote process exited|communicator was aborted",
        re.IGNORECASE,
    ),
    "timeout": re.compile(r"timed out|timeout|failed to pass monitoredBarrier", re.IGNORECASE),
}


def how_it_gave_up(message: str, from_torch: bool) -> str:
    """Return "connection", "timeout" or "". `from_torch` says that the error's type is torch's.

    Gloo's errors are plain RuntimeErrors, which only their words tell from others.
    """
    if not (from_torch or _FROM_GLOO.search(message)):
        return ""
    return next((kind for kind, pattern in _GAVE_UP.items() if pattern.search(message)), "")
