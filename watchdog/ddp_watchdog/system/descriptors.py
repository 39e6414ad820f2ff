"""What a process's open file, pipe or socket leads to. No file that may hang is touched."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePath

import psutil

from ddp_watchdog.model.gpu_kinds import GPU_KINDS
from ddp_watchdog.model.host_evidence import Wait
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.connections import internet_peer, local_peer
from ddp_watchdog.system.processes import Process

_GPU_DEVICES = tuple(kind.device_file for kind in GPU_KINDS.values())
_TERMINAL = re.compile(r"/dev/(pts/\d+|tty\w*|console)")
_LOCAL_FILE_SYSTEMS = re.compile(r"ext\d|xfs|btrfs|zfs|overlay|tmpfs|devtmpfs|rootfs|squashfs")
_MOST_NAMED = 3
_MOST_LINKS = 16


class OpenFiles:
    """Who has what open on this host. It is read once, and only if it is needed."""

    @functools.cached_property
    def _holders(self) -> dict[str, list[tuple[Process, int]]]:
        holders = defaultdict(list)
        for process in map(Process.of, psutil.pids()):
            for descriptor, target in process.descriptors().items():
                holders[target].append((process, descriptor))
        return holders

    def wait_on(
        self, process: Process, descriptor: int, reads: bool, is_pipe: bool = False
    ) -> Wait | None:
        """`is_pipe` tells a named pipe from a file."""
        targets = process.descriptors()
        target = targets.get(descriptor, "")
        if is_terminal(target):
            return Wait("input", f"its terminal ({target})") if reads else Wait("output", target)
        wait = self._wait_on(process, descriptor, target, is_pipe)
        # After stdin was closed, anything may get its number. That is seldom left open on exec.
        is_stdin = target == targets.get(0) and not _flags(process, 0) & os.O_CLOEXEC
        if reads and is_stdin and wait and wait.kind in ("pipe", "socket"):
            return Wait("input", f"stdin, {wait}", wait.pid)
        return wait

    def _wait_on(
        self, process: Process, descriptor: int, target: str, is_pipe: bool
    ) -> Wait | None:
        if target.startswith("socket:"):
            return self._socket(process, int(target[8:-1]))
        if target.startswith("pipe:") or (is_pipe and target):
            own = _access(process, descriptor)
            others = (p for p, d in self._holders[target] if _access(p, d) != own)
            name = "" if target.startswith("pipe:") else f"{target}; "
            return _held("pipe", f"{name}the other end is held by", others, process)
        if target.startswith(_GPU_DEVICES):
            return Wait("gpu", target)
        return Wait("file", file_text(process, target)) if target.startswith("/") else None

    def lock_on(self, process: Process, descriptor: int) -> Wait:
        path = process.descriptors().get(descriptor, "a file")
        holders = [p for p, d in self._holders[path] if "\nlock:" in p.read(f"fdinfo/{d}")]
        if not holders:  # another user's files are hidden, but not their locks
            inode = "".join(re.findall(r"\nino:\s*(\d+)", process.read(f"fdinfo/{descriptor}")))
            held = rf"^\d+: \w+ +\w+ +\w+ +(\d+) \w+:\w+:{inode} "
            pids = re.findall(held, Path("/proc/locks").read_text(), re.MULTILINE)
            holders = [Process.of(int(pid)) for pid in pids]
        return _held("lock", f"{path}, held by", holders, process)

    def _socket(self, process: Process, inode: int) -> Wait:
        if address := internet_peer(process, inode):
            return Wait("socket", address)
        name, peer = local_peer(inode)
        holders = (holder for holder, _ in self._holders[f"socket:[{peer}]"])
        if name and not peer:
            return Wait("socket", name)
        return _held("socket", f"{name or 'a local socket'}, served by", holders, process)


def _held(kind: str, words: str, holders: Iterable[Process], waiter: Process) -> Wait:
    found = list(dict.fromkeys(holders))
    others = [holder for holder in found if holder != waiter]
    if not others:
        who = f"itself (pid {waiter.pid})" if found else "a process of another host or user"
        return Wait(kind, f"{words} {who}")
    return Wait(kind, f"{words} {name_processes(others)}", others[0].pid)


def is_terminal(path: str) -> bool:
    return bool(_TERMINAL.fullmatch(path))


def name_processes(processes: list[Process]) -> str:
    names = [f"pid {process.pid} ({process.name})" for process in processes[:_MOST_NAMED]]
    more = len(processes) - _MOST_NAMED
    return ", ".join(names) + (f" and {more} more" if more > 0 else "")


def _access(process: Process, descriptor: int) -> int:
    return _flags(process, descriptor) & os.O_ACCMODE


def _flags(process: Process, descriptor: int) -> int:
    flags = re.findall(r"flags:\s*(\d+)", process.read(f"fdinfo/{descriptor}"))
    return int(flags[0], 8) if flags else -1


def file_text(process: Process, path: str) -> str:
    """As in `/data/7.npy on nfs4 (filer:/data)`."""
    mounts = _mounts(process)
    kind, source = _file_system(mounts, _resolved(process, mounts, path))
    text = f"{path} on {kind}" if kind else path
    return text if source in ("none", kind) else f"{text} ({source})"


def mapped_network_files(process: Process) -> list[str]:
    mounts = _mounts(process)
    paths = dict.fromkeys(mapped.path for mapped in process.mappings())
    data = (path for path in paths if path.startswith("/") and ".so" not in path)
    return [p for p in data if not _LOCAL_FILE_SYSTEMS.fullmatch(_file_system(mounts, p)[0])]


def _mounts(process: Process) -> dict[str, tuple[str, str]]:
    """The type and the source of what is mounted at each place."""
    rows = (line.split(" ") for line in process.read("mounts").splitlines())
    return {place.replace("\\040", " "): (kind, source) for source, place, kind, *_ in rows}


def _file_system(mounts: dict[str, tuple[str, str]], path: str | PurePath) -> tuple[str, str]:
    places = map(str, (PurePath(path), *PurePath(path).parents))
    return next((mounts[place] for place in places if place in mounts), ("", ""))


def _resolved(process: Process, mounts: dict[str, tuple[str, str]], path: str) -> PurePath:
    """Follows links only as far as the first file system that might not answer."""
    done, rest, links = PurePath("/"), list(PurePath(path).parts), 0
    while rest and links < _MOST_LINKS:
        done = PurePath(os.path.normpath(done / rest.pop(0)))
        if not _LOCAL_FILE_SYSTEMS.fullmatch(_file_system(mounts, done)[0]):
            break
        with ignoring(OSError):
            rest[:0] = PurePath(os.readlink(f"/proc/{process.pid}/root{done}")).parts
            done, links = done.parent, links + 1
    return done.joinpath(*rest)
