"""Jobs' files, each with the cause and the culprits that they prove. A text is one log."""

from made_up_logs import (
    BANNER,
    CLOSED,
    TIMED_OUT,
    cancelled,
    chained,
    dump,
    dump_signal,
    each,
    gives_up,
    horovod,
    labelled,
    open_mpi_signal,
    raised,
    repeated,
    size,
    srun,
    steps,
    timeout,
    torchrun_ends,
)

OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=4711.0. Some of the step tasks ...\n"
SIZES = (
    "terminate called after throwing an instance of 'gloo::EnforceNotMet'\n  what():  [enforce "
    "fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 256 vs 128\n"
)
MPICH = "=   BAD TERMINATION OF ONE OF YOUR PROCESSES\n=   {}PID 9 RUNNING AT gpu02\n=   {}\n"
ONE_IS_SILENT = each(gives_up, [0, 1, 3]) + repeated(0) + torchrun_ends([-6, -6, -15, -6])
ONE_RAISES = raised(1, CLOSED) + raised(2) + raised(0, CLOSED) + torchrun_ends([1, 1, 1, -15])
SUM, SHARE = ("all_reduce", 256), ("broadcast", 7)


def dumps(*calls, **options):
    """A rank whose calls are None has no dump."""
    return {
        f"dumps/trace_{rank}": dump(made, len(calls), **options)
        for rank, made in enumerate(calls)
        if made is not None
    }


NCCL = {
    "one rank is silent": (ONE_IS_SILENT, "stalled", [2]),
    "the last rank is silent": (size(4) + each(gives_up, [0, 1, 2]), "stalled", [3]),
    "an older summary leaves it out": (
        each(timeout, [0, 1, 2], tagged=False, counts=None)
        + torchrun_ends([-6, -6, -6, -15], lists_ended=False),
        "stalled",
        [3],
    ),
    "a gather shows the size": (
        each(gives_up, [0, 1, 2], group="PG 1", op="_ALLGATHER_BASE", counts=(10, 40)),
        "stalled",
        [3],
    ),
    "the size is unknown": (each(gives_up, [1, 2, 3]), "undecided", []),
    "two are silent": (each(gives_up, [0, 3]) + torchrun_ends([-6, -15, -15, -6]), "undecided", []),
    "another host's log is missing": (size(8) + ONE_IS_SILENT, "undecided", []),
    "only the second host's log": (gives_up(1) + torchrun_ends([-6], first=1), "undecided", []),
    "only one of two ranks' logs": (size(2) + gives_up(0), "undecided", []),
    "two hosts in one log": (
        each(gives_up, [0, 1])
        + torchrun_ends([-6, -6])
        + gives_up(3)
        + torchrun_ends([-15, -6], first=2, host="gpu02", pids=800)
        + srun(0, "Exited with exit code 1"),
        "stalled",
        [2],
    ),
    "all agree": (each(gives_up, range(4)) + torchrun_ends([-6] * 4), "undecided", []),
    "another call": (
        each(gives_up, [0, 1, 2]) + gives_up(3, op="BROADCAST", counts=(9, 9)),
        "mismatch",
        [3],
    ),
    "another size": (each(gives_up, [0, 2, 3]) + gives_up(1, counts=(9, 9)), "mismatch", [1]),
    "too few for a majority": (
        size(8) + each(gives_up, [0, 1]) + gives_up(3, op="BROADCAST"),
        "mismatch",
        [],
    ),
    "an all-to-all has uneven sizes": (
        gives_up(0, op="ALLTOALL_BASE") + gives_up(1, op="ALLTOALL_BASE", counts=(3, 9)),
        "undecided",
        [],
    ),
    "a send pairs with a receive": (
        gives_up(0, op="SEND") + gives_up(1, op="RECV"),
        "undecided",
        [],
    ),
    "two groups have one id": (
        gives_up(13, group="PG ID 11 PG GUID 52", inner=1)
        + gives_up(15, group="PG ID 11 PG GUID 57", inner=0, op="BROADCAST"),
        "undecided",
        [],
    ),
    "two groups have one name": (
        gives_up(1, group="PG ID 2 PG GUID 3(tp)", inner=1)
        + gives_up(3, group="PG ID 2 PG GUID 3(tp)", inner=1, op="BROADCAST"),
        "undecided",
        [],
    ),
    "old lines from two groups": (
        size(2) + timeout(1, tagged=False) + timeout(3, inner=1, op="BROADCAST", tagged=False),
        "undecided",
        [],
    ),
    "counts show who is late": (gives_up(1) + dump_signal(0, 811), "stalled", [0]),
    "the rank that sent the signal waited": (
        gives_up(1) + dump_signal(1, 814) + dump_signal(0, 814) + dump_signal(2, 811),
        "stalled",
        [2],
    ),
    "the counts are another group's": (
        gives_up(1, group="PG ID 2 PG GUID 5") + dump_signal(1, 3) + dump_signal(0, 3),
        "undecided",
        [],
    ),
    "a silent rank has made the call": (
        size(3) + each(gives_up, [0, 1]) + dump_signal(2, 812),
        "undecided",
        [],
    ),
    "a late rank waits in a subgroup": (
        each(gives_up, [0, 1])
        + gives_up(2, 40, "PG ID 1 PG GUID 2", inner=0)
        + each(dump_signal, [2, 3], enqueued=811),
        "stalled",
        [3],
    ),
    "an error of the GPU": (
        "[rank1]:[E301 x.cpp:1] [PG 0 Rank 1] Process group watchdog thread terminated with "
        "exception: CUDA error: an illegal memory access was encountered\n" + gives_up(0),
        "crashed",
        [1],
    ),
    "an error after the abort": (
        size(3) + each(gives_up, [0, 1]) + raised(0, "RuntimeError: CUDA error: launch failure"),
        "stalled",
        [2],
    ),
    "a hang runs into the time limit": (ONE_IS_SILENT + cancelled("TIME LIMIT"), "stalled", [2]),
}

PYTHON = {
    "an error among victims": (ONE_RAISES, "crashed", [2]),
    "the same error on two": (each(raised, [0, 3]) + raised(1, CLOSED), "crashed", [0, 3]),
    "a later error may be a consequence": (raised(3) + raised(1, "EOFError"), "crashed", [3]),
    "a data server's timeout is the rank's own": (
        raised(1, "TimeoutError: timed out") + raised(0, CLOSED),
        "crashed",
        [1],
    ),
    "victims wrap their error": (
        size(3) + chained(0, TIMED_OUT, "TrainingFailed: x") + raised(1, TIMED_OUT),
        "stalled",
        [2],
    ),
    "an error behind a wait": (
        raised(0, TIMED_OUT) + chained(1, "KeyError: 'x'", TIMED_OUT),
        "crashed",
        [1],
    ),
    "a caught error before a stall": (
        raised(None, outermost="load") + steps() + ONE_IS_SILENT,
        "stalled",
        [2],
    ),
    "no tags, and one exit": (raised(None) + torchrun_ends([-15, 1, -15]), "crashed", [1]),
    "no tags, and a victim's exit": (
        raised(None) + raised(None, CLOSED) + torchrun_ends([1, 1, -15]),
        "crashed",
        [],
    ),
    "no tags on those that time out": (
        raised(None, TIMED_OUT) * 2 + torchrun_ends([1, -15, 1]),
        "stalled",
        [1],
    ),
    "labels of srun": (
        labelled("0: ", raised(None, CLOSED)) + labelled("1: ", raised(None)),
        "crashed",
        [1],
    ),
    "a label of srun is a host": (
        labelled("1: ", raised(None) + torchrun_ends([-15, 1], first=2)),
        "crashed",
        [3],
    ),
    "labels of mpirun": (labelled("[1,2]<stderr>:", raised(None)), "crashed", [2]),
    "every rank waits, one in another call": (
        size(3) + each(raised, [0, 2], error=TIMED_OUT) + raised(1, TIMED_OUT, inside="barrier"),
        "mismatch",
        [1],
    ),
    "only victims": (each(raised, [0, 1], error=CLOSED), "undecided", []),
    "a rank finishes early": (raised(0, CLOSED) + torchrun_ends([1, 0, -15]), "exited", [1]),
    "sizes differ on Gloo": (SIZES + torchrun_ends([-15, -6, -15]), "mismatch", []),
    "an interrupt": (each(raised, [0, 1], error="KeyboardInterrupt"), "cancelled", []),
    "a healthy job": (steps() + "error 0.3, timeout=600, Traceback logging on\n", None, []),
    "a caught error": (raised(None, outermost="load") + "finished\n", None, []),
    "a caught error at the top": (raised(None) + steps(), None, []),
    "a caught timeout": (raised(None, TIMED_OUT) + steps(), None, []),
    "an error after a caught timeout": (
        labelled("[rank0]:", raised(None, TIMED_OUT))
        + steps()
        + raised(0)
        + torchrun_ends([1, -15]),
        "crashed",
        [0],
    ),
    "an empty log": ("", None, []),
}

LAUNCHERS = {
    "a kill": (raised(0, CLOSED) + torchrun_ends([1, -15, -9]), "crashed", [2]),
    "a kill by torchrun itself": (
        each(gives_up, [0, 1]) + torchrun_ends([-6, -6, -15]).replace("-15", "-9"),
        "stalled",
        [2],
    ),
    "a segmentation fault": (torchrun_ends([-15, -11], first=4), "crashed", [5]),
    "an exit code": (torchrun_ends([-15, 3]), "exited", [1]),
    "a summary alone": (torchrun_ends([-6, -15]), "undecided", []),
    "a signal in Open MPI": (open_mpi_signal(3), "crashed", [3]),
    "an exit in Open MPI": ("  Process name: [[314,1],2]\n  Exit code:    3\n", "exited", [2]),
    "an abort": (
        "MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\n",
        "crashed",
        [1],
    ),
    "MPICH names no rank": (MPICH.format("", "EXIT CODE: 9"), "crashed", []),
    "Intel MPI lists its own kills": (
        MPICH.format("RANK 0 ", "KILLED BY SIGNAL: 9 (Killed)")
        + MPICH.format("RANK 1 ", "KILLED BY SIGNAL: 11 (Segmentation fault)"),
        "crashed",
        [1],
    ),
    "srun ends the others": (
        srun(5, "Bus error") + cancelled(what="STEP 4711.0") + srun("0-4", "Killed"),
        "crashed",
        [5],
    ),
    "memory, and one task": (OOM + srun(3, "Out Of Memory"), "crashed", [3]),
    "memory, and three tasks": (OOM + srun("0,2-3", "Out Of Memory"), "crashed", []),
    "memory, under torchrun": (
        torchrun_ends([-15, -9], first=2) + OOM + srun(1, "Out Of Memory"),
        "crashed",
        [3],
    ),
    "memory, and the job goes on": (OOM + steps(), None, []),
    "the time limit": (
        steps() + cancelled("TIME LIMIT") + raised(0, CLOSED) + srun(1, "Killed"),
        "cancelled",
        [],
    ),
    "a cancelled step proves nothing": (cancelled(what="STEP 4711.0"), "undecided", []),
    "a lost node": (cancelled("NODE FAILURE, SEE SLURMCTLD LOG") + gives_up(0), "unreachable", []),
}

HOROVOD = {
    "missing ranks": (horovod("Missing ranks:\n2: [grad.a, grad.b ...]"), "stalled", [2]),
    "past the shutdown time": (
        labelled("[1,0]<stderr>:", horovod("Stalled ranks:\n1!: [a]\n3!: [a]")),
        "stalled",
        [1, 3],
    ),
    "by tensor": (
        horovod("Stalled ops: a [missing ranks: 1]\nb [missing ranks: 1]"),
        "stalled",
        [1],
    ),
    "ready ranks": (horovod("Stalled ops:\na [ready ranks: 3, 0, 1]"), "stalled", [2]),
    "the absent rank is the last": (
        horovod("Stalled ops:\na [ready ranks: 1, 0]"),
        "undecided",
        [],
    ),
    "other tensors": (
        horovod("Stalled ops:\nloss [ready ranks: 3]\ngrad [ready ranks: 1, 0, 2]"),
        "mismatch",
        [3],
    ),
    "the last warning counts": (
        horovod("Missing ranks:\n1: [a]") + steps() + horovod("Missing ranks:\n2: [a]"),
        "stalled",
        [2],
    ),
    "progress follows": (horovod("Missing ranks:\n1: [a]") + steps(), None, []),
}

RESTARTED = raised(1) + torchrun_ends([-15, 1, -15, -15], pids=600, summary=False)
ATTEMPTS = {
    "torchrun restarts": (RESTARTED + ONE_IS_SILENT, "stalled", [2]),
    "torchrun restarts, and finishes": (RESTARTED + steps(), None, []),
    "two launches": (raised(1) + torchrun_ends([-15, 1], pids=1) + ONE_IS_SILENT, "stalled", [2]),
    "the second launch finishes": (BANNER + ONE_RAISES + BANNER + steps(), None, []),
    "two hosts' logs, one after the other": (
        BANNER
        + raised(1)
        + torchrun_ends([-15, 1])
        + BANNER
        + raised(2, CLOSED)
        + torchrun_ends([1, -15], first=2, host="gpu02"),
        "crashed",
        [1],
    ),
    "two of mpirun": (open_mpi_signal(1) + steps() + open_mpi_signal(0), "crashed", [0]),
    "a requeued job": (cancelled("PREEMPTION") + steps() + raised(3), "crashed", [3]),
}

FILES = {
    "a log for each rank": (
        {f"rank{n}.log": steps() + raised(None, TIMED_OUT) * (n != 1) for n in range(3)},
        "stalled",
        [1],
    ),
    "a log for each host": (
        {
            "node_rank0.log": each(gives_up, [0, 1]) + torchrun_ends([-6, -6]),
            "node_rank1.log": gives_up(2) + torchrun_ends([-6, -15], first=2, host="gpu02"),
        },
        "stalled",
        [3],
    ),
    "torchrun's own folders": (
        {"attempt_9/0/stderr.log": raised(0), "attempt_10/1/stderr.log": raised(1)},
        "crashed",
        [1],
    ),
    "the program is no log": ({"job.out": steps(), "notes.md": ONE_RAISES}, None, []),
}

DUMPS = {
    "one is behind": (dumps([SUM] * 5, [SUM] * 4, [SUM] * 5), "stalled", [1]),
    "one has made no dump": (dumps([SUM] * 5, [SUM] * 5, None), "stalled", [2]),
    "two have made none": (dumps([SUM], None, None, [SUM]), "undecided", []),
    "they agree": (dumps([SUM] * 5, [SUM] * 5), None, []),
    "another call": (dumps([SUM, SHARE], [SUM, SUM], [SUM, SUM]), "mismatch", [0]),
    "another size": (dumps([SUM], [SUM], [("all_reduce", 9)]), "mismatch", [2]),
    "behind a subgroup": (
        dumps([SUM] * 2, [SUM] * 2, [SUM, (*SUM, "2"), (*SUM, "2")], [SUM, (*SUM, "2")]),
        "stalled",
        [3],
    ),
    "behind a subgroup's first call": (
        dumps([SUM] * 2, [SUM] * 2, [SUM, (*SUM, "2")], [SUM]),
        "stalled",
        [3],
    ),
    "groups in another order": (
        dumps([SUM, (*SUM, "1")], [SUM, SUM], backend="nccl", unfinished=1, groups={"1": [0, 1]}),
        "deadlock",
        [0, 1],
    ),
    "all wait on their GPUs": (
        dumps([SUM] * 3, [SUM] * 3, backend="nccl", unfinished=2),
        "undecided",
        [],
    ),
    "written as the job was cancelled": (
        dumps([SUM] * 5, [SUM] * 4) | {"job.out": cancelled("TIME LIMIT")},
        "cancelled",
        [],
    ),
    "the log has the error": (
        dumps([SUM] * 5, [SUM] * 5, [SUM] * 4, [SUM] * 4) | {"job.out": ONE_RAISES},
        "crashed",
        [2],
    ),
    "the rank behind waits for a message": (
        dumps([SUM] * 2, [SUM], [SUM]) | {"job.out": raised(1, TIMED_OUT, inside="recv")},
        "stalled",
        [2],
    ),
}

CASES = {
    f"{family}: {name}": case
    for family in ("NCCL", "PYTHON", "LAUNCHERS", "HOROVOD", "ATTEMPTS", "FILES", "DUMPS")
    for name, case in globals()[family].items()
}
