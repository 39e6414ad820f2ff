"""Copies of the data have no name, and another process takes only the file that was meant."""

import os
import tempfile
from contextlib import closing

import numpy as np
import pytest

from ddp import UsageError
from ddp.train.common.options import Options
from ddp.train.data.array_files import locate_arrays
from ddp.train.data.files import read_files
from ddp.train.data.scratch import Scratch
from user_files import save_table


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with closing(Scratch()) as scratch:
        yield scratch


def test_no_copy_has_a_name_even_while_it_is_in_use(tmp_path, scratch):
    np.savez_compressed(tmp_path / "a", x_train=np.eye(3), y_train=np.arange(3))
    arrays = locate_arrays(tmp_path / "a.npz", scratch)
    table, _ = read_files(save_table(tmp_path / "t.csv"), Options(target="kind"), scratch, None)
    for stored in (*arrays.values(), *table.values()):
        assert os.readlink(stored.file).startswith(str(tmp_path / "scratch"))
    assert not os.listdir(tmp_path / "scratch")
    mapped = arrays["x_train"].map()
    scratch.close()
    assert mapped.tolist() == np.eye(3).tolist()


def test_a_copy_is_lent_only_by_the_process_that_has_it(scratch):
    scratch.append("x", np.arange(3))
    assert scratch.arrays["x"].in_process(os.getpid()).map().tolist() == [0, 1, 2]
    with pytest.raises(OSError, match="/proc/"):
        scratch.arrays["x"]._replace(identity=(0, 0)).in_process(os.getpid())


def test_a_full_disk_is_named(scratch, monkeypatch):
    with open("/dev/full", "wb", buffering=0) as full:
        monkeypatch.setattr(scratch, "new_file", lambda: full)
        with pytest.raises(UsageError, match=r"No space left.*\nSet TMPDIR"):
            scratch.append("x", np.arange(3))
