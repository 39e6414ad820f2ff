"""Makes environments like a user's own: they have this one's packages, but nothing of ours."""

import os
import site
import venv
from pathlib import Path

from launching import BIN

_OURS = ("ddp", "mpi_ddp", "msgspec", "psutil", "py_spy", "__pycache__")
# The suites for other Pythons name the main environment's command here, so that the two differ.
DDP = Path(os.environ.get("TEST_DDP") or BIN / "ddp")


def environment_without_us(folder, without=(), keeping=()):
    """Return the Python of a new environment. The two lists name further packages by prefix."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    left_out = tuple({*_OURS, *without} - {*keeping})
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if not entry.name.startswith(left_out) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"
