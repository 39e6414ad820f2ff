"""Names the addresses that a compiled rank has recorded. It needs the files, but no process."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import time

from ddp_watchdog.model.evidence import Frame, Stack
from ddp_watchdog.model.log import ignoring, probe
from ddp_watchdog.system import elf
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.unwinder import NativeFrame, bare_name, has_users_lines, program_stack

_BUDGET_S = 6.0  # for all lines together: the report must not wait for a huge library's
_spent_s: list[float] = []
_PLACE = re.compile(r"(?P<file>[^?].*?):(?P<line>[1-9]\d*)(:\d+| \(.*)?")


def is_address(frame: Frame) -> bool:
    """Its file is then a program or a library, and its function an address in that file."""
    return not frame.line and frame.function.startswith("0x")


@functools.lru_cache(maxsize=1024)
def named(stack: Stack) -> Stack:
    """Functions come from the symbol table, and lines from addr2line if the host has it."""
    if not (stack and all(map(is_address, stack))):
        return stack
    frames = [found for frame in stack for found in _frames_at(frame.file, frame.function)]
    return program_stack(frames, Process.of(os.getpid()))


@functools.cache
def _frames_at(module: str, address: str) -> list[NativeFrame]:
    """Several where functions were inlined, the innermost first."""
    with ignoring(OSError, ValueError, subprocess.TimeoutExpired):
        if has_users_lines(module) and (frames := _with_lines(module, address)):
            return frames
    symbol = probe(lambda: elf.function_at(module, int(address, 16)), None) or address
    return [NativeFrame(bare_name(probe(lambda: _demangled(symbol), symbol)), module)]


def _with_lines(module: str, address: str) -> list[NativeFrame]:
    program = shutil.which("addr2line") or shutil.which("eu-addr2line")
    if not program or sum(_spent_s) >= _BUDGET_S:
        return []
    variables = {name: value for name, value in os.environ.items() if name != "DEBUGINFOD_URLS"}
    command = [program, "-f", "-i", "-C", "-e", module, address]
    started, left_s = time.monotonic(), _BUDGET_S - sum(_spent_s)
    try:
        done = subprocess.run(command, capture_output=True, timeout=left_s, env=variables)
    finally:
        _spent_s.append(time.monotonic() - started)
    lines = done.stdout.decode(errors="replace").splitlines()
    return [
        NativeFrame(
            bare_name(function.split(" inlined at ")[0]), module, at["file"], int(at["line"])
        )
        for function, place in zip(lines[::2], lines[1::2], strict=False)
        if (at := _PLACE.fullmatch(place))
    ]


def _demangled(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol.partition(".")[0]  # the compiler's own suffixes, as in main.cold
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    return bytes(demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()
