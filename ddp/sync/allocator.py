"""Keeps glibc from returning gradient memory to the kernel after every step.

Each backward allocates the gradients afresh, and we free them once they are in their buckets.
By default glibc then unmaps that memory, and the next step pays a page fault for every 4 KiB.
"""

import ctypes
import os

# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 32 << 20  # the most that glibc accepts, or would reach by itself
_KEPT_BYTES = 256 << 20
_USER_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def release_freed_memory() -> None:
    """Return freed memory to the kernel, after a large move that will not be repeated."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name in os.environ for name in _USER_SETTINGS):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
