"""A live rank notes what it imports, and tells the standby that would take its place."""

import contextlib
import json
import os
import socket
import sys
import threading
from typing import Any, NamedTuple

from ddp_watchdog.launch.settings import RESTARTS
from ddp_watchdog.peers.helper_link import HELPER, address_of, is_ours

Changes = dict[str, str | None]  # to the environment; None for a variable that is removed


class Import(NamedTuple):
    """A module that the live rank has loaded."""

    name: str
    file: str  # empty for one that is built in, or only a namespace
    changes: Changes  # what its environment had become by then
    plain: bool = True  # torch still had its default dtype, which a library's constants would take


def changes_since(before: dict[str, str]) -> Changes:
    now = dict(os.environ)
    return {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}


def _address(attempt: int) -> str:
    return address_of(f"{os.environ[HELPER]}-{attempt}-{os.environ['RANK']}")


class ImportLog:
    """An import finder that only logs each module's name and environment, before it runs."""

    def __init__(self) -> None:
        self._at_start = dict(os.environ)
        self._attempt = int(os.environ[RESTARTS])
        self._by_name: dict[str, tuple[Changes, bool]] = {}  # in the order of the imports
        self._changes: Changes = {}
        self._variables: object = None
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any) -> None:
        # Decoding every variable for each of torch's modules would delay the start.
        if (variables := getattr(os.environ, "_data", os.environ)) != self._variables:
            self._variables = dict(variables)
            self._changes = changes_since(self._at_start)
        if name not in sys.modules:  # a program may ask whether one exists, and import it later
            self._by_name.pop(name, None)
            self._by_name[name] = self._changes, _has_default_dtype()

    def serve(self) -> None:
        """Send the log, once, to the standby rank that has this rank's number."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(_address(self._attempt))
        listener.listen()
        threading.Thread(target=self._answer, args=[listener], name="ddp-log", daemon=True).start()

    def _answer(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError), listener, listener.accept()[0] as connection:
            if is_ours(connection):
                connection.sendall(json.dumps(self._loaded()).encode() + b"\n")

    def _loaded(self) -> list[Import]:
        modules = dict(sys.modules)
        return [
            Import(name, _file_of(modules[name]), *then)
            for name, then in dict(self._by_name).items()
            if modules.get(name) is not None
        ]


def _has_default_dtype() -> bool:
    torch = sys.modules.get("torch")
    # Until this late function exists, torch is still loading, and the program cannot have used it.
    is_loaded = torch is not None and "compile" in vars(torch)
    return not (torch and is_loaded) or torch.get_default_dtype() is torch.float32


def _file_of(module: object) -> str:
    """Return a module's file. It avoids attribute lookup, which would make a lazy module load."""
    with contextlib.suppress(AttributeError):
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    return ""


def ask_the_live_rank() -> list[Import]:
    """Fetch the imports of the live rank with this number, or none if it has gone."""
    with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect(_address(int(os.environ[RESTARTS]) - 1))
        if is_ours(connection):
            with connection.makefile() as answer:
                return [Import(*each) for each in json.loads(answer.readline())]
    return []
