"""Upgrades a `preparation.json` of any earlier format to the current one."""

import json
from pathlib import Path
from typing import Any

from ddp_watchdog.model.errors import UsageError

FORMAT = 2
RECIPE_NAME = "preparation.json"


def upgraded_text(path: Path) -> str:
    """Return the file's JSON, with the fields that the current format has."""
    stored: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if stored["format"] > FORMAT:
        raise UsageError(f"{path} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
    if stored["format"] == 1:
        # The weights were trained on data as format 1 read it, so new data is read that way too.
        stored["reading"]["as_format_1"] = stored["reading"]["kind"] in ("table", "images")
    return json.dumps(stored)
