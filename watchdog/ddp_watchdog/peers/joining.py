"""How hosts that no common launcher has named find the job's folder, as under torchrun.

All that they share is the address of their store, and a later job may use the same. So each host
asks under a random name, and rank 0's host answers while its ranks run. Nothing that an earlier job
left can then pass for an answer.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path

from ddp_watchdog.journal.folder import Identity, Joined
from ddp_watchdog.peers.mailbox import Mailbox

_ANSWER = ".answer"


@dataclass(frozen=True)
class _Request:
    """A host's lowest rank, and the store's host as it was given there."""

    rank: int
    address: str


class Joining:
    """One host's side. Call `step` again and again, and then `leave`."""

    def __init__(self, mailbox: Mailbox, own_names: frozenset[str]) -> None:
        """`own_names` are the names and addresses by which others may know this host."""
        self._mailbox, self._own_names = mailbox, own_names
        self._name = uuid.uuid4().hex
        self._topic = ""
        self._admitted: dict[int, str] = {}

    def step(self, settings: Identity) -> Joined | None:
        """Returns what this host is to take over from rank 0's, once that has answered."""
        address, _, port = settings.route.store.rpartition(":")
        if not port.isdecimal():
            address, port = settings.route.store, "file"
        self._topic = f"{port}-{settings.size}"
        names = self._mailbox.names(self._topic)
        if settings.rank == 0:
            self._answer(settings, address, names)
        elif self._name + _ANSWER in names:
            return self._mailbox.read(self._topic, self._name + _ANSWER, Joined)
        elif self._name not in names:
            self._mailbox.write(self._topic, self._name, _Request(settings.rank, address))
        return None

    def _answer(self, settings: Identity, address: str, names: list[str]) -> None:
        for name in names:
            if name.endswith(_ANSWER) or name + _ANSWER in names:
                continue
            request = self._mailbox.read(self._topic, name, _Request)
            if not request or not ({address, *self._own_names} & _spellings(request.address)):
                continue
            # The same rank under another name has been started again, and so will we be.
            if self._admitted.setdefault(request.rank, name) == name:
                answer = Joined(settings.attempt, Path(settings.run_dir).name)
                self._mailbox.write(self._topic, name + _ANSWER, answer)

    def leave(self) -> None:
        for name in (self._name, self._name + _ANSWER):
            self._mailbox.delete(self._topic, name)
        if not any(map(self._mailbox.names, self._mailbox.names(""))):
            self._mailbox.remove()


def _spellings(address: str) -> set[str]:
    """With and without its domain."""
    return {address, address.partition(".")[0]} if address[:1].isalpha() else {address}
