"""Finds the newest good checkpoint, and hands it to every rank."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from mpi4py.util import pkl5

from ddp.checkpoint import contents, trees
from ddp.checkpoint.contents import Saved, State, Traits
from ddp.comm.group import Group
from ddp_launch.checkpoint_store import Store, part_name, read_manifest
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_difference


def newest_good(store: Store, warn: Callable[[str], None]) -> Path | None:
    for checkpoint in store.newest_first():
        if not (damage := store.damage(checkpoint)):
            return checkpoint
        warn(f"passing over the damaged checkpoint {checkpoint} ({damage}). It is left as it is.")
    return None


def require_fit(checkpoint: Path, here: Traits) -> None:
    there: Traits = read_manifest(checkpoint)["traits"]
    for name in here:
        if name not in there:
            difference = f"it holds only {', '.join(there)}"
        elif not (difference := first_difference(there[name], here[name])):
            continue
        raise UsageError(
            f"The checkpoint {checkpoint} is of a different {name}: {difference}.\n"
            "Resume with what that run used, or choose another --run-dir or DDP_RUN_DIR."
        )


def read(checkpoint: Path) -> Saved:
    manifest, parts = read_manifest(checkpoint), []
    for rank in range(manifest["ranks"]):
        with safetensors.safe_open(checkpoint / part_name(rank), "pt") as file:
            names, outline = file.keys(), json.loads(file.metadata()["outline"])
            # Copies, or the state would keep a pruned checkpoint's file mapped.
            parts.append((outline, {name: file.get_tensor(name).clone() for name in names}))
    return Saved.from_parts(manifest, parts)


def hand_out(world: Group, saved: Saved | None, root: int) -> tuple[State, State | None]:
    """Collective. The common state, and this rank's own if a rank of its number saved any."""
    # New ranks take rank 0's random state only in a program that keeps all ranks' alike.
    alike = len(set(world.exchange(contents.random_digest(), "random state"))) == 1
    comm = pkl5.Intracomm(world.mpi)
    with world.call("bcast", "checkpoint"):
        if saved is None:
            return _unpacked(comm.bcast(None, root)), _unpacked(comm.scatter(None, root))
        # The ranks' errors of compression largely cancel, so some of them are worse than none.
        for state in saved.own if len(saved.own) != world.size else ():
            state.pop(contents.FEEDBACK, None)
        own: list[State | None] = [*saved.own, *[saved.own[0] if alike else None] * world.size]
        if world.size > 1:
            comm.bcast(_packed(saved.common), root)
            comm.scatter([_packed(state) for state in own[: world.size]], root)
        return saved.common, own[root]


def _packed(state: State | None) -> Any:
    """As arrays of bytes, which mpi4py sends without a copy."""
    tensors: trees.Tensors = {}
    outline = trees.flatten(state, "", tensors)
    return outline, {
        name: tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
        if tensor.numel()
        else None
        for name, tensor in tensors.items()
    }


def _unpacked(packed: Any) -> Any:
    outline, arrays = packed
    nothing = torch.empty(0, device="cpu")
    tensors = {n: nothing if a is None else torch.from_numpy(a) for n, a in arrays.items()}
    return trees.unflatten(outline, tensors)
