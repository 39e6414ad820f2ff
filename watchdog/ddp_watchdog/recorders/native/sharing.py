"""Lets the mpi4py recorder and the compiled one write one journal, where a process has both."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddp_watchdog.journal.writer import CHANNELS, Journal
from ddp_watchdog.recorders.native.functions import names_apart_from

_WORD = ctypes.c_uint64


class _Group(ctypes.Structure):
    """The ctypes form of `struct group` in c/recorder.h."""

    _fields_ = (
        ("name", ctypes.c_char * 32),
        ("channel", ctypes.c_int),
        ("ours", ctypes.c_bool),
        ("between_groups", ctypes.c_bool),
        ("size", ctypes.c_int),
        ("peers", ctypes.POINTER(ctypes.c_int)),
        ("members_key", ctypes.c_int64),
        ("entered", ctypes.c_int64),
    )


class Group(NamedTuple):
    """A communicator, a window or a file, as one recorder passes it to the other."""

    name: str
    channel: int
    peers: Sequence[int]
    between_groups: bool


class CompiledRecorder:
    """The recorder that the preloaded library has loaded into this process."""

    def __init__(self, library: ctypes.CDLL, journal: Journal) -> None:
        self.library = library
        library.ddp_find_group.restype = ctypes.POINTER(_Group)
        library.ddp_histories.restype = ctypes.POINTER(ctypes.c_int64 * (CHANNELS + 1))
        self.histories = memoryview(library.ddp_histories().contents).cast("B").cast("q")
        journal.claim = lambda counter, limit: library.ddp_claim(_WORD(counter), _WORD(limit))
        self._notice_calls_by_ctypes()

    def _notice_calls_by_ctypes(self) -> None:
        """Report a blind spot when ctypes loads an MPI function, which bypasses both recorders."""
        look_up = ctypes.CDLL.__getitem__
        everywhere = ctypes.CDLL(None)
        recorded = {prefix + name for name in names_apart_from() for prefix in ("", "P")}

        def noticing(library: ctypes.CDLL, name: str) -> Any:
            function = look_up(library, name)
            if name in recorded and library._handle != everywhere._handle:
                self.library.ddp_note_blind_spot(f"the program takes {name} by ctypes".encode())
            return function

        setattr(ctypes.CDLL, "__getitem__", noticing)  # noqa: B010

    @classmethod
    def join(cls, journal: Journal, folder: Path) -> "CompiledRecorder | None":
        """Share the journal with the compiled recorder. Return None if this process has none.

        From then on it leaves the rank's end to Python, and any call that is not handed over to it.
        """
        if not (loaded := getattr(ctypes.CDLL(None), "ddp_loaded_recorder", None)):
            return None
        loaded.restype = ctypes.c_char_p
        if not (path := loaded()):
            return None
        library = ctypes.PyDLL(path.decode())  # which keeps the GIL, as a quick call should
        library.ddp_share.restype = ctypes.c_bool
        return cls(library, journal) if library.ddp_share(bytes(folder)) else None

    def find(self, handle: int) -> Group | None:
        if not (found := self.library.ddp_find_group(_WORD(handle))):
            return None
        group = found.contents
        peers = group.peers[: group.size] if group.peers else range(group.size)
        return Group(group.name.decode(), group.channel, peers, group.between_groups)

    def keep(self, handle: int, group: Group) -> None:
        size = len(group.peers)
        peers = None if isinstance(group.peers, range) else (ctypes.c_int * size)(*group.peers)
        given = _Group(
            name=group.name.encode(),
            channel=group.channel,
            ours=False,
            between_groups=group.between_groups,
            size=size,
            peers=peers,
        )
        self.library.ddp_keep_group(_WORD(handle), ctypes.byref(given))

    def forget(self, handle: int) -> None:
        self.library.ddp_forget_group(_WORD(handle))

    def count_made(self, members_digest: int) -> int:
        """Count one more communicator with these members, and return both recorders' total."""
        return int(self.library.ddp_count_made(_WORD(members_digest)))
