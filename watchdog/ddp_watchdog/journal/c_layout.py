"""Writes the journal's layout as a C header, for the compiled writers."""

import json
import re
import struct

from ddp_watchdog.journal import layout as at
from ddp_watchdog.model.evidence import ANY, NO_LIMIT, WHILE_EXITING, Kind

_TYPES = {"q": "int64_t", "d": "double", "i": "int32_t", "B": "uint8_t", "s": "char"}


def c_header() -> str:
    numbers = {name: value for name, value in vars(at).items() if isinstance(value, int)}
    numbers |= {f"ROLE_{role.name}": role for role in at.Role}
    numbers |= {f"KIND_{kind.name}": kind for kind in Kind}
    numbers |= {"ANY": ANY, "NO_LIMIT": NO_LIMIT, "WHILE_EXITING": WHILE_EXITING}
    record = "number started ended seq history channel peer tag site instruction description again"
    lines = [
        "#include <stdint.h>",
        *(f"#define {name} ({int(value)}L)" for name, value in numbers.items()),
        f"#define METHOD_NAMES {', '.join(json.dumps(name or '') for name in at.METHOD_NAMES)}",
        _struct("channel", at.CHANNEL, "entered completed trusted_until group timeout_ms name"),
        _struct("description", at.DESCRIPTION, "kind step bytes op label arguments"),
        _struct("record", at.RECORD, record),
    ]
    return "\n".join(lines) + "\n"


def _struct(name: str, layout: struct.Struct, fields: str) -> str:
    """Declare a C structure with that layout. `fields` has its names, separated by spaces."""
    codes = re.findall(r"(\d*)([a-zA-Z])", layout.format)
    members = " ".join(
        f"{_TYPES[code]} {field}{f'[{length}]' if length else ''};"
        for field, (length, code) in zip(fields.split(), codes, strict=True)
    )
    # A structure that begins with a word is aligned by itself.
    packing = "" if codes[0][1] == "q" else "__attribute__((packed)) "
    return (
        f"struct {packing}{name} {{ {members} }};\n"
        f'_Static_assert(sizeof(struct {name}) == {layout.size}, "the size of a {name}");'
    )
