"""A script for torchrun with one line changed, started in the right way and in the old one."""

import pytest
import torch

from launching import PROGRAMS, QUICK
from ports import store_options

ORIGINAL = PROGRAMS / "like_nanogpt.py"
ENV = QUICK | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def migrated(tmp_path):
    call, path = 'init_process_group(backend="gloo")', tmp_path / "train.py"
    path.write_text(ORIGINAL.read_text().replace(call, f"import ddp; ddp.torch_backend.{call}"))
    return path


def torchrun(start, processes, *arguments):
    command = [f"--nproc-per-node={processes}", *store_options(), *arguments]
    return start(command, ranks=0, env=ENV, program="torchrun")


@pytest.mark.repeat
@pytest.mark.heavy
def test_under_ddp_run_it_ends_with_the_weights_of_torchrun_on_gloo(start, tmp_path, migrated):
    torchrun(start, 2, ORIGINAL, "gloo.pt").succeed()
    command = ["run", "-n", 2, "--", "python", migrated, "ours.pt"]
    start(command, ranks=0, env=ENV, program="ddp").succeed()
    ours, gloos = (torch.load(tmp_path / name) for name in ("ours.pt", "gloo.pt"))
    torch.testing.assert_close(ours, gloos, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "ddp.train"],
        pytest.param(["train.py", "ours.pt"], marks=pytest.mark.repeat),
        pytest.param(
            ["--no-python", "python", "-c", "import ddp.horovod as hvd; hvd.init()"],
            marks=pytest.mark.repeat,
        ),
    ],
    ids=["trainer", "backend", "horovod"],
)
def test_under_torchrun_it_is_refused_once(start, migrated, arguments):
    job = torchrun(start, 2, *arguments).finish()
    assert job.returncode != 0
    assert job.output.count("ddp: torchrun started 2 processes") == 1, job.output
    assert "`ddp run -n 2" in job.output and "`ddp watch" in job.output
    assert not job.run_dir.exists()


def test_lone_copies_under_a_bare_mpirun_are_warned_of_once(start):
    job = start(["-c", "import ddp"], ranks=2).succeed()
    assert job.output.count("ddp: warning: the launcher started 2 ranks") == 1


@pytest.mark.parametrize(
    "rest",
    [
        "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI",
        "raise ValueError",
        pytest.param(
            "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), "
            "rank=0, world_size=1); d.destroy_process_group()",
            marks=pytest.mark.versions,
        ),
    ],
    ids=["mpi4py", "raises", "torch"],
)
def test_a_script_that_joins_in_its_own_way_or_fails_is_not(start, rest):
    place = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    job = start(["-c", f"import ddp; {rest}"], ranks=0, env=ENV | place).finish()
    assert (job.returncode != 0, "ddp:" in job.output) == ("raise" in rest, False), job.output
