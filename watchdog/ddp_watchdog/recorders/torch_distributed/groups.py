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
from ddp_watchdog.model.evidence import BATCHED, Kind
from ddp_watchdog.model.gpu_kinds import GPU_LIBRARIES
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.recorders.torch_distributed.gloo_threads import keep_backend_beyond
from ddp_watchdog.recorders.torch_distributed.gpu_calls import GpuBackend

_LIBRARIES = {name.lower(): name for name in ("Gloo", *GPU_LIBRARIES)}  # by torch's names


def libraries_in(backend: str) -> list[str]:
    """List the libraries that we watch in a `backend` of torch's, such as "cpu:gloo,cuda:nccl"."""
    if backend == "undefined":  # torch chooses by the device of each call
        return list(_LIBRARIES.values())
    return [library for name, library in _LIBRARIES.items() if name in backend]


class Group:
    """One backend of a process group. `members` maps its ranks to those of the world."""

    __slots__ = ("batch", "channel", "gpu", "history", "is_connected", "members")

    def __init__(self, channel: Channel, members: Sequence[int], gpu: GpuBackend | None) -> None:
        self.channel = channel
        self.members = members
        self.gpu = gpu  # None for Gloo
        self.history = 1  # a digest of its collectives so far; 0 once one was unknown
        self.batch: list[Any] | None = None  # the calls of the coalescing block that is open
        self.is_connected = False  # whether it has a communicator of all its members


class Groups:
    """The process groups of one rank. Each is looked up at its first call, however it was made."""

    def __init__(
        self, journal: Journal, size: int, on_gpu: Callable[[str, torch.device], None]
    ) -> None:
        """`on_gpu` is told the library and the device of each new group on a GPU."""
        self._journal = journal
        self._size = size
        self._on_gpu = on_gpu
        self._by_device: weakref.WeakKeyDictionary[Any, dict[str, Group | None]]
        self._by_device = weakref.WeakKeyDictionary()
        self._unclaimed: dict[str, Channel] = {}  # channels of groups that have made no call yet
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._splits: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()
        self._worlds = 0  # how many default groups there have been

    def begin_anew(self) -> None:
        """Note a new default group, after which torch reuses the names of earlier groups."""
        self._worlds += 1

    def find(self, process_group: dist.ProcessGroup, device: str) -> Group | None:
        """Return the group's backend for that type of device, or None if it is not watched."""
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
        if not (library := _LIBRARIES.get(backend := backends.get(device, ""))):
            return None
        for other, group in known.items():
            if group and backends[other] == backend:
                return group
        members = dist.get_process_group_ranks(process_group)
        name = self._name_of(process_group)
        on_gpu = None
        if library in GPU_LIBRARIES:
            self._on_gpu(library, torch.device(device))
            weak: Any = weakref.ref(process_group)
            on_gpu = GpuBackend(torch.device(device), lambda its: weak()._get_backend(its))
            if "gloo" in backends.values():  # each backend orders its calls separately
                name += f" ({library})"
        channel = self._unclaimed.pop(name, None) or self._open(name, members)
        self._close_with(process_group, channel)
        keep_backend_beyond(process_group, process_group)
        group = Group(channel, members, on_gpu)
        group.is_connected = process_group.bound_device_id is not None
        return group

    def _close_with(self, process_group: dist.ProcessGroup, channel: Channel) -> None:
        weakref.finalize(process_group, self._journal.close_channel, channel).atexit = False

    def _name_of(self, process_group: dist.ProcessGroup) -> str:
        whole = process_group is c10d.GroupMember.WORLD
        members = [] if whole else dist.get_process_group_ranks(process_group)
        return self._name(self._names.get(process_group, process_group.group_name), members)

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

    @contextlib.contextmanager
    def connecting(self, group: Group) -> Iterator[None]:
        """Journal the wait for every member, in a batch that is the first use of a lazy group."""
        channel = self._journal.open_channel(f"new {group.channel.name}", group.channel)
        try:
            with self._journal.collective(channel, "connect", Kind.COLLECTIVE, label=BATCHED):
                yield
        finally:
            self._journal.close_channel(channel)

    @contextlib.contextmanager
    def splitting(self, parent: dist.ProcessGroup) -> Iterator[Callable[[Any], None]]:
        """Journal a split of NCCL's communicator, which waits for every rank of `parent`.

        Splits have a channel of their own, since they need not be in order with other calls. Give
        the new group to the yielded function if torch's name for it may differ between its members.
        """
        if parent.bound_device_id:
            self.find(parent, parent.bound_device_id.type)  # so the job is known to be on GPUs
        if parent not in self._splits:
            members = dist.get_process_group_ranks(parent)
            self._splits[parent] = self._open(f"splits of {self._name_of(parent)}", members)
            self._close_with(parent, self._splits[parent])
        channel = self._splits[parent]

        def rename(group: Any) -> None:
            self._names[group] = f"split {channel.entered} {channel.name}"

        with self._journal.collective(channel, "new_group", Kind.COLLECTIVE):
            yield rename


def watch_creation(current: Callable[[], Groups | None]) -> None:
    """Patch torch so that the creation of each group that we watch is journalled."""
    original: Callable[..., Any] = c10d._new_process_group_helper
    signature = inspect.signature(original)

    @functools.wraps(original)
    def create(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with ignoring(Exception):
                given = signature.bind(*args, **kwargs).arguments
                members = given["global_ranks_in_group"]
                backend = str(given["backend"])
                if members and (groups := current()):
                    is_member = dist.get_rank() in members
                    if _splits_the_world(backend, is_member):
                        stack.enter_context(groups.splitting(c10d._get_default_group()))
                    elif is_member and libraries_in(backend):
                        stack.enter_context(groups.creating(given["group_name"], members))
            return original(*args, **kwargs)

    c10d._new_process_group_helper = create


def _splits_the_world(backend: str, is_member: bool) -> bool:
    """Whether this rank's `new_group` splits the default group, as it does after a `device_id`."""
    world = c10d._get_default_group()
    source = world.bound_device_id and c10d._get_split_source(world)
    return bool(source) and (not is_member or "NCCL" in libraries_in(backend))
