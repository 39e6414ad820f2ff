"""The digests in a journal. The compiled recorder computes the same ones."""

from ddp_watchdog.model.evidence import TYPES_UNKNOWN

_BELOW_FLAG = TYPES_UNKNOWN - 1


def digest(text: str) -> int:
    """Hash the text with FNV-1a, folded to 40 bits."""
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return (value ^ value >> 24) & 0xFFFFFFFFFF


def call_digest(apart_from_type: str, type_name: str, raw: bool) -> int:
    """Hash one call: its type into the upper half of a word, and the rest into the lower half.

    The lower halves of two histories can then be compared even where one rank sent `raw` bytes.
    """
    upper = digest(type_name) & 0x3FFFFFFF
    lower = digest(apart_from_type) & 0xFFFFFFFF
    flag = TYPES_UNKNOWN if raw else 0
    return flag | upper << 32 | lower | 1


def extend_history(history: int, call: int) -> int:
    """Add a call's digest to a history. If either is 0, which means unknown, so is the result."""
    if not (history and call):
        return 0
    return (history * 1000003 + call) & _BELOW_FLAG | (history | call) & TYPES_UNKNOWN
