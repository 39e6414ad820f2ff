"""Opens `preparation.json` of any format as today's."""

import json
from pathlib import Path
from typing import Any

from ddp_watchdog.model.errors import UsageError

FORMAT = 2
RECIPE_NAME = "preparation.json"


def upgraded_text(path: Path) -> str:
    stored: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if stored["format"] > FORMAT:
        raise UsageError(f"{path} was written by a later mpi-ddp.\nUpgrade mpi-ddp.")
    if stored["format"] == 1:
        # Its weights have learnt from data as that format read it, so new data is read alike.
        stored["reading"]["as_format_1"] = stored["reading"]["kind"] in ("table", "images")
    return json.dumps(stored)
