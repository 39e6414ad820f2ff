"""The ranks that an allocation gets. The variables and listings are shaped like SLURM 22.05's."""

import os

import pytest

from ddp_launch import allocation
from ddp_launch.allocation import gpus_in, plan_ranks, step_options
from ddp_launch.run.placement import place
from ddp_watchdog.launch import slurm
from ddp_watchdog.launch.hosts import Slots
from ddp_watchdog.model.errors import UsageError

NODES = ["n08", "n09", "n10"]
NO_GPUS = {"n[08-10]": ""}
UNEQUAL = {"n08": "gpu:a100:1(IDX:3)", "n[09-10]": "gpu:a100:2(IDX:0-1)"}


def listing(job, resources):
    lines = [f"     Nodes={nodes} CPU_IDs=0-31 Mem=0 GRES={it}" for nodes, it in resources.items()]
    return "\n".join([f"JobId={job} JobName=ddp", "   NumNodes=3", *lines, "   Nice=0", "", ""])


@pytest.fixture
def allocate(monkeypatch):
    """Three whole nodes, on which SLURM counts a task for each CPU."""

    def allocate(resources, **variables):
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)
        usual = {"JOB_ID": 7, "JOB_NODELIST": "n[08-10]"}
        usual |= {"JOB_CPUS_PER_NODE": "32(x3)", "TASKS_PER_NODE": "32(x3)"}
        for name, value in (usual | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        others_of_its_array = listing(71, {"n[08-10]": "gpu:4(IDX:4-7)"})
        monkeypatch.setattr(slurm, "output_of", lambda _: "\n".join(NODES))
        monkeypatch.setattr(
            allocation, "output_of", lambda _: others_of_its_array + listing(7, resources)
        )

    return allocate


def placed(plan, left_out=()):
    hosts = place(plan.ranks, [Slots(*node) for node in plan.room.items()], plan.per_host, left_out)
    return [hosts.get(node, 0) for node in NODES]


@pytest.mark.parametrize(
    ("resources", "variables", "counts", "words"),
    [
        (NO_GPUS, {}, [1, 1, 1], "3 ranks: one on each node"),
        (NO_GPUS, {"CPUS_PER_TASK": 4}, [1, 1, 1], "give --ntasks-per-node"),
        (UNEQUAL, {}, [1, 2, 2], "5 ranks: one for each GPU."),
        (UNEQUAL, {"JOB_CPUS_PER_NODE": "1(x3)"}, [1, 2, 2], "one for each GPU"),
        ({"n08": "(null)", "n[09,10]": "gpu:1(IDX:0)"}, {}, [0, 1, 1], "1 node without a GPU"),
        ({}, {"GPUS_ON_NODE": 2}, [2, 2, 2], "one for each GPU"),
        (UNEQUAL, {"NTASKS": 3}, [1, 1, 1], "as --ntasks asks"),
        (UNEQUAL, {"NTASKS": 5}, [1, 2, 2], "as --ntasks asks"),
        (UNEQUAL, {"NTASKS": 9, "NTASKS_PER_NODE": 3}, [3, 3, 3], "as --ntasks-per-node asks"),
        (NO_GPUS, {"NTASKS_PER_NODE": 3}, [3, 3, 3], "as --ntasks-per-node asks"),
        (NO_GPUS, {"NTASKS": 5, "NTASKS_PER_NODE": 2}, [2, 2, 1], "as --ntasks asks"),
        (UNEQUAL, {"NTASKS": 10, "NTASKS_PER_GPU": 2}, [2, 4, 4], "2 for each GPU"),
    ],
)
def test_the_users_count_wins_then_the_gpus_then_the_nodes(
    allocate, resources, variables, counts, words
):
    allocate(resources, **variables)
    plan = plan_ranks(None, None)
    assert placed(plan) == counts
    assert words in str(plan)


def test_our_own_flags_beat_the_allocation(allocate):
    allocate(UNEQUAL, NTASKS=9, NTASKS_PER_NODE=3)
    assert placed(plan_ranks(4, None)) == [2, 1, 1]
    allocate(UNEQUAL)
    assert placed(plan_ranks(None, 4)) == [4, 4, 4]


@pytest.mark.parametrize(
    ("resources", "variables", "each"),
    [
        (NO_GPUS, {}, 1),
        (NO_GPUS, {"NTASKS": 9, "NTASKS_PER_NODE": 3}, 3),
        ({"n[08-10]": "gpu:4(IDX:0-3)"}, {}, 4),
    ],
)
def test_a_spare_node_stays_free_until_it_stands_in(allocate, resources, variables, each):
    allocate(resources, **variables)
    plan = plan_ranks(None, None, spare_nodes=1)
    assert (placed(plan), placed(plan, ["n09"])) == ([each, each, 0], [each, 0, each])
    with pytest.raises(UsageError, match="fewer spare"):
        plan_ranks(None, None, spare_nodes=3)


@pytest.mark.parametrize(
    ("resources", "count"),
    [
        ("gpu:2", 2),
        ("gpu", 1),
        ("gpu:a100", 1),
        ("nic:3,gpu:a100:4", 4),
        ("gpu(IDX:0-2,5)", 4),
        ("gpu:3(CNT:3)", 3),
        ("gpu:a100:2(IDX:0,2),gpu:1g.5gb:1(IDX:4),nic:2(CNT:2)", 3),
        ("shard:8(IDX:0),gpu_mem:16,vgpu:2", 0),
    ],
)
def test_gpus_are_counted_in_every_spelling(resources, count):
    assert gpus_in(resources) == count


def test_srun_is_told_of_unequal_nodes_and_of_too_few_cpus(allocate):
    allocate(UNEQUAL, JOB_CPUS_PER_NODE="2,1,2")
    assert step_options({"n08": 2, "n10": 2})[-1] == "--ntasks-per-node=2"
    assert step_options({"n08": 1, "n09": 2}) == [
        "--distribution=arbitrary",
        "--nodelist=n08,n09,n09",
        "--overcommit",
    ]


def test_a_heterogeneous_job_is_refused_unless_the_user_places_the_ranks(allocate):
    allocate(NO_GPUS, HET_SIZE=2)
    with pytest.raises(UsageError, match="heterogeneous"):
        plan_ranks(4, None)
    assert plan_ranks(4, None, hosts_named=True) is None


@pytest.mark.parametrize("words", ["--directive hetjob", "--directive :", "-N 1 : -N 2"])
def test_ddp_sbatch_refuses_a_second_component(ddp_main, words):
    result = ddp_main("sbatch", *words.split(), "--", "true")
    assert (result.returncode, result.stdout) == (2, "")
    assert "heterogeneous" in result.stderr


@pytest.mark.parametrize(
    ("options", "tasks"),
    [
        ("-N 2", []),
        ("--gpus a100:4", ["--ntasks-per-node=4"]),
        ("--directive gres=gpu:2", ["--ntasks-per-node=2"]),
        ("--gpus 4 -n 2", ["--ntasks=2"]),
        ("--gpus 4 --directive ntasks-per-gpu=2", ["--ntasks-per-gpu=2"]),
    ],
)
def test_ddp_sbatch_asks_for_a_task_for_each_gpu_unless_told(ddp_main, options, tasks):
    script = ddp_main("sbatch", *options.split(), "--", "true").stdout
    assert [word for word in script.split() if word.startswith("--ntasks")] == tasks
