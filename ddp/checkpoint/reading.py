"""Finds the newest good checkpoint, and hands it to every rank."""

import json
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from mpi4py.util import pkl5

from ddp.checkpoint import contents, differences, trees
from ddp.checkpoint.contents import DIFFERENCES, State, TrainingState, Traits
from ddp.comm.core.agreement import together
from ddp.comm.core.group import Group
from ddp.sync import sharded_state
from ddp_launch.checkpoint_store import Store, part_name, read_manifest
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted, first_difference, first_few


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


@dataclass(frozen=True)
class Saved:
    """The state of all ranks after one step."""

    step: int
    common: State  # the objects, as rank 0 had them
    own: list[State]  # for each rank that saved
    format: int


def read(checkpoint: Path) -> Saved:
    """Sharded optimizers become plain ones."""
    manifest, own = read_manifest(checkpoint), []
    first, first_tensors = dict(manifest["state"]["dict"]), trees.Tensors()
    for rank in range(manifest["ranks"]):
        with safetensors.safe_open(checkpoint / part_name(rank), "pt") as file:
            names, outline = file.keys(), json.loads(file.metadata()["outline"])
            # Copies, or the state would keep a pruned checkpoint's file mapped.
            stored = {name: file.get_tensor(name).clone() for name in names}
        first_tensors = first_tensors or stored
        tensors = ChainMap(stored, first_tensors)
        own.append(state := trees.unflatten(outline, tensors))
        state[DIFFERENCES] = [
            (path, trees.unflatten(value, tensors))
            for name, mine in outline.get("objects", ())
            for path, value in differences.find(first.get(name), mine, stored, (name,))
        ]
        if manifest["format"] == 1:
            state[DIFFERENCES] = differences.of_format_1(state, manifest["traits"])
    common = trees.unflatten(manifest["state"], first_tensors)
    slices = [state.pop("slices") for state in own]
    for name in slices[0]:
        common[name]["state"] = sharded_state.join([by_name[name] for by_name in slices])
    return Saved(manifest["step"], common, own, manifest["format"])


def unlike_now(world: Group, state: TrainingState) -> list[str]:
    """Collective. The program's own objects whose states differ between ranks before a resume."""
    with together(world, "state of each rank"):
        mine = state.digests()
    first, *others = world.exchange(mine, "state of each rank")
    return [name for name in first if any(o.get(name, first[name]) != first[name] for o in others)]


def require_portable(
    checkpoint: Path, saved: Saved, ranks: int, state: TrainingState, unlike: list[str]
) -> None:
    """At another number of ranks, nothing says which rank should go on with whose state.

    A checkpoint of one rank shows no differences, so there the objects that are `unlike` now count.
    """
    if (then := len(saved.own)) == ranks or saved.format == 1:
        return
    found = [path for own in saved.own for path in differences.bound_to_ranks(own[DIFFERENCES])]
    found += [(name,) for name in unlike if then == 1]
    wanted = state.traits().keys() - set(state.from_rank_0)
    if paths := [path for path in dict.fromkeys(found) if path[0] in wanted]:
        names = list(dict.fromkeys(path[0] for path in paths))
        raise UsageError(
            f"The checkpoint {checkpoint} is of {counted(then, 'rank')}, and this job has {ranks}. "
            f"Each rank has its own {first_few(['/'.join(map(str, path)) for path in paths], 4)}, "
            f"which cannot be carried over.\nResume with {counted(then, 'rank')}. If rank 0's "
            f"state is right for all, give ddp.Checkpoints from_rank_0={names}."
        )


def hand_out(world: Group, saved: Saved | None, root: int) -> tuple[State, State | None]:
    """Collective. The common state, and this rank's own if a rank of its number saved any."""
    # New ranks take rank 0's random state only in a program that keeps all ranks' alike.
    alike = len(set(world.exchange(contents.random_digest(), "random state"))) == 1
    comm = pkl5.Intracomm(world.mpi)
    with world.call("bcast", "checkpoint"):
        if saved is None:
            return _unpacked(comm.bcast(None, root)), _unpacked(comm.scatter(None, root))
        for state in saved.own if len(saved.own) != world.size else ():
            state[DIFFERENCES] = []
            # The ranks' errors of compression largely cancel, so some of them are worse than none.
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
