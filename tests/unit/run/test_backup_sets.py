"""From what the ranks left in memory to a checkpoint."""

import os

import pytest

from ddp_launch.checkpoint_store import Store, part_name, step_of, write_synced
from ddp_launch.helper.slots import HEADER, START, Copy, Extent, Owner, copy_in
from ddp_launch.run.recovery import newest_whole


def held(steps_by_rank, folder="a"):
    return [
        (f"host {rank}", Copy(Owner(folder, rank, len(steps_by_rank), ()), step, (), None))
        for rank, steps in enumerate(steps_by_rank)
        for step in steps
    ]


@pytest.mark.parametrize(
    ("steps_by_rank", "step", "lost"),
    [
        ([(8, 9), (9, 8)], 9, []),
        ([(8, 9), (8,)], 8, []),  # rank 1 died while copying step 9
        ([(8, 9), ()], 0, [1]),
        ([(9,), (8,)], 0, []),
    ],
)
def test_only_a_step_that_every_rank_has_is_taken(steps_by_rank, step, lost):
    (backup,) = newest_whole(held(steps_by_rank))
    assert (backup.step, backup.lost) == (step, lost)
    parts = [(host, copy.step) for host, copy in backup.parts]
    assert parts == ([("host 0", step), ("host 1", step)] if step else [])


def test_a_partners_copy_stands_in_for_those_of_a_lost_host():
    """Rank 1's copy of step 9 was still on its way."""
    at_partner = [("host 2", Copy(Owner("a", 1, 3, ()), 8, (), None))]
    (backup,) = newest_whole(held([(8, 9), (), (8, 9)]) + at_partner)
    assert (backup.step, [host for host, _ in backup.parts]) == (8, ["host 0", "host 2", "host 2"])


def test_each_folder_has_its_own_step():
    found = newest_whole(held([(3,), (3,)], "a") + held([(5,), (5,)], "b"))
    assert {backup.folder: backup.step for backup in found} == {"a": 3, "b": 5}


def test_a_slot_that_is_empty_or_being_written_holds_nothing(tmp_path):
    owner = Owner("a", 0, 1, ())
    with (tmp_path / "slot").open("w+b") as file:
        slot = file.fileno()
        assert copy_in(slot, owner) is None
        os.pwrite(slot, HEADER.pack(0, 100, 20), 0)
        assert copy_in(slot, owner) is None
        os.pwrite(slot, HEADER.pack(7, 100, 20), 0)
        copy = copy_in(slot, owner)
    assert (copy.step, copy.manifest) == (7, Extent(copy.part[0].path, START + 100, 20))


def test_a_recovered_checkpoint_replaces_only_its_own_kind(tmp_path):
    store = Store(tmp_path)
    for step, commit in ((2, store.commit), *((s, store.commit_recovered) for s in (3, 5))):
        (partial := tmp_path / ".new.partial").mkdir()
        sums = {part_name(0): write_synced(partial / part_name(0), b"weights")}
        commit(partial, {"step": step, "ranks": 1}, sums)
    assert [step_of(path) for path in store.newest_first()] == [5, 2]
    assert Store(tmp_path).has_step(5)
    (tmp_path / "step-00000005" / part_name(0)).write_bytes(b"damaged")
    assert not Store(tmp_path).has_step(3)
