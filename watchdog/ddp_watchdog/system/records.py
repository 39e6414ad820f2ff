"""Converts typed records to JSON and back. It needs msgspec, so a watched rank never imports it."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from ddp_watchdog.system.files import write_text

T = TypeVar("T")


def encode(record: object, indent: int | None = None) -> str:
    # The standard library writes the text, since it copes with undecodable file names.
    return json.dumps(msgspec.to_builtins(record, str_keys=True), indent=indent)


def decode(text: str, kind: type[T]) -> T:
    """Read a record of that type. Raises ValueError if the text is not one."""
    try:
        return msgspec.convert(json.loads(text), kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def write_json(path: Path, record: object, shared: bool = False) -> None:
    write_text(path, f"{encode(record, indent=1)}\n", shared)
