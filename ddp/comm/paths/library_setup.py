"""Starts NCCL or Gloo among a group's ranks under a deadline, and tests it with an allreduce.

The libraries find their peers through a key-value store. Ours opens no port: MPI carries its keys.
"""

import base64
import os
import queue
import socket
import threading
import time
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from ddp.comm.core.group import Group
from ddp.comm.paths.library_path import LibraryPath
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.model.route import Route
from ddp_watchdog.recorders.torch_distributed import gpu

DEADLINE_S = 120.0  # NCCL can take a minute on a large cluster
_NEVER = timedelta(days=365)  # the watchdog decides what has hung, and can say why
_PROOF_COUNT = 1 << 18
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


class Unavailable(Exception):
    """The library cannot be used. Every rank of the group raises this, with the same reason."""


class _RankStore(Store):
    """One rank's copy of the store. `_carry_keys` passes on what is set in it to the others."""

    def __init__(self) -> None:
        super().__init__()
        self.inner: Any = HashStore()
        self.news: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()

    def set(self, key: str, value: Any) -> None:
        self.inner.set(key, value)
        self.news.put((key, base64.b64encode(value).decode()))

    def get(self, key: str) -> Any:
        return self.inner.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self.inner.wait(keys, timedelta(seconds=2 * DEADLINE_S))

    def check(self, keys: list[str]) -> bool:
        return bool(self.inner.check(keys))

    def clone(self) -> "_RankStore":
        return self


_stores: list[_RankStore] = []  # torch keeps only their C++ halves alive


def variables_for(route: Route) -> dict[str, str]:
    """Return the variables that point both libraries at the network that MPI uses."""
    if route.hosts == 1:
        return {"GLOO_SOCKET_IFNAME": "lo"}
    if route.transport == "ib" and route.devices:
        return {"NCCL_IB_HCA": f"={','.join(route.devices)}"}
    if route.transport == "tcp" and route.devices:
        name = route.devices[0]
        return {
            "GLOO_SOCKET_IFNAME": name,
            "NCCL_SOCKET_IFNAME": f"={name}",
            "NCCL_IB_DISABLE": "1",
        }
    return {}


def start_library(group: Group, name: str, device: torch.device, may_share: bool) -> LibraryPath:
    """Start "NCCL", "XCCL" or "Gloo" on all ranks, inside a call, or raise Unavailable on all.

    With `may_share`, ranks that have the same GPU are not refused here, and NCCL decides.
    """
    if name != "Gloo":
        _require_gpus(group, name, device, may_share)
    for variable, value in variables_for(group.job.watchdog.identity.route).items():
        os.environ.setdefault(variable, value)
    store = _RankStore()
    _stores.append(store)
    backends: list[Any] = []
    started = Future[LibraryPath]()

    def start() -> None:
        try:
            backends.append(_backend(name, store, group, device))
            started.set_result(_proved(LibraryPath(name, backends[0], device)))
        except Exception as error:
            started.set_exception(error)

    # On a thread, so that we can carry its keys meanwhile, and give up if it never returns.
    threading.Thread(target=start, name="ddp-library", daemon=True).start()
    try:
        _carry_keys(group, store, started)
    except Unavailable:
        for backend in backends:  # or a kernel might wait for the other ranks for ever
            threading.Thread(target=_abort, args=[backend], name="ddp-abort", daemon=True).start()
        raise
    return started.result()


def _require_gpus(group: Group, name: str, device: torch.device, may_share: bool) -> None:
    """Raise on every rank unless each has NCCL and a GPU, which must be its own or `may_share`."""
    own_problem = own_gpu = ""
    if not gpu.kind_of(device):
        own_problem = "it has no GPU"
    elif not dist.is_backend_available(name.lower()):
        own_problem = "its torch was built without it"
    else:
        own_gpu = f"{socket.gethostname()} {gpu.identity(device)}"
    everyones = group.allgather_json([own_problem, own_gpu])
    owners: dict[str, int] = {}
    for rank, (problem, its_gpu) in zip(group.members, everyones, strict=True):
        if problem:
            raise Unavailable(f"on rank {rank}, {problem}")
        if owners.setdefault(its_gpu, rank) != rank and not may_share:
            raise Unavailable(f"ranks {owners[its_gpu]} and {rank} share a GPU")


def _backend(name: str, store: _RankStore, group: Group, device: torch.device) -> Any:
    if name == "Gloo":
        return dist.ProcessGroupGloo(store, group.rank, group.size, _NEVER)
    gpu.use(device)
    library: Any = getattr(dist, f"ProcessGroup{name}")
    options = library.Options()
    options._timeout = _NEVER
    options.global_ranks_in_group = list(group.members)
    options.group_name = f"ddp {group.name}"
    # By default torch aborts the peers of a dead rank, which would then look like the cause.
    set_by_user = _ERROR_HANDLING in os.environ
    os.environ.setdefault(_ERROR_HANDLING, "0")
    try:
        return library(store, group.rank, group.size, options)
    finally:
        if not set_by_user:  # the program's own groups keep torch's default
            os.environ.pop(_ERROR_HANDLING, None)


def _proved(path: LibraryPath) -> LibraryPath:
    """Return the path, once an allreduce with a known sum has come out right."""
    own_stream = gpu.new_stream(path.device) if gpu.kind_of(path.device) else None
    with gpu.on_stream(path.device, own_stream):  # the program's own may be busy
        values = torch.full([_PROOF_COUNT], path.rank + 1, device=path.device)
        path.allreduce(values, "sum")
        if not values.eq(path.size * (path.size + 1) // 2).all():
            raise RuntimeError("an allreduce gave a wrong sum")
    return path


def _carry_keys(group: Group, store: _RankStore, started: "Future[LibraryPath]") -> None:
    """Exchange the stores' new keys until the library has started on all ranks or failed on one."""
    deadline = time.monotonic() + DEADLINE_S
    while True:
        done = bool(wait([started], 0.005).done)
        problem = "" if done or time.monotonic() < deadline else f"no answer in {DEADLINE_S:g} s"
        if done and (error := started.exception()):
            problem = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        news = [store.news.get() for _ in range(store.news.qsize())]
        reports = group.allgather_json([done, problem, news])
        for rank, (_, problem, news) in zip(group.members, reports, strict=True):
            if problem:
                raise Unavailable(f"on rank {rank}, {problem}")
            for key, value in news:
                store.inner.set(key, base64.b64decode(value))
        if all(done for done, _, _ in reports):
            return


def _abort(backend: Any) -> None:
    with ignoring(Exception):
        backend.abort()
