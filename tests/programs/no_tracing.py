"""Runs a command that may not trace or read other processes, as in a container's seccomp filter."""

import ctypes
import errno
import os
import platform
import struct
import sys

# ptrace and process_vm_readv
FORBIDDEN = {"x86_64": (101, 310), "aarch64": (117, 270)}[platform.machine()]
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x00050000 | errno.EPERM
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2

steps = [
    (LOAD_NUMBER, 0, 0, 0),
    (JUMP_IF_EQUAL, 2, 0, FORBIDDEN[0]),
    (JUMP_IF_EQUAL, 1, 0, FORBIDDEN[1]),
    (RETURN, 0, 0, ALLOW),
    (RETURN, 0, 0, FAIL),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
program = struct.pack("HP", len(steps), ctypes.addressof(code))
libc = ctypes.CDLL(None)
assert libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == libc.prctl(SET_SECCOMP, FILTER, program) == 0
os.execv(sys.argv[1], sys.argv[1:])
