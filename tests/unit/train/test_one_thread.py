"""The arithmetic between messages stays out of torch's pool of threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ddp.comm.paths.one_thread import on_one_thread


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_only_the_calling_thread_loses_its_pool():
    @on_one_thread
    def own_and_others():
        with ThreadPoolExecutor() as other:
            return torch.get_num_threads(), other.submit(torch.get_num_threads).result()

    assert own_and_others() == (1, 3)
    assert torch.get_num_threads() == 3


def test_a_new_thread_has_no_pool_inside_and_gets_it_back_after_an_error():
    @on_one_thread
    def fail():
        torch.ones(1 << 17).add_(1)  # at which torch sets up a new thread
        raise ValueError(torch.get_num_threads())

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(fail).exception().args == (1,)
        assert thread.submit(torch.get_num_threads).result() == 3
