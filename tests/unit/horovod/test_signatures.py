"""The functions of ddp.horovod take the arguments of Horovod 0.28.1, in its order."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[3] / "ddp" / "horovod"

SCALES = "prescale_factor=1.0, postscale_factor=1.0"
SET = "process_set=global_process_set"
COMPRESS = "compression=Compression.none"
IN_HOROVOD = {
    "init": "comm=None, process_sets=None",
    "allreduce_async": f"tensor, average=None, name=None, op=None, {SCALES}, {SET}",
    "allreduce": f"tensor, average=None, name=None, {COMPRESS}, op=None, {SCALES}, {SET}",
    "allreduce_async_": f"tensor, average=None, name=None, op=None, {SCALES}, {SET}",
    "allreduce_": f"tensor, average=None, name=None, op=None, {SCALES}, {SET}",
    "grouped_allreduce_async": f"tensors, average=None, name=None, op=None, {SCALES}, {SET}",
    "grouped_allreduce": f"tensors, average=None, name=None, {COMPRESS}, op=None, {SCALES}, {SET}",
    "grouped_allreduce_async_": f"tensors, average=None, name=None, op=None, {SCALES}, {SET}",
    "grouped_allreduce_": f"tensors, average=None, name=None, op=None, {SCALES}, {SET}",
    "allgather_async": f"tensor, name=None, {SET}",
    "allgather": f"tensor, name=None, {SET}",
    "grouped_allgather_async": f"tensors, name=None, {SET}",
    "grouped_allgather": f"tensors, name=None, {SET}",
    "broadcast_async": f"tensor, root_rank, name=None, {SET}",
    "broadcast": f"tensor, root_rank, name=None, {SET}",
    "broadcast_async_": f"tensor, root_rank, name=None, {SET}",
    "broadcast_": f"tensor, root_rank, name=None, {SET}",
    "alltoall_async": f"tensor, splits=None, name=None, {SET}",
    "alltoall": f"tensor, splits=None, name=None, {SET}",
    "reducescatter_async": f"tensor, name=None, op=Average, {SET}, {SCALES}",
    "reducescatter": f"tensor, name=None, {COMPRESS}, op=Average, {SET}, {SCALES}",
    "grouped_reducescatter_async": f"tensors, name=None, op=Average, {SET}, {SCALES}",
    "grouped_reducescatter": f"tensors, name=None, {COMPRESS}, op=Average, {SET}, {SCALES}",
    "poll": "handle",
    "synchronize": "handle",
    "join": "device=-1",
    "barrier": SET,
    "broadcast_object": f"obj, root_rank=0, name=None, {SET}",
    "DistributedOptimizer": (
        f"optimizer, named_parameters=None, {COMPRESS}, backward_passes_per_step=1, op=Average, "
        f"gradient_predivide_factor=1.0, num_groups=0, groups=None, sparse_as_dense=False, {SET}"
    ),
    "add_process_set": "process_set",
    "remove_process_set": "process_set",
}
# Ours take a process set too, as their last argument.
WITHOUT_A_SET_IN_HOROVOD = {
    "allgather_object": "obj, name=None",
    "broadcast_parameters": "params, root_rank",
    "broadcast_optimizer_state": "optimizer, root_rank, model=None",
}


def exported_signatures():
    """Read them from the source, since importing the package would load MPI."""
    found = {}
    for statement in ast.parse((PACKAGE / "__init__.py").read_text()).body:
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("ddp.horovod."):
            exported = {alias.name for alias in statement.names}
            source = PACKAGE / f"{statement.module.removeprefix('ddp.horovod.')}.py"
            for node in ast.parse(source.read_text()).body:
                if isinstance(node, ast.FunctionDef) and node.name in exported:
                    for argument in node.args.args:
                        argument.annotation = None
                    found[node.name] = ast.unparse(node.args)
    return found


def test_every_function_with_arguments_has_horovods_signature():
    ours = {name: arguments for name, arguments in exported_signatures().items() if arguments}
    extended = {name: f"{arguments}, {SET}" for name, arguments in WITHOUT_A_SET_IN_HOROVOD.items()}
    assert ours == IN_HOROVOD | extended
