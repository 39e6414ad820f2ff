"""Has the compiled recorder journal mpi4py's calls, which takes a fraction of Python's time.

It sees each call that mpi4py makes to MPI. Python adds the two things that it cannot know: the
program's line, and which calls together make one collective of pickled objects.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any

from mpi4py import MPI

from ddp_watchdog.journal.writer import CALLER, CALLER_SITE_SHIFT, Journal, describe, method_bits
from ddp_watchdog.model.evidence import MAY_PASS_ALONE, UNKNOWN_ARGUMENTS, Kind
from ddp_watchdog.rank.patching import Method, patch
from ddp_watchdog.recorders.callers import is_users_call, users_frame
from ddp_watchdog.recorders.mpi import arguments

# The compiled recorder does not intercept these, so Python journals them.
_NOT_COMPILED = ("Create_from_group", "Create_from_groups", "Agree", "Shrink")


class HandOver:
    """Wraps methods of mpi4py, so that the compiled recorder journals their calls."""

    def __init__(self, journal: Journal, library: ctypes.CDLL) -> None:
        self._journal = journal
        self._library = library
        self._wrapped: set[tuple[type, str]] = set()
        library.ddp_can_record_mpi4py.restype = library.ddp_begin_pickled.restype = ctypes.c_bool
        library.ddp_begin_pickled.argtypes = ctypes.c_void_p, ctypes.c_char_p

    def is_possible(self) -> bool:
        """Whether every call of this mpi4py passes through the compiled recorder."""
        MPI.Request().Test()  # which does nothing, but shows the recorder that it gets such calls
        return bool(self._library.ddp_can_record_mpi4py())

    def patch(self, cls: type, name: str, in_python: Callable[[Method], Method]) -> None:
        """Stand in for `patching.patch`. `in_python` makes the wrapper that Python would use."""
        if name in _NOT_COMPILED:
            patch(cls, name, in_python)
        elif (cls, name) not in self._wrapped:
            self._wrapped.add((cls, name))
            patch(cls, name, functools.partial(self._with_line, name))

    def _share_thread_log(self) -> memoryview:
        words = self._journal.local.shared_words = self._journal.thread_log().words
        self._library.ddp_share_thread_log(ctypes.byref(ctypes.c_int64.from_buffer(words)))
        return words

    def _with_line(self, name: str, original: Method) -> Method:
        journal = self._journal
        bits = method_bits(name)
        op = name.lower()
        is_pickled = name in arguments.PICKLED_COLLECTIVES
        seeks_line = name in arguments.WORTH_A_SEARCH
        method = self._as_one_call(op, original) if is_pickled else original
        known: dict[int, int] = {}  # the word without its instruction, by the id of a caller's code

        def locate(caller: FrameType) -> int:
            """Return the `CALLER` word. Keep it, if that function's calls need no search."""
            is_final = not seeks_line or is_users_call(caller.f_code, op)
            if not is_final:
                caller = users_frame(caller, op) or caller
            site = journal.sites.get(id(caller.f_code)) or journal.add_site(caller.f_code)
            word = bits | site << CALLER_SITE_SHIFT
            if is_final and site:  # the journal then keeps the code alive, and so its id taken
                known[id(caller.f_code)] = word
            return word | caller.f_lasti

        def call(*args: Any, **kwargs: Any) -> Any:
            words = journal.local.shared_words or self._share_thread_log()
            outer = words[CALLER]  # a signal's handler may make a call in the middle of another
            try:
                caller = _getframe(1)
                word = known.get(id(caller.f_code))
                words[CALLER] = word | caller.f_lasti if word else locate(caller)
            except ValueError:  # no Python code has called it, as when it is an exit handler
                words[CALLER] = bits
            try:
                return method(*args, **kwargs)
            finally:
                words[CALLER] = outer

        return call

    def _as_one_call(self, op: str, original: Method) -> Method:
        """Wrap a collective of pickled objects, which mpi4py makes of several calls."""
        key_of = arguments.OBJECT_COLLECTIVES[op]
        begin, end = self._library.ddp_begin_pickled, self._library.ddp_end_pickled
        unknown = _forms(op, None)
        forms_for = functools.cache(functools.partial(_forms, op))

        def call(comm: MPI.Comm, /, *args: Any, **kwargs: Any) -> Any:
            try:
                forms = forms_for(key_of(0, *args, **kwargs))
            except Exception:  # mpi4py itself reports bad arguments
                forms = unknown
            if not begin(comm.handle, forms):
                return original(comm, *args, **kwargs)
            try:
                return original(comm, *args, **kwargs)
            except BaseException as error:
                self._library.ddp_fail_pickled(isinstance(error, MPI.Exception))
                raise
            finally:
                end()

        return call


def _forms(op: str, key: arguments.Key | None) -> bytes:
    """Pack a `struct pickled` for an ordinary communicator, and one for an intercommunicator."""
    may_pass_alone = bool(MAY_PASS_ALONE.fullmatch(op))
    spelled = (
        arguments.spell_out(op, each, pickled=True) if each else (UNKNOWN_ARGUMENTS, 0)
        for each in (key, arguments.NOTHING)
    )
    return b"".join(
        struct.pack("qq", digest, may_pass_alone) + describe(Kind.COLLECTIVE, op, arguments=text)
        for text, digest in spelled
    )
