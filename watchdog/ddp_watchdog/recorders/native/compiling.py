"""Runs a C compiler, and keeps what it builds in the user's cache."""

import fcntl
import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ddp_watchdog.model.log import ignoring

DEADLINE_S = 120
OPTIONS = ["-std=gnu11", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-pthread"]
CACHE_ADVICE = "Set XDG_CACHE_HOME to a folder that every host sees, with no space or colon in it."


class NotBuilt(Exception):
    """A library could not be built. The message says why, and what to do."""


def cache_folder(name: str, facts: Sequence[str]) -> Path:
    """Return the cache folder for a build. `facts` must hold everything that it depends on."""
    facts = [*facts, os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION") or ""]
    key = hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    return cache / "mpi-ddp" / f"{name}-{key}"


def build_once(folder: Path, names: Sequence[str], build: Callable[[Path], None]) -> None:
    """Make sure that `folder` has the named files.

    If it lacks them, `build` makes them in a temporary folder, from which they are moved in.
    """
    try:
        if (folder / names[-1]).exists():
            return
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock, tempfile.TemporaryDirectory(dir=folder) as aside:
            # The lock only saves work: without it, each launch builds its own, equal files.
            with ignoring(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / names[-1]).exists():
                build(Path(aside))
                for name in names:
                    os.replace(Path(aside, name), folder / name)
    except OSError as error:
        raise NotBuilt(f"cannot write to {folder} ({error.strerror}). {CACHE_ADVICE}") from None


def run_compiler(command: list[str], advice: str, text: str = "") -> str:
    """Run the command on `text`, and return its output. A failure's message ends with `advice`."""
    try:
        done = subprocess.run(
            command,
            input=text,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DEADLINE_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotBuilt(f"{command[0]} did not run ({error}). {advice}") from None
    if done.returncode:
        lines = [line.strip() for line in done.stderr.splitlines() if re.search(r"\w", line)]
        complaint = next((line for line in lines if "error" in line), " ".join(lines[:2]))
        raise NotBuilt(f"{command[0]} failed ({complaint or 'with no message'}). {advice}")
    return done.stdout
