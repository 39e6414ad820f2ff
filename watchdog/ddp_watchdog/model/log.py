"""The debug log, which `DDP_LOG=debug` turns on. It shows why a piece of evidence is missing."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("ddp")
log.setLevel(logging.WARNING)
if os.environ.get("DDP_LOG", "").strip().lower() == "debug":
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("ddp: debug: pid %(process)d: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False


class ignoring(contextlib.suppress):
    """`contextlib.suppress` that logs each error, and where it was raised."""

    def __exit__(self, kind: Any, error: Any, trace: Any) -> bool:
        if (ignored := bool(super().__exit__(kind, error, trace))) and log.level == logging.DEBUG:
            while trace.tb_next:
                trace = trace.tb_next
            _log_once(trace.tb_frame.f_code.co_filename, trace.tb_lineno, kind, str(error))
        return ignored


@functools.lru_cache(maxsize=1024)  # the monitor meets the same error at every look
def _log_once(file: str, line: int, kind: type, message: str) -> None:
    log.debug("%s:%d ignored %s: %s", os.path.basename(file), line, kind.__name__, message)


def probe(read: Callable[[], T], otherwise: T) -> T:
    """For a detail of the evidence. Whatever goes wrong in getting it costs only that detail."""
    with ignoring(Exception):
        return read()
    return otherwise
