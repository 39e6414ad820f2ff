"""The digests in a journal. The compiled recorder computes the same ones."""

from ddp_watchdog.model.evidence import TYPES_UNKNOWN

_BELOW_FLAG = TYPES_UNKNOWN - 1


def digest(text: str) -> int:
    """FNV-1a, folded to 40 bits."""
    value = 0xCBF29CE484222325
    for byte in text.encode():
        value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return (value ^ value >> 24) & 0xFFFFFFFFFF


def call_digest(apart_from_type: str, type_name: str, raw: bool) -> int:
    """The type is in the upper half, so the lower half of a history does not depend on types."""
    upper, lower = digest(type_name) & 0x3FFFFFFF, digest(apart_from_type) & 0xFFFFFFFF
    return TYPES_UNKNOWN * raw | upper << 32 | lower | 1


def extend_history(history: int, call: int) -> int:
    """Zero stands for unknown, in both."""
    if not (history and call):
        return 0
    return (history * 1000003 + call) & _BELOW_FLAG | (history | call) & TYPES_UNKNOWN
