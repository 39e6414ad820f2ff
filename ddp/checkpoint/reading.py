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
    """Refuse a checkpoint whose objects have other traits than this job's, such as other shapes."""
    there: Traits = read_manifest(checkpoint)["traits"]
    for name in here:
        if name in there:
            difference = first_difference(there[name], here[name])
        else:
            difference = f"it holds only {', '.join(there)}"
        if difference:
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
    """Read all ranks' files. The slices of a sharded optimizer are joined into a plain state."""
    manifest = read_manifest(checkpoint)
    own = []
    first = dict(manifest["state"]["dict"])
    first_tensors = trees.Tensors()
    for rank in range(manifest["ranks"]):
        with safetensors.safe_open(checkpoint / part_name(rank), "pt") as file:
            names = file.keys()
            outline = json.loads(file.metadata()["outline"])
            # Copies, or the state would keep a pruned checkpoint's file mapped.
            stored = {name: file.get_tensor(name).clone() for name in names}
        first_tensors = first_tensors or stored
        tensors = ChainMap(stored, first_tensors)  # a rank leaves out those that equal rank 0's
        state = trees.unflatten(outline, tensors)
        own.append(state)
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


def objects_that_differ(world: Group, state: TrainingState) -> list[str]:
    """Collective. Name the program's own objects whose states differ between ranks right now."""
    with together(world, "state of each rank"):
        mine = state.digests()
    first, *others = world.exchange(mine, "state of each rank")
    return [name for name in first if any(o.get(name, first[name]) != first[name] for o in others)]


def require_portable(
    checkpoint: Path, saved: Saved, ranks: int, state: TrainingState, differing: list[str]
) -> None:
    """Refuse another number of ranks if each rank has a state of its own.

    Nothing would say which rank should go on with whose state. A checkpoint of one rank shows no
    differences, so for that the objects count that are `differing` between the ranks now.
    """
    saved_ranks = len(saved.own)
    if saved_ranks == ranks or saved.format == 1:
        return
    found = [path for own in saved.own for path in differences.bound_to_ranks(own[DIFFERENCES])]
    if saved_ranks == 1:
        found += [(name,) for name in differing]
    wanted = state.traits().keys() - set(state.from_rank_0)
    if paths := [path for path in dict.fromkeys(found) if path[0] in wanted]:
        names = list(dict.fromkeys(path[0] for path in paths))
        raise UsageError(
            f"The checkpoint {checkpoint} is of {counted(saved_ranks, 'rank')}, "
            f"and this job has {ranks}. "
            f"Each rank has its own {first_few(['/'.join(map(str, path)) for path in paths], 4)}, "
            f"which cannot be carried over.\nResume with {counted(saved_ranks, 'rank')}. "
            f"If rank 0's state is right for all, give ddp.Checkpoints from_rank_0={names}."
        )


def distribute(world: Group, saved: Saved | None, root: int) -> tuple[State, State | None]:
    """Collective. Send out the checkpoint that `root` has read into `saved`.

    Returns the common state, and this rank's own state if there is one for it.
    """
    # New ranks take rank 0's random state only if the program gives all ranks the same one.
    alike = len(set(world.exchange(contents.random_digest(), "random state"))) == 1
    comm = pkl5.Intracomm(world.mpi)
    with world.call("bcast", "checkpoint"):
        if saved is None:
            return _unpacked(comm.bcast(None, root)), _unpacked(comm.scatter(None, root))
        if len(saved.own) != world.size:
            for state in saved.own:
                state[DIFFERENCES] = []
                # The ranks' compression errors largely cancel, so to keep only some ranks'
                # feedback would be worse than to keep none.
                state.pop(contents.FEEDBACK, None)
        for_new_ranks = saved.own[0] if alike else None
        own = [
            saved.own[rank] if rank < len(saved.own) else for_new_ranks
            for rank in range(world.size)
        ]
        if world.size > 1:
            comm.bcast(_packed(saved.common), root)
            comm.scatter([_packed(state) for state in own], root)
        return saved.common, own[root]


def _packed(state: State | None) -> Any:
    """Turn a state into its outline and arrays of bytes, which mpi4py sends without a copy."""
    tensors: trees.Tensors = {}
    outline = trees.flatten(state, "", tensors)
    return outline, {name: _as_bytes(tensor) for name, tensor in tensors.items()}


def _as_bytes(tensor: torch.Tensor) -> Any:
    if not tensor.numel():
        return None
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()


def _unpacked(packed: Any) -> Any:
    outline, arrays = packed
    nothing = torch.empty(0, device="cpu")
    tensors = {n: nothing if a is None else torch.from_numpy(a) for n, a in arrays.items()}
    return trees.unflatten(outline, tensors)
