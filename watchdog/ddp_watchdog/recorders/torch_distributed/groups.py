"""Gives each process group a channel in the journal, under the same name on all members."""

import contextlib
import functools
import hashlib
import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ddp_watchdog.journal.writer import Channel, Journal
from ddp_watchdog.model.evidence import Kind
from ddp_watchdog.model.log import ignoring


class Group:
    """One backend of a process group. `members` maps its ranks to those of the world."""

    __slots__ = ("channel", "device", "history", "members", "on_nccl")

    def __init__(self, channel: Channel, members: Sequence[int], on_nccl: bool) -> None:
        self.channel = channel
        self.members = members
        self.on_nccl = on_nccl
        self.device = torch.device("cpu")  # the device of its latest call on NCCL
        self.history = 1  # a digest of its collectives so far; 0 once one was unknown


class Groups:
    """The process groups of one rank. Each is looked up at its first call, however it was made."""

    def __init__(self, journal: Journal, size: int, on_nccl: Callable[[], None]) -> None:
        self._journal = journal
        self._size = size
        self._on_nccl = on_nccl
        self._by_device: weakref.WeakKeyDictionary[Any, dict[str, Group | None]]
        self._by_device = weakref.WeakKeyDictionary()
        self._unclaimed: dict[str, Channel] = {}  # channels of groups that have made no call yet
        self._worlds = 0  # how many default groups there have been

    def begin_anew(self) -> None:
        """Note a new default group, after which torch reuses the names of earlier groups."""
        self._worlds += 1

    def find(self, process_group: dist.ProcessGroup, device: str) -> Group | None:
        """Return the group's backend for that type of device, or None unless it is Gloo or NCCL."""
        try:
            return self._by_device[process_group][device]
        except KeyError:
            known = self._by_device.setdefault(process_group, {})
            known[device] = None
            with ignoring(Exception):  # torch knows nothing of a group that was made by hand
                known[device] = self._adopt(process_group, device, known)
            return known[device]

    def _adopt(
        self, process_group: dist.ProcessGroup, device: str, known: dict[str, Group | None]
    ) -> Group | None:
        backends = dict(re.findall(r"(\w+):(\w+)", dist.get_backend_config(process_group)))
        if (backend := backends.get(device)) not in ("gloo", "nccl"):
            return None
        for other, group in known.items():
            if group and backends[other] == backend:
                return group
        members = dist.get_process_group_ranks(process_group)
        whole = process_group is c10d.GroupMember.WORLD
        name = self._name(process_group.group_name, [] if whole else members)
        if backend == "nccl":
            self._on_nccl()
            if "gloo" in backends.values():  # each backend orders its calls separately
                name += " (NCCL)"
        channel = self._unclaimed.pop(name, None) or self._open(name, members)
        weakref.finalize(process_group, self._journal.close_channel, channel).atexit = False
        return Group(channel, members, backend == "nccl")

    def _name(self, torchs_name: str, members: Sequence[int]) -> str:
        if not members:
            return f"default group {self._worlds}" if self._worlds > 1 else "default group"
        facts = repr((self._worlds, torchs_name, sorted(members))).encode()
        return f"group {torchs_name[:6]}-{hashlib.blake2b(facts, digest_size=4).hexdigest()}"

    def _open(self, name: str, members: Sequence[int]) -> Channel:
        return self._journal.open_channel(name, None if len(members) == self._size else members)

    @contextlib.contextmanager
    def creating(self, torchs_name: str, members: Sequence[int]) -> Iterator[None]:
        """Journal a group's creation as its first call, since Gloo waits there for every member."""
        name = self._name(torchs_name, members)
        channel = self._unclaimed[name] = self._open(name, members)
        with self._journal.collective(channel, "new_group", Kind.COLLECTIVE):
            yield


def watch_creation(current: Callable[[], Groups | None]) -> None:
    """Patch torch so that the creation of each Gloo or NCCL group is journalled."""
    original: Callable[..., Any] = c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with ignoring(Exception):
                given = signature.bind(*args, **kwargs).arguments
                members = given["global_ranks_in_group"]
                backend = str(given["backend"])
                ours = "gloo" in backend or "nccl" in backend or backend == "undefined"
                if ours and members and dist.get_rank() in members and (groups := current()):
                    stack.enter_context(groups.creating(given["group_name"], members))
            return original(*args, **kwargs)

    c10d._new_process_group_helper = create
