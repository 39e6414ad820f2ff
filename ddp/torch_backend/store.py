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

    def set(self, *arguments: Any) -> Any:
        return self._file.set(*arguments)

    def get(self, key: str) -> Any:
        return self._file.get(key)

    def add(self, *arguments: Any) -> Any:
        return self._file.add(*arguments)

    def compare_set(self, *arguments: Any) -> Any:
        return self._file.compare_set(*arguments)

    def check(self, keys: list[str]) -> Any:
        return self._file.check(keys)

    def wait(self, *arguments: Any) -> Any:
        return self._file.wait(*arguments)

    def delete_key(self, key: str) -> Any:
        return self._file.delete_key(key)

    def num_keys(self) -> Any:
        return self._file.num_keys()
