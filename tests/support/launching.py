"""Runs real MPI jobs under a deadline, and accounts for what they leave behind."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

PROGRAMS = Path(__file__).parents[1] / "programs"
EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK_START = PROGRAMS / "quick_start"
QUICK = {"PYTHONPATH": str(QUICK_START)}
RANKS_MAY_SHARE_A_GPU = {"PYTHONPATH": str(PROGRAMS / "shared_gpu")}
BIN = Path(sys.executable).parent
PATIENCE = float(os.environ.get("TEST_PATIENCE", 1))  # stretches deadlines, for a busy machine
_SMALL_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def job_environment(bin_dir=BIN):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("DDP_", "OMP_"))}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # or every rank would compile our source
    return inherited | _SMALL_MACHINE | {"PATH": f"{bin_dir}{os.pathsep}{os.environ['PATH']}"}


class Job:
    """`python ARGUMENTS` on some ranks, in `folder`, with `folder/run` as its run folder.

    A variable in `env` that is None is left unset.
    """

    def __init__(
        self, folder, arguments, ranks, env=None, prefix=(), bin_dir=BIN, program="python"
    ):
        self.folder, self.run_dir = folder, folder / "run"
        self._mark = uuid.uuid4().hex
        self._log = folder / f"output-{self._mark}.txt"
        launcher = ["mpirun", "-n", str(ranks)] if ranks else []
        ours = {"TEST_JOB": self._mark, "DDP_RUN_DIR": str(self.run_dir)}
        # An mpirun that was killed leaves a folder in /tmp, which stops the next one with its pid.
        ours["PRTE_MCA_prte_tmpdir_base"] = own = str(folder / f"mpirun-{self._mark[:8]}")
        # Open MPI names its shared memory by 16 bits of a hash, so two jobs can get the same.
        ours |= {"OMPI_MCA_btl_sm_backing_directory": own} if ranks and not prefix else {}
        env = job_environment(bin_dir) | ours | (env or {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *launcher, str(bin_dir / program), *map(str, arguments)],
                env={name: value for name, value in env.items() if value is not None},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def lines_with(self, text):
        """Apart from those about late or slow ranks, which are true on a busy machine."""
        lines = (line for line in self.output.splitlines() if text in line)
        return [line for line in lines if not re.search(r" (is|are|was) (late|slow)\b", line)]

    @property
    def warnings(self):
        return self.lines_with("warning")

    @property
    def report(self):
        path = self.run_dir / "report.json"
        assert path.exists(), self.output
        return json.loads(path.read_text())

    def processes(self):
        found = psutil.process_iter(["environ", "status"])
        return [
            process
            for process in found
            if (process.info["environ"] or {}).get("TEST_JOB") == self._mark
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def wait_until(self, condition, deadline_s=60):
        deadline = time.monotonic() + deadline_s * PATIENCE
        while not (result := condition()):
            if time.monotonic() > deadline:
                pytest.fail(f"Gave up waiting after {deadline_s} s:\n{self.output}")
            time.sleep(0.05)
        return result

    def finish(self, deadline_s=120):
        """Wait for the end. A job that hangs, or leaves a process behind, fails the test."""
        try:
            self.wait_until(lambda: self.process.poll() is not None, deadline_s)
            self.wait_until(lambda: not self.processes(), 5)
        finally:
            self.kill()
        self.returncode = self.process.returncode
        return self

    def succeed(self, deadline_s=120):
        self.finish(deadline_s)
        assert self.returncode == 0, self.output
        assert not (self.run_dir / "report.json").exists(), self.output
        return self

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


class CaseRuns:
    """Starting torch on each rank is slow, so one job runs all the cases of a program."""

    def __init__(self, tmp_path_factory):
        self._make_folder = tmp_path_factory.mktemp
        self._jobs = {}

    def check(self, program, ranks, case, only_variant=None, data_path=None):
        if (key := (program, ranks, data_path)) not in self._jobs:
            env = {} if program in ("parallelism_cases", "gradient_cases", "drift_cases") else QUICK
            env = env | {"ONLY_VARIANT": only_variant, "DDP_DATA_PATH": data_path}
            env |= RANKS_MAY_SHARE_A_GPU if data_path == "nccl" else {}
            job = Job(self._make_folder(program), [PROGRAMS / f"{program}.py"], ranks, env)
            self._jobs[key] = job
            job.finish(deadline_s=300)
        job = self._jobs[key]
        for rank in range(ranks):
            path = job.folder / f"outcomes-{rank}.json"
            outcomes = json.loads(path.read_text()) if path.exists() else {}
            assert case in outcomes, f"rank {rank} did not finish it:\n{job.output}"
            assert outcomes[case] == "passed", f"rank {rank}:\n{outcomes[case]}"
        assert job.returncode == 0, job.output


def ddp_command(*arguments, bin_dir=BIN):
    command = [bin_dir / "ddp", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)
