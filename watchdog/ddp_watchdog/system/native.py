"""Reads a native stack: is the rank inside MPI, and on which transport, or waiting for a GPU?"""

import itertools
import re
from collections.abc import Sequence

from ddp_watchdog.model.gpu_kinds import GPU_KINDS

_ENTRY = re.compile(r"P?MPI_[A-Z][a-z_]+")
_POLLING = (
    ("shared memory", re.compile(r"btl_(sm|vader)|uct_mm_|MPIDI_(SHM|POSIX)")),
    ("TCP", re.compile(r"btl_tcp|uct_tcp|tcpx_|xnet_")),
    ("InfiniBand", re.compile(r"openib|uct_(rc|dc|ud|ib)_|mlx5|ibv_|vrb_")),
    ("UCX", re.compile(r"pml_ucx|ucp_worker")),
    ("libfabric", re.compile(r"mtl_ofi|MPIDI_OFI|fi_cq_read")),
)
_GPU_WAIT = re.compile("|".join(kind.waits for kind in GPU_KINDS.values()))
_MOST_FRAMES = 5


def mpi_entry(symbols: Sequence[str]) -> str | None:
    """The MPI function that the program called. `symbols` is innermost first."""
    calls = [symbol for symbol in symbols if _ENTRY.fullmatch(symbol)]
    return calls[-1].removeprefix("P") if calls else None


def inside_python(symbols: Sequence[str]) -> list[str]:
    """Those that the innermost Python frame has called, or all if there is no such frame."""
    return list(itertools.takewhile(lambda symbol: "PyEval_EvalFrame" not in symbol, symbols))


def waits_for_gpu(symbols: Sequence[str]) -> bool:
    return any(map(_GPU_WAIT.search, symbols))


def polled_transports(symbols: Sequence[str]) -> list[str]:
    found = [name for name, pattern in _POLLING if any(map(pattern.search, symbols))]
    # Caught between two polls, Open MPI's ob1 shows only which transports it may be using.
    if not found and any("pml_ob1" in symbol for symbol in symbols):
        return ["shared memory or TCP"]
    return found


def _is_way_in(symbol: str) -> bool:
    return bool(_ENTRY.fullmatch(symbol) or _GPU_WAIT.search(symbol))


def frames_that_matter(symbols: Sequence[str]) -> list[str]:
    """The innermost named frames, and the way into MPI or CUDA."""
    named = [
        s for s in dict.fromkeys(symbols) if not s.startswith(("0x", "??", "__pyx", "_Py", "Py"))
    ]
    entries = [index for index, symbol in enumerate(named) if _is_way_in(symbol)]
    if not entries:
        return named[:_MOST_FRAMES]
    return [*named[: entries[-1]][: _MOST_FRAMES - 1], named[entries[-1]]]
