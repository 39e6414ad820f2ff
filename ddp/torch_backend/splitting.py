"""`split_group`, which torch itself offers only for a group that is bound to a GPU."""

import functools
import hashlib
import inspect
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ddp.comm.core.group import Group
from ddp_watchdog.model.errors import MismatchError, UsageError
from ddp_watchdog.model.verdict import odd_ones_out

_c10d: Any = dist.distributed_c10d


def replace_split_group(backend: str) -> None:
    """Replace `dist.split_group` by one that serves that backend, and leaves others to torch's."""
    original = _c10d.split_group

    @functools.wraps(original)
    def split_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        parent = given.get("parent_pg") or _c10d._get_default_group()
        if dist.get_backend(parent) != backend:
            return original(*args, **kwargs)
        parts = given.get("split_ranks")
        if not parts or not all(parts):
            raise UsageError(f"split_group got {parts}.\nGive lists of ranks, none of them empty.")
        ranks = [rank for part in parts for rank in part]
        if len(set(ranks)) < len(ranks):
            raise UsageError(f"split_group got {parts}.\nGive each rank at most once.")
        mine = next((part for part in parts if parent.rank() in part), parts[0])
        timeout = given.get("timeout")
        return parent.split_group(sorted(mine), timeout, group_desc=given.get("group_desc"))

    _c10d.split_group = vars(dist)["split_group"] = split_group


def agree_on_parts(group: Group, ranks: Sequence[int]) -> None:
    """Raise on every rank, unless the members of each part all name that part. Collective."""
    with group.call("comm_split"):
        parts: list[list[int]] = group.allgather_json(list(ranks))
    for rank, part in enumerate(parts):
        if len(set(part)) < len(part) or not set(part) <= set(range(group.size)):
            raise UsageError(
                f"split_group got {part} on rank {group.members[rank]}.\n"
                f"Give ranks of the parent group, from 0 to {group.size - 1}, each at most once."
            )
    for rank, part in enumerate(parts):
        views = {group.members[member]: tuple(parts[member]) for member in part}
        if rank in part and (odd := odd_ones_out(views)):
            raise MismatchError(
                f"in split_group, the members of a part named different ones: {views}.\n"
                f"That was on communicator {group.name}.\nGive every rank the same split_ranks.",
                odd,
            )


def name_of_part(parent: str, number: int, members: Sequence[int]) -> str:
    """Return a name that all members agree on.

    torch's own names depend on how many groups a rank has made, which may differ between them.
    """
    return hashlib.blake2b(repr((parent, number, members)).encode(), digest_size=8).hexdigest()


def make_part(
    backend: str, members: list[int], name: str, timeout: timedelta | None, description: str | None
) -> Any:
    """Make a group as `new_group` does, except that only its members take part."""
    group, _ = _c10d._new_process_group_helper(
        group_size=len(members),
        group_rank=members.index(dist.get_rank()),
        global_ranks_in_group=members,
        backend=dist.Backend(backend),
        store=_c10d._get_default_store(),
        group_name=name,
        timeout=timeout or dist.default_pg_timeout,
        group_desc=description,
    )
    _c10d._world.pg_group_ranks[group] = {member: rank for rank, member in enumerate(members)}
    return group
