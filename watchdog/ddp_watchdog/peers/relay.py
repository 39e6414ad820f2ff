"""The `Mailbox` of hosts that share no folder: their helpers reach the launching host's."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import call_helper
from ddp_watchdog.peers.job_folder import JobFolder
from ddp_watchdog.peers.mailbox import Mailbox
from ddp_watchdog.system.records import decode, encode

T = TypeVar("T")

RELAY = "DDP_RELAY"  # set once the helpers have found that the hosts share no run folder


def open_mailbox(path: Path, shared: bool = False) -> Mailbox:
    return Relay(path, shared) if RELAY in os.environ else JobFolder(path, shared)


def call_launching_host(*request: object) -> Any:
    """None without a relay, or without an answer."""
    with ignoring(OSError, ValueError):
        return call_helper("relay", *request) if RELAY in os.environ else None
    return None


class Relay:
    """Each method is carried out on the `JobFolder` at that path on the launching host."""

    lag_s = 0.0

    def __init__(self, path: Path, shared: bool) -> None:
        self._folder = str(path), shared

    def _call(self, method: str, *arguments: str) -> Any:
        return call_launching_host("mailbox", *self._folder, method, *arguments)

    def write(self, topic: str, name: str, record: object) -> bool:
        return bool(self._call("write", topic, name, encode(record)))

    def claim(self, topic: str, name: str, record: object = None) -> bool | None:
        claimed: bool | None = self._call("claim", topic, name, encode(record))
        return claimed

    def names(self, topic: str) -> list[str]:
        return self._call("names", topic) or []

    def read(self, topic: str, name: str, kind: type[T]) -> T | None:
        with ignoring(ValueError):
            return decode(encode(self._call("read", topic, name)), kind)
        return None

    def delete(self, topic: str, name: str) -> None:
        self._call("delete", topic, name)

    def remove(self) -> None:
        self._call("remove")


def serve_mailbox(path: str, shared: bool, method: str, *arguments: str) -> Any:
    """The launching host's side of a `Relay`."""
    folder, place = JobFolder(Path(path), shared), arguments[:2]
    if method == "read":
        return folder.read(place[0], place[1], object)
    return getattr(folder, method)(*place, *map(json.loads, arguments[2:]))
