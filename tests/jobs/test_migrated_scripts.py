"""A script for torchrun with one line changed, started in the right way and in the old one."""

import pytest
import torch

from launching import PROGRAMS, QUICK
from torch_jobs import free_port

ORIGINAL = PROGRAMS / "like_nanogpt.py"
ENV = QUICK | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture
def migrated(tmp_path):
    call, path = 'init_process_group(backend="gloo")', tmp_path / "train.py"
    path.write_text(ORIGINAL.read_text().replace(call, f"import ddp; ddp.torch_backend.{call}"))
    return path


def torchrun(start, processes, *arguments):
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [f"--nproc-per-node={processes}", *place, *arguments]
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
