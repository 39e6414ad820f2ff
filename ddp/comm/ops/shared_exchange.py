"""The argument check and repeated allreduces in compiled code, which is c/shared_exchange.c.

Each rank writes its header and its values into a slot of its own, and reads the others' slots. On
one host the slots lie in shared memory. Between hosts, MPI gathers them. There are two rows of
slots, used in turn, so that a quick rank cannot overwrite what a slow one has yet to read.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable
from ctypes import c_bool, c_char, c_double, c_void_p
from typing import Any

import torch
from mpi4py import MPI

from ddp.comm.core.argument_check import DIGEST, HEADER_WORDS, encode_call
from ddp.comm.core.group import Group
from ddp.comm.core.header_exchange import InlineValues, Repeater
from ddp.comm.core.timeline import timeline
from ddp.comm.core.waiting import timeout_check, wait_until
from ddp.comm.ops import small_sums
from ddp.comm.ops.allreduce_spec import AllreduceSpec
from ddp.comm.ops.compiled import compiled_loops
from ddp.comm.paths.staging import WindowPath
from ddp.comm.paths.window import Arena, aligned, open_window
from ddp_watchdog.model.frames import known_functions

_SLOT_HEADER_BYTES = 64  # what `struct slot` has before its `values`
_CALL_STATE_WORDS = 6  # the last fields of `struct exchange`, which only C uses
_QUICK_TESTS = 200  # how often a request is tested before a wait that can sleep takes over
# Integers are declared as pointers too, because ctypes converts those faster.
_ARGUMENT_TYPES = {
    "ddp_post": [c_void_p, c_void_p, c_void_p],
    "ddp_all_posted": [c_void_p, c_double],
    "ddp_reduce": [c_void_p],
    "ddp_begin": [c_void_p, c_void_p, c_void_p],
    "ddp_finish": [c_void_p],
}
_FUNCTION_MAKER = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)

# Makes a whole allreduce, given the values' address and the caller's `line_numbers`. It returns
# False, and leaves the call open, if a rank is late or disagrees.
Runner = Callable[[int, int], bool]


def open_compiled_exchange(group: Group) -> "SharedHeaderExchange | None":
    """Set up the compiled check, inside a call.

    Returns None on all ranks if any cannot compile it, or if the group has no place for slots.
    """
    on_one_host = len(group.hosts) == 1
    if on_one_host and not group.job.may_share_memory:
        return None
    if not on_one_host and not group.mpi_exchange.outgoing_values:  # too many ranks to gather
        return None
    loops = compiled_loops(group.journal)
    all_compiled = all(group.allgather_json(bool(loops)))
    if not all_compiled or not loops:
        return None
    slot_bytes = aligned(_SLOT_HEADER_BYTES + small_sums.most_bytes(group))
    size = 2 * group.size * slot_bytes
    if not on_one_host:
        return GatheredHeaderExchange(group, loops, Arena.private(size).view(0, size))
    window = open_window(group, size, each_rank=False, purpose="", exchange=group.allgather_json)
    return SharedHeaderExchange(group, loops, window.regions[0].view(0, size)) if window else None


def _address_of(memory: Any) -> int:
    return ctypes.addressof(c_char.from_buffer(memory))


class SharedHeaderExchange:
    """The `HeaderExchange` whose slots lie in the host's shared memory."""

    def __init__(self, group: Group, loops: ctypes.CDLL, slots: memoryview) -> None:
        for name, argument_types in _ARGUMENT_TYPES.items():
            function = getattr(loops, name)
            function.argtypes = argument_types
            function.restype = c_bool
        self.loops = loops
        self.header = array("q", [0] * HEADER_WORDS)
        self._mpi = group.mpi
        # The fields of `struct exchange`, in its order.
        numbers = {
            "rank": group.rank,
            "ranks": group.size,
            "slot_bytes": len(slots) // (2 * group.size),
            "checks_steps": group.checks_steps,
            "channel_index": group.channel.index,
        }
        self._pointed_to = {  # kept alive for as long as C has their addresses
            "slots": slots,
            "header": self.header,
            "journal": memoryview(group.journal.memory),
            "other_loaders_step": group.job.steps.other_loaders_step,
            "channel": group.channel.words,
        }
        self._struct = array("q", numbers.values())
        self._struct.extend(map(_address_of, self._pointed_to.values()))
        self._struct.extend([0] * _CALL_STATE_WORDS)
        self.address = _address_of(self._struct)

    def post(self, inline: InlineValues | None, address: int) -> None:
        self._fill_slot(inline, address)

    def _fill_slot(self, inline: InlineValues | None, address: int) -> Any:
        """Write this rank's slot, and return the index of the row that it is in."""
        plan = inline.address if isinstance(inline, AllreducePlan) else None
        return self.loops.ddp_post(self.address, plan, address)

    def runner(self, plan: c_void_p) -> Runner:
        run: Runner = _FUNCTION_MAKER(("ddp_runner", self.loops))(plan.value)
        return run

    def repeater(self, group: Group) -> Repeater:
        """Return the group's `repeat`, which is c/repeating.c."""
        state = group.plans, group.journal, timeline, known_functions
        constants = torch.Tensor, torch.strided, None, False, True
        repeat: Repeater = _FUNCTION_MAKER(("ddp_repeater", self.loops))(state + constants)
        return repeat

    def wait(self) -> None:
        wait_until(self._all_posted, timeout_check.current)

    def _all_posted(self) -> bool:
        if self.loops.ddp_all_posted(self.address, 0):
            return True
        self._mpi.Iprobe()  # the late rank may be waiting for a message that only our MPI can move
        return False


class GatheredHeaderExchange(SharedHeaderExchange):
    """The same for several hosts: each rank has private slots, and an allgather fills a row.

    It sends as many messages as `MpiHeaderExchange`, but does the work around them in C.
    """

    def __init__(self, group: Group, loops: ctypes.CDLL, slots: memoryview) -> None:
        super().__init__(group, loops, slots)
        middle = len(slots) // 2
        self._rows = [[MPI.buffer(row), MPI.BYTE] for row in (slots[:middle], slots[middle:])]

    def post(self, inline: InlineValues | None, address: int) -> None:
        row = self._fill_slot(inline, address)
        self._request = self._mpi.Iallgather(MPI.IN_PLACE, self._rows[row])

    def runner(self, plan: c_void_p) -> Runner:
        # These are looked up once, and not in each call.
        begin, finish = self.loops.ddp_begin, self.loops.ddp_finish
        allgather = self._mpi.Iallgather
        exchange = c_void_p(self.address)
        rows = self._rows

        def run(address: int, lines: int) -> bool:
            row = begin(plan, address, lines)
            request = self._request = allgather(MPI.IN_PLACE, rows[row])
            for _ in range(_QUICK_TESTS):
                if request.Test():
                    return bool(finish(exchange))
            return False

        return run

    def wait(self) -> None:
        wait_until(self._request.Test, timeout_check.current)
        self.loops.ddp_all_posted(self.address, 0)  # which takes the maxima of the headers


class AllreducePlan:
    """The `InlineValues` of a compiled exchange: all that C needs to repeat one allreduce.

    `run` writes to the journal of the thread that made the plan, so no other may call it.
    """

    def __init__(
        self,
        group: Group,
        exchange: SharedHeaderExchange,
        window: WindowPath | None,
        spec: AllreduceSpec,
    ) -> None:
        """The values pass through `window`. Without one, they must fit in a slot."""
        self.thread_log = group.journal.thread_log()
        self._outboxes = array("q", map(_address_of, window.outboxes if window else ()))
        header, description = encode_call("allreduce", spec.label, spec.arguments, None, spec.size)
        # The fields of `struct plan`, in its order. The description comes last.
        fields = {
            "exchange": exchange.address,
            "thread_log": _address_of(self.thread_log.words),
            "outboxes": _address_of(self._outboxes) if window else 0,
            "chunk_bytes": window.chunk_bytes if window else 0,
            "type": small_sums.TYPES.index(spec.dtype),
            "op": small_sums.OPS.index(spec.op),
            "digest": header[DIGEST],
        }
        self._struct = array("q", fields.values())
        self._struct.frombytes(description.ljust(aligned(len(description), 8), b"\0"))
        self.address = c_void_p(_address_of(self._struct))
        self.run = exchange.runner(self.address)
        self._try_to_reduce = functools.partial(exchange.loops.ddp_reduce, exchange.address)

    def copy_in(self, address: int) -> None:
        """Nothing to do: the exchange's `post` copies the values."""

    def reduce(self, address: int) -> None:
        wait_until(self._try_to_reduce)
