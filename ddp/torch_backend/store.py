"""The store through which a Gloo or NCCL subgroup finds its members."""

import functools
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import FileStore, Store
from torch.distributed.constants import default_pg_timeout


class LazyFileStore(Store):
    """A file, so that no port is opened. Most jobs never use it, and so never make it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @functools.cached_property
    def _file(self) -> Any:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store = FileStore(str(self._path), -1)
        store.set_timeout(default_pg_timeout)
        return store

    def clone(self) -> "LazyFileStore":
        return self


def _passed_to_the_file(name: str) -> Any:
    return lambda store, *arguments: getattr(store._file, name)(*arguments)


for _name in ("set", "get", "add", "compare_set", "check", "wait", "delete_key", "num_keys"):
    setattr(LazyFileStore, _name, _passed_to_the_file(_name))
