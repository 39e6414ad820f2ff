"""Jobs that fail, or only seem to. Most skip torch, which takes seconds a rank to import."""

import ctypes
import multiprocessing
import os
import pdb
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ddp
from ddp.session import start_session
from ddp_watchdog.launch.launcher import detect_launch
from ddp_watchdog.launch.settings import is_restart, resolve_settings
from pauses import begin_pause, busy_pause, idle_pause


def at_round_three(fault, ranks, world=None):
    world = world or start_session(resolve_settings()).world
    for number in range(6):
        if number == 3 and world.rank in ranks:
            fault()
        world.barrier(f"round {number}")


def blocked():
    threading.Event().wait()  # blocked


def gil_held():
    ctypes.PyDLL(None).sleep(600)  # gil_held


def blocked_worker():
    worker = multiprocessing.get_context("fork").Process(target=blocked, daemon=True)
    worker.start()
    worker.join()  # blocked_worker


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)  # stopped


def raises():
    raise ValueError("unreadable sample")  # raises


def raises_with_own_hook():
    sys.excepthook = lambda *_: None
    raise ValueError("unreadable sample")  # raises_with_own_hook


def segfault():
    ctypes.string_at(0)  # segfault


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_beside_its_worker():
    multiprocessing.get_context("fork").Process(target=blocked).start()
    killed()


def raises_near_secrets():
    password = os.environ["API_TOKEN"]
    raise ValueError(f"<script>alert({len(password)})</script>\x1b[2J")


def stalls_once():
    if not is_restart():
        blocked()


def killed_once():
    if not is_restart():
        killed()


def exits():
    sys.exit(0)


def busy():
    busy_pause()


def busy_worker():
    worker = multiprocessing.get_context("fork").Process(target=busy)
    worker.start()
    worker.join()


def starved():
    """It shares one core with another user's program, as it were, at the lowest priority."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    lasts = begin_pause()
    # The shell exits at once, so that the loop is no child of this rank.
    subprocess.run(f"while [ -e pause-{os.getpid()} ]; do :; done &", shell=True, check=True)
    os.nice(19)
    while lasts():
        pass
    os.sched_setaffinity(0, cores)


def patient_phase():
    with ddp.phase("download", timeout_s=60):
        idle_pause()


def at_a_prompt():
    read_end, write_end = os.pipe()

    def type_at_last():
        idle_pause()
        os.write(write_end, b"continue\n")

    threading.Thread(target=type_at_last).start()
    pdb.Pdb(stdin=os.fdopen(read_end), stdout=sys.stdout).set_trace()
    return None


def workers_die_and_errors_are_logged():
    for target, end in ((blocked, "terminate"), (segfault, "join"), (raises, "join")):
        worker = multiprocessing.get_context("fork").Process(target=target)
        worker.start()
        time.sleep(0.1)
        getattr(worker, end)()
    try:
        raises()
    except ValueError:
        sys.excepthook(*sys.exc_info())


def waits_for_a_go():
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.2)  # waits_for_a_go


def healthy_until_told():
    world = start_session(resolve_settings()).world
    Path(f"running-{world.rank}").write_text(str(os.getpid()))
    while not any(world.exchange(Path("go").exists(), "poll")):
        time.sleep(0.02)


def large_messages_until_told():
    """Each rank is in a large allreduce nearly all the time."""
    world = start_session(resolve_settings()).world
    from mpi4py import MPI

    data = bytearray(2 << 20)
    Path(f"running-{world.rank}").write_text(str(os.getpid()))
    while True:
        with world.call("allreduce", "payload", size=len(data)):
            world.mpi.Allreduce(MPI.IN_PLACE, [data, MPI.INT32_T])
        if any(world.exchange(Path("go").exists() or is_restart(), "poll")):
            return


def rank_two_is_slow():
    world = start_session(resolve_settings()).world
    while not any(world.exchange(Path("go").exists(), "poll")):
        time.sleep(0.2 if world.rank == 2 else 0.02)


def everyone_raises():
    at_round_three(raises, range(99))


def blame_crosses_communicators():
    world = start_session(resolve_settings()).world
    other = world.duplicate("other")
    if world.rank == 2:
        blocked()
    (other if world.rank else world).barrier()


def lone_call():
    world = start_session(resolve_settings()).world
    other = world.duplicate("other")
    (other if world.rank else world).barrier()  # lone_call


def raises_before_a_last_barrier():
    world = start_session(resolve_settings()).world
    try:
        at_round_three(raises, [1], world)
    finally:
        world.barrier("cleanup")


def thread_raises():
    threading.Thread(target=raises).start()
    blocked()


def exits_with_an_error():
    world = start_session(resolve_settings()).world
    if world.rank == 1:
        sys.exit(3)  # exits_with_an_error
    while True:
        pass


def slow_to_start_and_then_blocked():
    if detect_launch().rank == 1:
        idle_pause()
    at_round_three(blocked, [1])


def looks_like_a_notebook():
    sys.modules["ipykernel"] = sys
    at_round_three(blocked, [1])


def spawned_workers():
    """As a script does that calls ddp.init() outside its guard."""
    import torch

    comm = ddp.init()
    for method in ("spawn", "forkserver"):
        data = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context=method)
        assert comm.allreduce(sum(data)) == 6 * comm.size


def loader_reads_a_file():
    import torch

    class Files:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return Path(f"data/{index}.npy").read_bytes() if (comm.rank, index) == (1, 2) else b""

    comm = ddp.init()
    list(torch.utils.data.DataLoader(Files(), num_workers=3))
    comm.barrier()


def last_update_differs():
    import torch

    comm = ddp.init()
    model = ddp.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        model(torch.ones(1, 2)).sum().backward()
        optimizer.param_groups[0]["lr"] = 0.2 if (comm.rank, step) == (2, 4) else 0.1
        optimizer.step()


def rank_zero_edits_after_training():
    import torch

    comm = ddp.init()
    from mpi4py import MPI

    for edit in (lambda p: p.data.zero_(), torch.nn.init.zeros_):
        model = ddp.DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(1, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        if comm.rank == 0:
            edit(model.module.bias)
    if comm.rank == 0:
        MPI.Finalize()


def mismatch():
    import torch

    comm = ddp.init()
    if comm.rank == 0:
        comm.broadcast(torch.zeros(3))  # mismatch
    comm.allreduce(torch.zeros(3), label="loss")


def stray_barrier():
    world = start_session(resolve_settings()).world
    if world.rank == 0:
        world.barrier()  # stray_barrier
    world.barrier()
    world.exchange(None, "metrics")


def stall_beside_a_compiled_allreduce():
    import torch

    comm = ddp.init()
    for number in range(40):
        if number == 30 and comm.rank == 1:
            blocked()
        comm.allreduce(torch.zeros(3), label="loss")


def stall_inside_backward():
    import torch

    comm = ddp.init()
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model = ddp.DistributedDataParallel(layers, bucket_cap_mb=1e-6)
    if comm.rank == 1:
        layers[0].weight.register_hook(lambda _: blocked())
    model(torch.ones(1, 2)).sum().backward()


if __name__ == "__mp_main__":
    assert ddp.init().size > 1
if __name__ == "__main__":
    *how, name = sys.argv[1:]
    if how:  # rank-N
        at_round_three(globals()[name], [int(how[0].removeprefix("rank-"))])
    else:
        globals()[name]()
