"""The MPI functions that the compiled recorder intercepts, and the C tables made from them.

A signature names each parameter by its role, as `struct function` in c/recorder.h lists them.
`_` is a parameter that the recorder only passes on.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ddp_watchdog.model.evidence import MAY_PASS_ALONE


class Function(NamedTuple):
    """One intercepted function, named without "MPI_".

    `handler` is the C function that records it. `traits` are flags of `struct function`.
    """

    name: str
    handler: str
    signature: str
    op: str = ""  # in the journal, if it is not the name in lower case
    traits: str = ""


_REDUCTION = "_ _ count type operation"
_GATHER = "buffer count type _ other_count other_type"
_COLLECTIVES = {
    "Barrier": "",
    "Bcast": "_ count type root",
    "Gather": f"{_GATHER} root",
    "Gatherv": "_ _ _ _ _ _ _ root",
    "Scatter": "_ other_count other_type buffer count type root",
    "Scatterv": "_ _ _ _ _ _ _ root",
    "Allgather": _GATHER,
    "Allgatherv": "_ " * 7,
    "Alltoall": "_ _ _ _ count type",
    "Alltoallv": "_ " * 8,
    "Alltoallw": "_ " * 8,
    "Reduce": f"{_REDUCTION} root",
    "Allreduce": _REDUCTION,
    "Reduce_scatter_block": _REDUCTION,
    "Reduce_scatter": "_ _ counts type operation",
    "Scan": _REDUCTION,
    "Exscan": _REDUCTION,
    "Neighbor_allgather": "_ " * 6,
    "Neighbor_allgatherv": "_ " * 7,
    "Neighbor_alltoall": "_ " * 6,
    "Neighbor_alltoallv": "_ " * 8,
    "Neighbor_alltoallw": "_ " * 8,
}
# The calls that create a communicator, a window or a file, each with its op and signature. The op
# is mpi4py's name for the call, so that ranks in C and in Python agree.
_MAKERS = {
    "Comm_dup": ("dup", "comm copy"),
    "Comm_dup_with_info": ("dup_with_info", "comm _ copy"),
    "Comm_idup": ("idup", "comm copy request"),
    "Comm_idup_with_info": ("idup_with_info", "comm _ copy request"),
    "Comm_split": ("split", "comm _ _ new_comm"),
    "Comm_split_type": ("split_type", "comm _ _ _ new_comm"),
    "Comm_create": ("create", "comm _ new_comm"),
    "Cart_create": ("create_cart", "comm _ _ _ _ new_comm"),
    "Cart_sub": ("sub", "comm _ new_comm"),
    "Graph_create": ("create_graph", "comm _ _ _ _ new_comm"),
    "Dist_graph_create": ("create_dist_graph", "comm _ _ _ _ _ _ _ new_comm"),
    "Dist_graph_create_adjacent": ("create_dist_graph_adjacent", f"comm {'_ ' * 8}new_comm"),
    "Intercomm_merge": ("merge", "comm _ new_comm"),
    "Win_create": ("", "_ _ _ _ comm new_win"),
    "Win_create_dynamic": ("", "_ comm new_win"),
    "Win_allocate": ("", "_ _ _ comm _ new_win"),
    "Win_allocate_shared": ("", "_ _ _ comm _ new_win"),
    "File_open": ("", "comm _ _ _ new_file"),
}
_ON_WINDOWS_AND_FILES = {
    "Win_fence": "_ win",
    "Win_free": "old_win",
    "File_close": "old_file",
    "File_sync": "file",
    "File_set_view": "file _ _ _ _ _",
    "File_set_size": "file _",
    "File_preallocate": "file _",
}
_LOCKS = {
    "Win_lock": "lock_type dest _ win",
    "Win_unlock": "dest win",
    "Win_lock_all": "_ win",
    "Win_unlock_all": "win",
}
_COMPLETIONS = {
    "Wait": "requests _",
    "Waitall": "count requests _",
    "Waitany": "count requests index _",
    "Waitsome": "count requests done_count indices _",
    "Test": "requests flag _",
    "Testall": "count requests flag _",
    "Testany": "count requests index flag _",
    "Testsome": "count requests done_count indices _",
}
# Calls that are not matched with other ranks', and their numbers of parameters.
_WAIT_FOR_PEERS = {"Win_start": 3, "Win_complete": 1, "Win_wait": 1}
_ONE_SIDED = {
    "Put": 8,
    "Get": 8,
    "Accumulate": 9,
    "Get_accumulate": 12,
    "Rput": 9,
    "Rget": 9,
    "Raccumulate": 10,
    "Rget_accumulate": 13,
    "Fetch_and_op": 7,
    "Compare_and_swap": 7,
    "Win_flush": 2,
    "Win_flush_all": 1,
    "Win_flush_local": 2,
    "Win_flush_local_all": 1,
}
_CONNECT_TO_OTHER_JOBS = {
    "Comm_spawn": 8,
    "Comm_spawn_multiple": 9,
    "Comm_accept": 5,
    "Comm_connect": 5,
    "Comm_join": 2,
}


def _collectives() -> Iterator[Function]:
    for name, given in _COLLECTIVES.items():
        traits = "typed" if name == "Bcast" or "operation" in given else ""
        traits += " may_pass_alone" if MAY_PASS_ALONE.fullmatch(name.lower()) else ""
        yield Function(name, "collective", f"{given} comm", traits=traits)
        yield Function(f"I{name.lower()}", "collective", f"{given} comm request", traits=traits)
        yield Function(f"{name}_init", "collective", f"{given} comm _ persistent", traits=traits)
    for name, (op, signature) in _MAKERS.items():
        yield Function(name, "collective", signature, op)
    for name, signature in _ON_WINDOWS_AND_FILES.items():
        yield Function(name, "collective", signature)
    yield Function("Comm_create_group", "make_by_members", "_ _ _ new_comm", "create_group")
    yield Function("Intercomm_create", "make_by_members", "_ _ _ _ _ new_comm", "create_intercomm")
    yield Function("Comm_free", "free_comm", "old_comm")
    yield Function("Comm_disconnect", "free_comm", "old_comm")


def _file_transfers() -> Iterator[Function]:
    for verb in ("read", "write"):
        for form in ("_all", "_at_all", "_ordered"):
            given = "file _ _ _ _" if "_at" in form else "file _ _ _"
            yield Function(f"File_{verb}{form}", "collective", f"{given} _")
            yield Function(f"File_{verb}{form}_begin", "collective", given)
            yield Function(f"File_{verb}{form}_end", "unmatched", "_ _ _")
            yield Function(f"File_i{verb}{form}", "collective", f"{given} request")
        for form in ("", "_at", "_shared"):
            given = "_ " * (6 if form == "_at" else 5)
            yield Function(f"File_{verb}{form}", "unmatched", given, traits="local")


def _messages() -> Iterator[Function]:
    for name in ("Send", "Ssend", "Bsend", "Rsend", "Recv"):
        given = f"_ _ _ {'source receive_tag' if name == 'Recv' else 'dest send_tag'} comm"
        yield Function(name, "message", f"{given} _" if name == "Recv" else given)
        yield Function(f"I{name.lower()}", "message", f"{given} request")
        yield Function(f"{name}_init", "message", f"{given} persistent", name.lower())
    for name, between in (("sendrecv", "_ _ _"), ("sendrecv_replace", "")):
        given = f"_ _ _ dest send_tag {between} source receive_tag comm"
        yield Function(name.capitalize(), "message", f"{given} _", "sendrecv")
        yield Function(f"I{name}", "message", f"{given} request", "sendrecv")
    probed = "source receive_tag comm"
    yield Function("Probe", "message", f"{probed} _", traits="peeks")
    yield Function("Mprobe", "message", f"{probed} _ _")
    yield Function("Iprobe", "probe_once", f"{probed} flag _", traits="peeks")
    yield Function("Improbe", "probe_once", f"{probed} flag _ _")
    yield Function("Mrecv", "unmatched", "_ " * 5, traits="local")


def _requests() -> Iterator[Function]:
    for name, signature in _COMPLETIONS.items():
        yield Function(name, f"{name[:4].lower()}_requests", signature)
    yield Function("Request_get_status", "test_requests", "peeked flag _")
    yield Function("Start", "start_requests", "requests")
    yield Function("Startall", "start_requests", "count requests")
    yield Function("Request_free", "drop_request", "requests")
    yield Function("Cancel", "drop_request", "requests", traits="peeks")


def _others() -> Iterator[Function]:
    yield Function("Finalize", "finalize", "")
    yield Function("Abort", "abort_job", "_ code")
    for name, signature in _LOCKS.items():
        traits = "shares" if name == "Win_lock_all" else ""
        yield Function(name, "lock_window", signature, traits=traits)
    for name, count in _WAIT_FOR_PEERS.items():
        yield Function(name, "unmatched", "_ " * count)
    for name, count in _ONE_SIDED.items():
        op = f"win_{name.lower().removeprefix('win_')}"
        yield Function(name, "unmatched", "_ " * count, op, "local")
    for name, count in _CONNECT_TO_OTHER_JOBS.items():
        yield Function(name, "connect_to_other_job", "_ " * count)


def _all() -> Iterator[Function]:
    yield Function("Init", "init", "_ _")
    yield Function("Init_thread", "init", "_ _ _ _")
    for plain in (*_collectives(), *_file_transfers(), *_messages(), *_requests(), *_others()):
        function = plain._replace(op=plain.op or plain.name.lower())
        yield function
        # MPI 4 has a second form of most functions, for large counts.
        yield function._replace(name=f"{plain.name}_c", traits=f"{plain.traits} wide")


def declared_in(header: str) -> list[Function]:
    """List the functions that this mpi.h declares. The first two are those that start MPI."""
    names = {"Init", "Init_thread", *re.findall(r"\bPMPI_(\w+)\s*\(", header)}
    return [function for function in _all() if function.name in names]


def names_apart_from(functions: Collection[Function] = ()) -> list[str]:
    """List the C names of all functions that the recorder knows, except the given ones."""
    return [f"MPI_{function.name}" for function in _all() if function not in functions]


def entry_points(functions: list[Function]) -> str:
    """Write C that defines each function as MPI_ and PMPI_, with parameters that fit any MPI."""
    names = ", ".join(f'"PMPI_{function.name}"' for function in functions)
    lines = [f"const char *const profiling_names[] = {{{names}}};"]
    for index, function in enumerate(functions):
        given = [f"a{place}" for place in range(len(function.signature.split()))]
        parameters = ", ".join(f"word {name}" for name in given) or "void"
        lines += [
            f"EXPORTED int {prefix}_{function.name}({parameters}) "
            f"{{ PASS_ON({index}, {profiling}, {', '.join(given) or 0}); }}"
            for profiling, prefix in enumerate(["MPI", "PMPI"])
        ]
    return "\n".join(lines) + "\n"


def table_rows(functions: list[Function]) -> str:
    """Write the C initialisers for an array of `struct function`."""
    rows = []
    for function in functions:
        roles = enumerate(function.signature.split(), 1)
        fields = [f".{role} = {place}" for place, role in roles if role != "_"]
        fields += [f".{trait} = true" for trait in function.traits.split()]
        rows.append(f'{{.handler = {function.handler}, .op = "{function.op[:23]}", ')
        rows.append(f"{', '.join(fields)}}},\n")
    return "".join(rows)
