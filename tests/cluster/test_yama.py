"""Who may trace a watched rank under Yama, which Debian's kernel in the emulator has."""

import json

import pytest

from emulator import run_in_guest
from launching import PROGRAMS

pytestmark = [pytest.mark.rdma, pytest.mark.alone, pytest.mark.repeat]

# Root may trace anything, unless it gives that capability up. With its single-copy transfers, Open
# MPI opens each rank to all of its owner's processes.
SCRIPT = f"""
echo 1 > /proc/sys/kernel/yama/ptrace_scope
export DDP_START_TIMEOUT=600 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
plain() {{ setpriv --bounding-set -sys_ptrace "$@"; }}
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_osc=sm UCX_TLS=tcp  # or UCX opens it too
for copies in '^cma' cma; do
    mkdir "$copies"; cd "$copies"
    DDP_RUN_DIR=run DDP_HANG_TIMEOUT=20 OMPI_MCA_smsc=$copies plain mpirun --oversubscribe -n 2 \\
        python -m ddp.watch {PROGRAMS / "exits.py"} stalls > output.txt 2>&1 &
    until [ -s stalled ] || ! kill -0 $!; do sleep 1; done
    plain sh -c ": < /proc/$(cat stalled)/mem"; echo $? > outsider.status
    wait; cd ..
done
"""


def test_a_rank_is_open_to_its_watchdog_and_to_others_only_as_mpi_has_it(tmp_path):
    guest = run_in_guest(tmp_path, SCRIPT, deadline_s=900)
    for copies, is_open in (("^cma", False), ("cma", True)):
        output = (guest / copies / "output.txt").read_text()
        assert ((guest / copies / "outsider.status").read_text() == "0\n") == is_open, output
        stalled = json.loads((guest / copies / "run/report.json").read_text())["ranks"][1]
        assert stalled["waits_on"]["kind"] == "sleep", output  # which only a tracer can read
