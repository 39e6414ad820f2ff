"""Roll calls and repeated allreduces in compiled code, which is c/board.c.

Each rank posts a card with its answers and values, and reads the others'. On one host the cards lie
in shared memory. Between hosts, MPI gathers them.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable
from ctypes import c_bool, c_char, c_double, c_void_p
from typing import Any

import torch
from mpi4py import MPI

from ddp.comm.core.argument_check import encode_call
from ddp.comm.core.group import Group
from ddp.comm.core.header_exchange import HEADER_WORDS, InlineValues
from ddp.comm.core.waiting import timeout_check, wait_until
from ddp.comm.ops import small_sums
from ddp.comm.ops.compiled import compiled_loops
from ddp.comm.paths.staging import WindowPath
from ddp.comm.paths.window import Arena, aligned, open_window

_CARD_HEADER_BYTES = 64
_STATE_WORDS = 6
_TESTS = 200  # of a request, before a wait that can sleep takes over
_ARGUMENTS = {  # ctypes converts a number to a pointer faster than to an integer
    "ddp_post": [c_void_p, c_void_p, c_void_p],
    "ddp_all_posted": [c_void_p, c_double],
    "ddp_reduce": [c_void_p],
    "ddp_begin": [c_void_p, c_void_p, c_void_p],
    "ddp_finish": [c_void_p],
    "ddp_allreduce": [c_void_p, c_void_p, c_void_p],
}

# Makes a whole call from the values' address and its lines, or begins it and returns False.
Runner = Callable[[int, int], bool]


def open_compiled_exchange(group: Group) -> "SharedHeaderExchange | None":
    """Inside a call. Every rank gets one, or none does."""
    shared = len(group.hosts) == 1
    if not (group.job.may_share_memory if shared else group.mpi_exchange.outgoing):
        return None
    loops = compiled_loops(group.journal)
    if not all(group.allgather_json(bool(loops))) or not loops:
        return None
    size = 2 * group.size * aligned(_CARD_HEADER_BYTES + small_sums.most_bytes(group))
    if not shared:
        return GatheredHeaderExchange(group, loops, Arena.private(size).view(0, size))
    window = open_window(group, size, each_rank=False, purpose="", exchange=group.allgather_json)
    return SharedHeaderExchange(group, loops, window.regions[0].view(0, size)) if window else None


def _address_of(memory: Any) -> int:
    return ctypes.addressof(c_char.from_buffer(memory))


class SharedHeaderExchange:
    """The `HeaderExchange` in which the cards lie in shared memory."""

    def __init__(self, group: Group, loops: ctypes.CDLL, cards: memoryview) -> None:
        for name, arguments in _ARGUMENTS.items():
            function = getattr(loops, name)
            function.argtypes, function.restype = arguments, c_bool
        self.loops, self._mpi, self.answers = loops, group.mpi, array("q", [0] * HEADER_WORDS)
        channel, card_bytes = group.channel, len(cards) // (2 * group.size)
        journal, other_step = memoryview(group.journal.memory), group.job.steps.other_loaders_step
        self._memories = cards, self.answers, journal, other_step, channel.words
        numbers = group.rank, group.size, card_bytes, group.checks_steps, channel.index
        self._struct = array(
            "q", [*numbers, *map(_address_of, self._memories), *[0] * _STATE_WORDS]
        )
        self.address = _address_of(self._struct)

    def post(self, payload: InlineValues | None, address: int) -> None:
        self._post(payload, address)

    def _post(self, payload: InlineValues | None, address: int) -> Any:
        plan = payload.address if isinstance(payload, AllreducePlan) else None
        return self.loops.ddp_post(self.address, plan, address)

    def runner(self, plan: c_void_p) -> Runner:
        return functools.partial(self.loops.ddp_allreduce, plan)

    def wait(self) -> None:
        wait_until(self._all_posted, timeout_check.current)

    def _all_posted(self) -> bool:
        if self.loops.ddp_all_posted(self.address, 0):
            return True
        self._mpi.Iprobe()  # the late rank may be waiting for a message that only our MPI can move
        return False


class GatheredHeaderExchange(SharedHeaderExchange):
    """The same, with each row of cards filled by an allgather."""

    def __init__(self, group: Group, loops: ctypes.CDLL, cards: memoryview) -> None:
        super().__init__(group, loops, cards)
        middle = len(cards) // 2
        self._rows = [[MPI.buffer(row), MPI.BYTE] for row in (cards[:middle], cards[middle:])]

    def post(self, payload: InlineValues | None, address: int) -> None:
        self._request = self._mpi.Iallgather(MPI.IN_PLACE, self._rows[self._post(payload, address)])

    def runner(self, plan: c_void_p) -> Runner:
        begin, finish, board = self.loops.ddp_begin, self.loops.ddp_finish, c_void_p(self.address)
        gather, rows = self._mpi.Iallgather, self._rows

        def run(address: int, lines: int) -> bool:
            request = self._request = gather(MPI.IN_PLACE, rows[begin(plan, address, lines)])
            for _ in range(_TESTS):
                if request.Test():
                    return bool(finish(board))
            return False

        return run

    def wait(self) -> None:
        wait_until(self._request.Test, timeout_check.current)
        self.loops.ddp_all_posted(self.address, 0)


class AllreducePlan:
    """The `InlineValues` on a board, for one allreduce that this thread may repeat."""

    def __init__(
        self,
        group: Group,
        board: SharedHeaderExchange,
        window: WindowPath | None,
        op: str,
        dtype: torch.dtype,
        roll_call: tuple[str, str, str, int],
    ) -> None:
        """Without a `window`, the values must fit on a card."""
        header, description = encode_call(*roll_call[:3], None, roll_call[3])
        self.lane = group.journal.lane()
        self._outboxes = array("q", map(_address_of, window.outboxes if window else ()))
        staging = (_address_of(self._outboxes), window.chunk_bytes) if window else (0, 0)
        kind = small_sums.TYPES.index(dtype), small_sums.OPS.index(op)
        self._struct = array(
            "q", [board.address, _address_of(self.lane.words), *staging, *kind, header[0]]
        )
        self._struct.frombytes(description.ljust(aligned(len(description), 8), b"\0"))
        self.address = c_void_p(_address_of(self._struct))
        self.run = board.runner(self.address)
        self._is_reduced = functools.partial(board.loops.ddp_reduce, board.address)

    def offer(self, address: int) -> None:
        """Posting does that."""

    def reduce(self, address: int) -> None:
        wait_until(self._is_reduced)
