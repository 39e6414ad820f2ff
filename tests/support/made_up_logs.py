"""Lines in the forms that PyTorch, Horovod, SLURM and the MPIs print, and dumps to go with them."""

import pickle

C10D = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/"
TIMED_OUT = f"{GLOO}unbound_buffer.cc:81] Timed out waiting 60000ms for recv operation to complete"
CLOSED = f"{GLOO}pair.cc:534] Connection closed by peer [10.0.0.7]:41235"
BANNER = (
    "W0301 01:00:00.000 90 torch/distributed/run.py:766] Setting OMP_NUM_THREADS environment "
    "variable for each process to be 1 in default\n"
)
_ELASTIC = "0301 02:14:09.120000 90 torch/distributed/elastic/multiprocessing/api.py:900]"


def each(line, ranks, **fields):
    return "".join(line(rank, **fields) for rank in ranks)


def steps(first=0, count=3):
    return "".join(f"step {step}: loss 0.{step}\n" for step in range(first, first + count))


def size(ranks):
    return f"gpu01:90:90 [0] NCCL INFO comm 0x55 rank 0 nranks {ranks} cudaDev 0 - Init COMPLETE\n"


def _prefix(rank, tagged):
    stamp = "[E301 02:14:07.123456789 ProcessGroupNCCL.cpp:629] "
    return f"[rank{rank}]:{stamp}" if tagged else "[E ProcessGroupNCCL.cpp:828] "


def timeout(rank, seq=812, op="ALLREDUCE", counts=(1024, 1024), inner=None, tagged=True):
    sizes = f"NumelIn={counts[0]}, NumelOut={counts[1]}, " if counts else ""
    return (
        f"{_prefix(rank, tagged)}[Rank {rank if inner is None else inner}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, {sizes}"
        f"Timeout(ms)=600000) ran for {600_010 + rank} milliseconds before timing out.\n"
    )


def repeated(rank, **fields):
    """What a rank prints, with no tag, as its watchdog's exception ends it."""
    again = timeout(rank, **fields).partition("629] ")[2]
    return (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  "
        f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Process group watchdog thread terminated "
        f"with exception: {again}"
    )


def status(rank, seq=812, group="PG ID 0 PG GUID 0(default_pg)", inner=None):
    return (
        f"{_prefix(rank, True)}[{group} Rank {rank if inner is None else inner}]  failure detected "
        f"by watchdog at work sequence id: {seq} PG status: last enqueued work: {seq + 2}, last "
        f"completed work: {seq - 1}\n"
    )


def gives_up(rank, seq=812, group="PG ID 0 PG GUID 0(default_pg)", inner=None, **call):
    return timeout(rank, seq, inner=inner, **call) + status(rank, seq, group, inner)


def dump_signal(rank, enqueued, sender=1):
    return (
        f"{_prefix(rank, True)}[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal "
        f"due to a collective timeout from  rank {sender} and we will try our best to dump the "
        f"debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {enqueued}."
        "This is most likely caused by incorrect usages of collectives.\n"
    )


def raised(rank, error="KeyError: 'label'", inside=None, outermost="<module>"):
    """A rank of None has no tag. A victim's error is raised inside a call."""
    inside = inside or ("all_reduce" if error in (TIMED_OUT, CLOSED) else None)
    lines = [
        "Traceback (most recent call last):",
        f'  File "/home/a/fit.py", line 90, in {outermost}',
        "    main()",
        '  File "/home/a/fit.py", line 41, in main',
        "    update(batch)",
        *([f'  File "{C10D}", line 2810, in {inside}', "    work.wait()"] if inside else []),
        error,
    ]
    return "".join(f"{'' if rank is None else f'[rank{rank}]: '}{line}\n" for line in lines)


def chained(rank, first, then):
    link = "During handling of the above exception, another exception occurred:"
    return f"{raised(rank, first, outermost='main')}\n[rank{rank}]: {link}\n\n{raised(rank, then)}"


def torchrun_ends(codes, first=0, host="gpu01", pids=700, summary=True, lists_ended=True):
    """`codes` has each local rank's exit code. Those at -15 are the ones that torchrun ended."""
    failed = [local for local, code in enumerate(codes) if code not in (0, -15)]
    ended = [local for local, code in enumerate(codes) if code == -15]
    root = failed[0]
    text = "".join(
        f"W{_ELASTIC} Sending process {pids + n} closing signal SIGTERM\n" for n in ended
    )
    text += (
        f"E{_ELASTIC} failed (exitcode: {codes[root]}) local_rank: {root} (pid: {pids + root}) "
        "of binary: /env/bin/python\n"
    )

    def entry(local):
        return (
            f"[{local}]:\n  time      : 2026-03-01_02:14:09\n  host      : {host}\n"
            f"  rank      : {first + local} (local_rank: {local})\n"
            f"  exitcode  : {codes[local]} (pid: {pids + local})\n  error_file: <N/A>\n"
        )

    others = "".join(map(entry, sorted(failed[1:] + ended * lists_ended)))
    return text + summary * (
        raised(None, "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"{'=' * 60}\nfit.py FAILED\n{'-' * 60}\nFailures:\n{others or '  <NO_OTHER_FAILURES>'}\n"
        + f"{'-' * 60}\nRoot Cause (first observed failure):\n{entry(root)}{'=' * 60}\n"
    )


def cancelled(reason="", what="JOB 4711"):
    due = f" DUE TO {reason}" if reason else ""
    return f"slurmstepd: error: *** {what} ON gpu01 CANCELLED AT 2026-03-01T02:14:09{due} ***\n"


def srun(tasks, reason, host="gpu02"):
    return f"srun: error: {host}: {'task' if str(tasks).isdigit() else 'tasks'} {tasks}: {reason}\n"


def open_mpi_signal(rank, number=9):
    return (
        f"{'-' * 74}\nprterun noticed that process rank {rank} with PID 0 on node gpu02 exited on\n"
        f"signal {number} (Killed).\n{'-' * 74}\n"
    )


def horovod(listing):
    return (
        "[2026-03-01 02:14:09.1: W horovod/common/stall_inspector.cc:107] One or more tensors were "
        "submitted to be reduced, gathered or broadcasted by subset of ranks and are waiting for "
        "remainder of ranks for more than 60 seconds. This may indicate that different ranks are "
        "trying to submit different tensors or that only subset of ranks is submitting tensors, "
        f"which will cause deadlock. \n{listing}\n"
    )


def labelled(label, text):
    return "".join(f"{label}{line}\n" for line in text.splitlines())


def dump(calls, ranks=4, backend="gloo", unfinished=0, groups=None):
    """Each call is a name, a number of elements, and perhaps a group's name."""
    counts, entries = {}, []
    for index, (name, elements, *group) in enumerate(calls):
        group = group[0] if group else "0"
        counts[group] = counts.get(group, 0) + 1
        is_done = index < len(calls) - unfinished
        entries.append(
            {
                "record_id": index,
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": counts[group],
                "profiling_name": f"{backend}:{name}",
                "input_sizes": [[elements]],
                "output_sizes": [[elements]],
                "input_dtypes": ["Float"],
                "state": "completed" if is_done and backend == "nccl" else "scheduled",
                "retired": is_done,
                "is_p2p": False,
                "frames": [
                    {"name": name, "filename": C10D, "line": 2810},
                    {"name": "main", "filename": "/home/a/fit.py", "line": 40 + len(name)},
                ],
            }
        )
    members = {"" if backend == "gloo" else "0": range(ranks), **(groups or {})}
    config = {name: {"ranks": str(list(each))} for name, each in members.items()}
    return pickle.dumps({"version": "2.10", "pg_config": config, "entries": entries}, protocol=2)
