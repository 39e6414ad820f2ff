"""Reads the little that we need from a 64-bit program or library."""

import mmap
import struct
from collections.abc import Iterator
from typing import Any

_SECTION, _SYMBOL, _DYNAMIC = map(struct.Struct, ("=IIQQQQIIQQ", "=IBBHQQ", "=qQ"))
_SYMBOL_TABLES, _DYNAMIC_TABLE = (2, 11), 6
_FUNCTION, _NEEDED = 2, 1


def function_at(path: str, address: int) -> str | None:
    """The symbol that covers this address in the file. A stripped file has few."""
    for (name, info, _, _, start, size), names in _rows(path, _SYMBOL_TABLES, _SYMBOL):
        if info & 0xF == _FUNCTION and start <= address < start + size:
            return _text(names, name)
    return None


def needed_libraries(path: str) -> list[str]:
    rows = _rows(path, (_DYNAMIC_TABLE,), _DYNAMIC)
    return [_text(names, value) for (tag, value), names in rows if tag == _NEEDED]


def _rows(path: str, kinds: tuple[int, ...], row: struct.Struct) -> Iterator[tuple[Any, bytes]]:
    """The rows of the tables of those kinds, each with its table's names."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        if data[:5] != b"\x7fELF\x02":
            return
        start, count = struct.unpack_from("=Q12xH", data, 0x28)
        sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))
        for _, kind, _, _, offset, size, link, *_ in sections:
            if kind in kinds:
                names_at, names_size = sections[link][4:6]
                names = data[names_at : names_at + names_size]
                for values in row.iter_unpack(data[offset : offset + size]):
                    yield values, names


def _text(names: bytes, start: int) -> str:
    return names[start : names.index(0, start)].decode(errors="replace")
