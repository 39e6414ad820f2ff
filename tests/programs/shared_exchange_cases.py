"""Allreduces before and after a group changes to the compiled loops."""

import functools
import gc
import itertools
import os
import sys
import threading
import time
from unittest import mock

import pytest
import torch

import ddp
from cases import run_cases
from ddp.comm.core.argument_check import line_numbers
from ddp.comm.core.header_exchange import MpiHeaderExchange
from ddp.comm.ops import allreduce, compiled, small_sums
from ddp.comm.ops.shared_exchange import GatheredHeaderExchange, SharedHeaderExchange
from ddp_watchdog.model.frames import users_lines

WORLD = ddp.init()._group
RANK, SIZE = WORLD.rank, WORLD.size
ONE_HOST, TWO_HOSTS = [[0, 1, 2]], [[0, 1], [2]]
_numbers = itertools.count()


def on_hosts(hosts):
    """Return a communicator that believes its ranks to lie on those hosts."""
    group = WORLD.duplicate(f"copy {next(_numbers)}")
    group.hosts = hosts
    return ddp.Communicator(group, RANK)


def warmed_up(hosts, compiles=True):
    """Return a communicator that has made enough allreduces to try the compiled loops."""
    comm = on_hosts(hosts)
    loops = compiled.compiled_loops if compiles else compiled.compiled_loops.__wrapped__
    # One rank without a compiler is enough to keep all on Python.
    compiler = {} if compiles or RANK else {"CC": "false"}
    with (
        mock.patch.dict(os.environ, compiler),
        mock.patch("ddp.comm.ops.shared_exchange.compiled_loops", loops),
    ):
        for _ in range(allreduce.COMPILE_AFTER_CALLS):
            assert comm.allreduce(torch.ones(())) == SIZE
    compiled_kind = SharedHeaderExchange if hosts == ONE_HOST else GatheredHeaderExchange
    assert type(comm._group.header_exchange) is (compiled_kind if compiles else MpiHeaderExchange)
    return comm


def on_each_exchange(case):
    return functools.wraps(case)(lambda: [case(warmed_up(h)) for h in (ONE_HOST, TWO_HOSTS)])


def values(rank, count, dtype):
    found = torch.randn(count, generator=torch.Generator().manual_seed(rank), dtype=torch.float64)
    if not dtype.is_floating_point:
        return (found * 2**29).to(dtype)  # their sums and products wrap
    found[rank + 1 : rank + 3] = torch.tensor([torch.nan, torch.inf])[: max(count - rank - 1, 0)]
    return found.to(dtype)


def case_the_bits_are_the_same_for_every_dtype_op_and_size():
    for hosts, counts in ((ONE_HOST, (1, 7, 33, 2_001, 20_011, 500_003)), (TWO_HOSTS, (1, 7, 16))):
        in_c, in_python = warmed_up(hosts), warmed_up(hosts, compiles=False)
        for dtype, op, count in itertools.product(small_sums.TYPES, small_sums.OPS, counts):
            if op == "mean" and not dtype.is_floating_point:
                continue
            rows = torch.stack([values(rank, count, dtype) for rank in range(SIZE)])
            expected = getattr(rows, {"min": "amin", "max": "amax"}.get(op, op))(0).to(dtype)
            pythons = in_python.allreduce(rows[RANK].clone(), op)
            torch.testing.assert_close(pythons, expected, equal_nan=True)
            for _ in ("plans it", "follows the plan"):
                ours = in_c.allreduce(rows[RANK].clone(), op)
                torch.testing.assert_close(ours, pythons, rtol=0, atol=0, equal_nan=True)


@on_each_exchange
def case_a_planned_call_is_still_checked_and_moves_no_data(comm):
    for count in (4, 100_000):
        ones = torch.ones(count)
        for odd_call in (
            functools.partial(comm.allreduce, torch.ones(5)),
            functools.partial(comm.allreduce, ones.int()),
            functools.partial(comm.allreduce, ones.clone(), "max"),
            functools.partial(comm.allreduce, ones.clone(), label="other"),
            comm.barrier,
        ):
            odd_call()
            assert comm.allreduce(ones.clone()).eq(SIZE).all()
            with pytest.raises(ddp.MismatchError, match="rank 1 called"):
                odd_call() if RANK == 1 else comm.allreduce(ones)
            assert ones.eq(1).all()
    for _ in ("from a new line, in Python", "in C"):
        WORLD.journal.step = 7 + (RANK == 2)
        with pytest.raises(ddp.MismatchError, match="at step 8"):
            comm.allreduce(torch.ones(4))
        WORLD.journal.step = None if RANK else 7
        assert comm.allreduce(torch.ones(4)).eq(SIZE).all()
    WORLD.journal.step = None


def case_a_group_too_large_to_gather_its_headers():
    for hosts in (ONE_HOST, TWO_HOSTS):
        with mock.patch("ddp.comm.core.header_exchange._MOST_TO_GATHER", 2):
            comm = on_hosts(hosts)
        for _ in range(allreduce.COMPILE_AFTER_CALLS + 1):
            assert comm.allreduce(torch.tensor(RANK + 0.5)) == 4.5
            with pytest.raises(ddp.MismatchError, match="rank 2 called"):
                comm.allreduce(torch.ones(1 + RANK // 2))
        assert isinstance(comm._group.header_exchange, SharedHeaderExchange) == (hosts == ONE_HOST)


@on_each_exchange
def case_swapped_lines_are_still_noticed(comm):
    def loss():
        comm.allreduce(torch.ones(()))

    def accuracy():
        comm.allreduce(torch.ones(()))

    with mock.patch.object(comm._group, "warn") as warn:
        # By the second round, C knows the lines.
        for metric in (loss, accuracy, *(loss, accuracy)[:: -1 if RANK else 1]):
            metric()
    assert "different orders" in warn.call_args.args[0]


@on_each_exchange
def case_c_finds_the_lines_that_python_finds(comm):
    def lines_of_caller():
        return line_numbers(users_lines())

    def direct():
        return comm.allreduce(torch.ones(())), lines_of_caller()

    def in_a_generator():
        yield comm.allreduce(torch.ones(())), lines_of_caller()

    def behind_a_library():
        return torch.no_grad()(direct)()

    comm.allreduce(torch.ones(()))
    (plan,) = comm._group.plans.values()
    for call in (direct, lambda: next(in_a_generator()), behind_a_library):
        with mock.patch.object(plan, "run", wraps=plan.run) as run:
            expected = [call()[1] for _ in range(3)]
        # The first call from a new line may be Python's.
        assert [each.args[1] for each in run.call_args_list[-2:]] == expected[-2:]


@on_each_exchange
def case_c_keeps_no_reference_and_loses_no_error(comm):
    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.numel and not interrupted:
                interrupted.append(True)
                raise KeyboardInterrupt
            return function(*args, **(kwargs or {}))

    def references_after(calls):
        for _ in range(calls):
            comm.allreduce(zeros)
        gc.collect()
        (plan,) = comm._group.plans.values()
        held = zeros, zeros.dtype, zeros.layout, torch.Tensor, plan, plan.thread_log
        return [sys.getrefcount(each) for each in (*held, sys._getframe(), sys._getframe().f_code)]

    zeros, interrupted = torch.zeros(4), []
    assert references_after(3) == references_after(100)
    with pytest.raises(KeyboardInterrupt), Interrupting():
        comm.allreduce(zeros)


@on_each_exchange
def case_a_forked_child_cannot_repeat_a_call(comm):
    call = functools.partial(comm.allreduce, torch.ones(()), label="planned")
    call()
    if not (child := os.fork()):
        try:
            call()
        finally:
            os._exit(int(sys.exc_info()[0] is not ddp.UsageError))
    assert os.waitpid(child, 0)[1] == 0


@on_each_exchange
def case_late_ranks_other_threads_and_other_layouts(comm):
    for turn, count in enumerate((6, 6, 6, 6, 900_000, 900_000, 900_000, 900_000)):
        mine = torch.arange(count, dtype=torch.float64) * (RANK + 1)
        way = (RANK + turn) % 4
        if way == 1:
            time.sleep(0.02)
        elif way == 2:
            mine = mine.repeat_interleave(2)[::2] if turn % 2 else torch._neg_view(-mine)
        if way == 3:
            (thread := threading.Thread(target=comm.allreduce, args=[mine])).start()
            thread.join()
        else:
            comm.allreduce(mine)
        assert torch.equal(mine, torch.arange(count, dtype=torch.float64) * 6)


@on_each_exchange
def case_a_wait_lets_the_programs_own_messages_move(comm):
    from mpi4py import MPI

    message = torch.full([3_000_000], float(RANK)).numpy()
    every_other = MPI.FLOAT.Create_vector(len(message) // 2, 1, 2).Commit()  # the sender must pack
    request = MPI.REQUEST_NULL
    if RANK == 0:
        request = MPI.COMM_WORLD.Isend([message, 1, every_other], 1)
    elif RANK == 1:
        MPI.COMM_WORLD.Recv([message, 1, every_other], 0)
        assert not message[::2].any()
    comm.allreduce(torch.ones(()))
    request.Wait()


@on_each_exchange
def case_the_journal_has_each_call(comm):
    from ddp_watchdog.journal.reader import JournalReader

    group = comm._group
    WORLD.journal.step = 12
    for _ in range(3):
        comm.allreduce(torch.ones(5), label="loss")
    WORLD.journal.step = None
    facts = JournalReader(WORLD.journal._files).read().facts
    last = allreduce.COMPILE_AFTER_CALLS + 3
    assert facts["counts"][group.name][:2] == (last, last)
    assert facts["waits"] == ()
    calls = facts["recent"][-3:]
    assert [call.seq for call in calls] == [last - 2, last - 1, last]
    assert all(call.ended >= call.started > 0 for call in calls)
    assert len({call._replace(seq=0, started=0, ended=0) for call in calls}) == 1
    assert (calls[-1].label, calls[-1].step, calls[-1].comm) == ("loss", 12, group.name)


run_cases(globals())
