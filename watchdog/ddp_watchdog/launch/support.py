"""Tells whether a job's own torch or mpi4py is too old for the recorders to take hold of."""

import re
from pathlib import Path

from ddp_watchdog.model.log import ignoring

# For each package: the oldest version that is recorded, and the file that states its version.
_OLDEST = {"torch": ((2, 6), "version.py"), "mpi4py": ((4, 0), "__init__.py")}


def why_too_old(package: Path) -> str:
    """Return a sentence if the package in that folder is too old, and "" if it is not."""
    oldest, file = _OLDEST[package.name]
    with ignoring(OSError):
        found = re.search(r"__version__ = .(\d+)\.(\d+)", (package / file).read_text())
        if found and (int(found[1]), int(found[2])) < oldest:
            needed = ".".join(map(str, oldest))
            return f"It has {package.name} {found[1]}.{found[2]}, and journals need {needed}."
    return ""
