"""Wraps the start, the splits and the end of the default group, in a process under `ddp watch`.

Every process that imports torch runs this, so the rest is imported only once one proves a rank.
"""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ddp_watchdog.recorders.torch_distributed.restarts import separate_attempts

_PACKAGE = "ddp_watchdog.recorders.torch_distributed"


def on_import(c10d: ModuleType) -> None:
    c10d.init_process_group = _watch_init(c10d.init_process_group)  # type: ignore[attr-defined]
    c10d.destroy_process_group = _watch_destroy(c10d)  # type: ignore[attr-defined]
    if hasattr(c10d, "split_group"):
        c10d.split_group = _watch_split(c10d)  # type: ignore[attr-defined]
    separate_attempts()


def _watch_init(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        from ddp_watchdog.model.log import ignoring

        with contextlib.ExitStack() as stack:
            with ignoring(Exception):  # whatever is wrong with the arguments, torch is to say
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                stack.enter_context(_joining(given, sys._getframe(1)))
            return original(*args, **kwargs)

    return init_process_group


@contextlib.contextmanager
def _joining(given: dict[str, Any], caller: FrameType) -> Iterator[None]:
    from ddp_watchdog.model.evidence import Place
    from ddp_watchdog.rank.watchdog import Watchdog
    from ddp_watchdog.recorders.torch_distributed.registration import (
        has_too_old_a_torch,
        start_watchdog,
    )

    if has_too_old_a_torch():
        yield
        return
    from ddp_watchdog.recorders.torch_distributed.groups import libraries_in
    from ddp_watchdog.recorders.torch_distributed.recorder import Recorder

    libraries = libraries_in(str(given.get("backend") or "undefined").lower())
    rank, size, store = place_in_job(given)
    watchdog = Watchdog.running if Watchdog.running and not Watchdog.running.forked else None
    if sys.modules["torch.distributed"].is_initialized() or not (
        watchdog or (libraries and size > 1)
    ):
        yield
        return
    if watchdog and not libraries:
        Recorder.stand_aside(watchdog)
        yield
        return
    watchdog = watchdog or start_watchdog(rank, size, store)
    recorder = Recorder.of(watchdog)
    if "Gloo" not in libraries:  # otherwise the first call on a GPU tells
        recorder.note_library(libraries[0])
    with recorder.joining(Place(rank, size), store, given.get("timeout"), caller):
        yield


def place_in_job(given: dict[str, Any]) -> tuple[int, int, str]:
    """The rank, the size and the store that torch will take from those arguments."""
    from ddp_watchdog.recorders.torch_distributed.registration import store_in_variables

    url = urlsplit(given.get("init_method") or "env://")
    query = dict(parse_qsl(url.query))

    def number(name: str) -> int:
        if given.get(name) not in (None, -1):
            return int(given[name])
        return int(query.get(name) or os.environ[name.upper()])

    store: Any = given.get("store")
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if store is None:
        place = store_in_variables() if url.scheme == "env" else url.netloc or url.path
    elif hasattr(store, "port"):
        place = f"{store.host}:{store.port}"
    else:  # with no address, only the command that started them tells one job's ranks from others
        place = getattr(store, "path", None) or os.environ["DDP_WATCH"]
    return number("rank"), number("world_size"), place


def _recorder() -> Any:
    module = sys.modules.get(f"{_PACKAGE}.recorder")
    return module and module.Recorder.current


def _watch_split(c10d: ModuleType) -> Callable[..., Any]:
    """Wrap `split_group`, with which a `DeviceMesh` makes its groups after a `device_id`."""
    original = c10d.split_group

    @functools.wraps(original)
    def split_group(parent_pg: Any = None, *args: Any, **kwargs: Any) -> Any:
        parent = parent_pg or c10d.GroupMember.WORLD
        if not ((recorder := _recorder()) and parent in c10d._world.pg_group_ranks):
            return original(parent_pg, *args, **kwargs)
        with recorder.groups.splitting(parent) as rename:
            group = original(parent_pg, *args, **kwargs)
        if isinstance(group, c10d.ProcessGroup):
            rename(group)  # torch's name depends on how many groups this rank is in
        return group

    return split_group


def _watch_destroy(c10d: ModuleType) -> Callable[..., None]:
    original = c10d.destroy_process_group

    @functools.wraps(original)
    def destroy_process_group(group: Any = None) -> None:
        recorder = _recorder()
        last = recorder and (group is None or group is c10d.GroupMember.WORLD)
        with recorder.leaving() if recorder and last else contextlib.nullcontext():
            original(group)
        if recorder:
            recorder.pending.drop_failed()

    return destroy_process_group
