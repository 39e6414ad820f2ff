"""Which call a stack is in. The frames of NCCL and Horovod are written from their sources."""

import pytest

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.sources.stacks.calls import call_in_python, call_in_symbols, is_library_thread

USERS = Frame("/project/train.py", 41, "main")
C10D = "torch/distributed/distributed_c10d.py"
MPI_OPS = "horovod/torch/mpi_ops.py"


def below_user(*frames):
    return (*(Frame(f"/env/site-packages/{file}", 1, name) for file, name in frames), USERS)


@pytest.mark.parametrize(
    ("frames", "op"),
    [
        ([(C10D, "broadcast"), (C10D, "broadcast_object_list")], "bcast"),
        (
            [(C10D, "all_gather_into_tensor"), ("torch/c10d_logger.py", "wrapper")],
            "allgather",
        ),
        ([(C10D, "reduce_scatter_tensor")], "reduce_scatter"),
        ([(C10D, "recv")], "recv"),
        ([("torch/distributed/rendezvous.py", "_create"), (C10D, "init_process_group")], "init"),
        ([("torch/nn/parallel/distributed.py", "_distributed_broadcast_coalesced")], "bcast"),
        ([(MPI_OPS, "synchronize"), (MPI_OPS, "allreduce_")], "allreduce"),
        ([(MPI_OPS, "synchronize"), ("horovod/torch/optimizer.py", "step")], "allreduce"),
        ([(MPI_OPS, "synchronize"), ("horovod/torch/functions.py", "broadcast_object")], "bcast"),
        ([(MPI_OPS, "synchronize")], "wait"),
        ([("torch/nn/parallel/distributed.py", "forward")], None),
        ([("torch/nn/parallel/distributed.py", "__init__")], None),
        ([("urllib3/connection.py", "send")], None),
    ],
)
def test_python_frames_name_the_call(frames, op):
    call, _ = call_in_python(below_user(*frames))
    assert (call and call.op) == op


def test_the_users_code_inside_a_call_is_outside_it():
    stack = (Frame("/project/model.py", 7, "__reduce__"), *below_user((C10D, "all_gather_object")))
    assert call_in_python(stack) == (None, stack)


def test_a_loop_that_only_tests_is_a_wait_and_one_that_works_is_not(tmp_path):
    lines = ["while not r.Test():", "    time.sleep(0.1)", "while not r.Test():", "    work()"]
    (path := tmp_path / "loop.py").write_text("\n".join(lines))
    found = [call_in_python((Frame(str(path), line, "f"),)) for line in (1, 2, 3, 4)]
    assert [call and call.op for call, _ in found] == ["wait", "wait", None, None]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("symbols", "line", "op"),
    [
        (["opal_progress", "PMPI_Recv", "PMPI_Allreduce"], "", "allreduce"),
        (["PMPI_Mprobe"], "data = receive(comm)", "recv"),
        (["PMPI_Bcast"], "total = comm.allreduce(loss)", "allreduce"),
        (["PMPI_Bcast"], "comm.Bcast(x) if first else comm.allreduce(x)", "bcast"),
        (["PMPI_Waitall"], "", "wait"),
        (["PMPI_Init_thread"], "", "init"),
        (["usleep", "ompi_mpi_finalize"], "", "finalize"),
        (["opal_progress", "ompi_request_default_wait"], "", "wait"),
        (["c10d::Reducer::finalize_backward"], "", "allreduce"),
        (["c10d::ProcessGroupGloo::RecvWork::wait"], "", "recv"),
        (["c10d::ProcessGroupNCCL::WorkNCCL::wait"], "", "wait"),
        (["ncclCommInitRankConfig", "c10d::ProcessGroupNCCL::allreduce"], "", "init"),
        (["cuStreamSynchronize", "at::native::_local_scalar_dense_cuda"], "", "wait"),
        (["sched_yield", "horovod::torch::WaitAndClear"], "", "wait"),
        (["c10::ivalue::Future::wait"], "", None),
        (["sem_wait", "lock_PyThread_acquire_lock"], "comm.allreduce(queue.get())", None),
    ],
)
def test_compiled_frames_name_the_call(symbols, line, op):
    call = call_in_symbols(symbols, line=line)
    assert (call and call.op) == op


def test_gloos_own_thread_names_an_asynchronous_call_only_for_a_rank_that_waits_for_it():
    threads = [["gloo::broadcast", "c10d::AsyncBroadcastWork::run"], ["gloo::Loop::run"]]
    assert call_in_symbols(["c10d::Work::wait"], threads).op == "bcast"
    assert call_in_symbols(["clock_nanosleep"], threads) is None
    assert all(map(is_library_thread, threads))
    assert not is_library_thread(["sgemm", "at::native::mm"])
