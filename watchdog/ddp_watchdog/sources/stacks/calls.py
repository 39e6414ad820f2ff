"""Tells from a rank's stacks which call it waits in, by MPI's name for that call."""

import re
from collections.abc import Iterable, Sequence

from ddp_watchdog.model.evidence import Call, Frame, Kind, Stack
from ddp_watchdog.model.frames import (
    below_users_code,
    is_ours,
    source_line,
    telling_frame,
    without_interception,
)
from ddp_watchdog.model.host_view import SOME_CALL
from ddp_watchdog.model.trends import Doing
from ddp_watchdog.system import native

FOR_THE_GPU = "for its GPU"

# For each op, the functions of torch.distributed, Horovod and mpi-ddp that make it. Their names are
# in lower case, with no underscores.
_FUNCTIONS = {
    "reduce_scatter": "reducescatter.*",
    "allreduce": "(grouped)?allreduce.*",
    "allgather": "(grouped)?allgather.*|verifyparamshapeacrossprocesses",
    "alltoall": "alltoall.*",
    "bcast": "(distributed)?broadcast.*|syncparamsandbuffers",
    "barrier": "(monitored)?barrier",
    "reduce": "reduce",
    "gather": "gather(object)?",
    "scatter": "scatter(objectlist)?",
    "send": "send(objectlist)?",
    "recv": "recv(objectlist)?",
    "init": "init|initprocessgroup|newgroup",
    "finalize": "destroyprocessgroup|shutdown",
}
_TORCH = re.compile(r"/torch/(distributed/(distributed_c10d|utils)|nn/parallel/distributed)\.py$")
_HOROVOD = re.compile(r"/horovod/(torch|common|tensorflow|mxnet)/\w+\.py$")
_OUR_WAITS = re.compile(r"/(comm/(\w+/)?\w+|averaging/\w+_buffer|horovod/negotiation)\.py$")
_SYMBOLS = {
    "allreduce": re.compile(r"c10d::Reducer::finalize_(backward|bucket)"),
    "bcast": re.compile(r"c10d::(Reducer::sync_bucket_indices|broadcast_coalesced)"),
    "allgather": re.compile(r"c10d::verify_params_across_processes"),
    "recv": re.compile(r"c10d::.*RecvWork::wait"),
    "send": re.compile(r"c10d::.*SendWork::wait"),
    "init": re.compile(r"ncclComm(Init|Split)|broadcastUniqueNCCLID|connectFullMesh|ompi_mpi_init"),
    "finalize": re.compile(r"ompi_mpi_finalize|MPII_Finalize"),
}
# MPI's internal functions. MPI_Allreduce and its like leave no frame if they tail-call one of
# these.
_INSIDE_MPI = re.compile(r"^(ompi|opal|mca|MPI(R|C|D\w*))_")
_WAITS_FOR_WORK = re.compile(r"c10d::.*(Work\w*::(wait|synchronize)|wait_tensor|Store::\w*[wW]ait)")
_WAITS_FOR_FUTURE = re.compile(r"Future(Wrapper)?::wait")
_IN_HOROVOD_OR_NCCL = re.compile(r"horovod::.*WaitAndClear|^p?nccl[A-Z]|ProcessGroup[NX]CCL::")
_GLOO_WORK = re.compile(r"Async(?:Sparse)?([A-Z][a-zA-Z]*?)(?:Coalesced|CUDA\w*)?Work::")
_IN_A_LIBRARY = re.compile(rf"{_INSIDE_MPI.pattern}|^(P?MPI|pmix|uc[ps])_|horovod::|nccl|gloo::")
# mpi4py builds these from other MPI calls, which differ by rank, so the source line names the op.
_PICKLING_CALL = re.compile(r"\.(allreduce|reduce|scan|exscan|recv|send|ssend|sendrecv)\(")
_MPI4PY_CALL = re.compile(
    r"\.(all(?:reduce|gather|toall)v?|bcast|barrier|reduce|recv|s?send|sendrecv)\(", re.IGNORECASE
)
_POLLING_LOOP = re.compile(r"while .*(\.([tT]est(all|any|some)?|[iI]m?probe|is_completed)|poll)\(")
_WAITING_LINE = re.compile(
    rf"{_MPI4PY_CALL.pattern}"
    r"|comm\w*\.(gatherv?|scatterv?|sendrecv_replace|m?probe)\(|\.wait(all|any|some)?\(",
    re.IGNORECASE,
)
_AWAITS_THE_GPU = re.compile(r"\.(item|cpu|tolist|synchronize)\(")
_LOADER = re.compile(r"/torch/utils/data/|/ddp/data/")
_READS = ("__next__", "__iter__", "fetch")
_BETWEEN_POLLS = re.compile(r"pass\b|continue\b|[\w.]*sleep\(")
_COLLECTIVE = re.compile(
    r"(neighbor_)?(all(reduce|gather|toall)|bcast|barrier|reduce|gather|scatter|(ex)?scan)\w*"
    r"|init|dup|split\w*|create\w*"
)


def call_in_python(stack: Stack) -> tuple[Call | None, Stack]:
    """Return the call that the Python frames show, if any, and the frames outside that call.

    Those frames stay the same while the call lasts, so a change in them is progress.
    """
    inner = below_users_code(stack)
    in_our_wait = any(is_ours(frame) and _OUR_WAITS.search(frame.file) for frame in inner)
    for index, frame in reversed([*enumerate(inner)]):
        known = _TORCH.search(frame.file) or _HOROVOD.search(frame.file)
        if (known or (in_our_wait and is_ours(frame))) and (op := _op_of(frame.function)):
            return _call(op), stack[index + 1 :]
    in_horovod = [frame for frame in inner if _HOROVOD.search(frame.file)]
    if in_our_wait or any(frame.function in ("synchronize", "join") for frame in in_horovod):
        # An optimizer or a reducer waits for nothing but gradients.
        averages = any(f.file.endswith(("/optimizer.py", "/reducer.py")) for f in inner)
        waiting = (i for i, f in enumerate(inner) if is_ours(f) or f in in_horovod)
        return _call("allreduce" if averages else SOME_CALL), stack[max(waiting) + 1 :]
    if stack and (loop := _polling_loop(stack[0])):
        return _call(SOME_CALL, Kind.SHARED), (loop, *stack[1:])
    return None, stack


def doing_in(stack: Stack) -> tuple[Frame | None, Doing]:
    """Return the user's line in one sample of a Python stack, and what the rank does there."""
    stack = without_interception(stack)
    frame = telling_frame(stack)
    inner = below_users_code(stack)
    line = source_line(frame) if frame else ""
    if any(_LOADER.search(outer.file) and outer.function in _READS for outer in stack):
        return frame, Doing.INPUT
    if call_in_python(stack)[0] or (not inner and _WAITING_LINE.search(line)):
        return frame, Doing.WAITING
    in_backward = any(called.file.endswith("/torch/autograd/graph.py") for called in inner)
    if in_backward or _AWAITS_THE_GPU.search(line):
        return frame, Doing.MAY_WAIT
    return frame, Doing.GC if "gc.collect(" in line else Doing.CODE


def call_in_symbols(
    symbols: Sequence[str], other_threads: Iterable[Sequence[str]] = (), line: str = ""
) -> Call | None:
    """Return the call that a thread's native frames show. `line` is its current Python line."""
    if entry := native.mpi_entry(symbols):
        pickling = _PICKLING_CALL.findall(line)
        only_call = len(pickling) == 1 and len(_MPI4PY_CALL.findall(line)) == 1
        return _mpi_call(pickling[0] if only_call else entry.removeprefix("MPI_").lower())
    for op, pattern in _SYMBOLS.items():
        if any(map(pattern.search, symbols)):
            return _call(op)
    if any(map(_INSIDE_MPI.search, symbols)):
        return _call(SOME_CALL, Kind.SHARED)
    # Gloo carries out a call in a thread of its own, whose frames name it.
    found = (_GLOO_WORK.search(symbol) for thread in other_threads for symbol in thread)
    ops = {_op_of(work[1]) for work in found if work}
    if any(map(_WAITS_FOR_WORK.search, symbols)) or (
        ops and any(map(_WAITS_FOR_FUTURE.search, symbols))
    ):
        op = ops.pop() if len(ops) == 1 else ""
        return _call(op or SOME_CALL)
    if native.waits_for_gpu(symbols):
        return _call(SOME_CALL)._replace(label=FOR_THE_GPU)
    return _call(SOME_CALL) if any(map(_IN_HOROVOD_OR_NCCL.search, symbols)) else None


def is_library_thread(symbols: Sequence[str]) -> bool:
    """Whether the thread belongs to MPI, NCCL, Gloo or Horovod, and so may spin while idle."""
    return any(map(_IN_A_LIBRARY.search, symbols))


def _op_of(function: str) -> str:
    name = "" if function.startswith("__") else function.replace("_", "").lower()
    return next((op for op, pattern in _FUNCTIONS.items() if re.fullmatch(pattern, name)), "")


def _polling_loop(frame: Frame) -> Frame | None:
    """If the frame is in a loop that only tests a request, return the loop's first line."""
    if _BETWEEN_POLLS.match(source_line(frame)):
        frame = Frame(frame.file, frame.line - 1, frame.function)
    body = source_line(Frame(frame.file, frame.line + 1, frame.function))
    is_idle = _BETWEEN_POLLS.match(body) or _BETWEEN_POLLS.search(source_line(frame))
    return frame if is_idle and _POLLING_LOOP.match(source_line(frame)) else None


def _mpi_call(name: str) -> Call:
    name = re.sub(r"^comm_|_c$|(?<=^init)_thread$", "", name)
    if re.fullmatch(r"(wait|test)(all|any|some)?|im?probe", name):
        return _call(SOME_CALL, Kind.SHARED)
    return _call("recv" if name in ("mprobe", "mrecv") else name)


def _call(op: str, kind: Kind | None = None) -> Call:
    """Make a call with no number and no communicator, since a stack shows neither."""
    if kind is None:
        kind = Kind.COLLECTIVE if op == SOME_CALL or _COLLECTIVE.fullmatch(op) else Kind.SHARED
    return Call(op, 0, comm="", kind=kind)
