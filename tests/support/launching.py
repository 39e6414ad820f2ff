"""Runs real MPI jobs under a deadline, and accounts for what they leave behind."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from watched_time import Pauses

PROGRAMS = Path(__file__).parents[1] / "programs"
EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK_START = PROGRAMS / "quick_start"
QUICK = {"PYTHONPATH": str(QUICK_START)}
RANKS_MAY_SHARE_A_GPU = {"PYTHONPATH": str(PROGRAMS / "shared_gpu")}
BIN = Path(sys.executable).parent
# A deadline only turns a hang into a failure. It is far beyond what a slow host needs, and well
# short of the 600 s for which faults last.
DEADLINE_S = 120
# A job's short hang timeout begins once all its ranks have joined, however long they take to start.
SLOW_START = {"DDP_START_TIMEOUT": "600"}
TIMED_START = {"DDP_START_TIMEOUT": None}  # for the tests of what happens before that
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
    path = {"PATH": f"{bin_dir}{os.pathsep}{os.environ['PATH']}"}
    return inherited | _SMALL_MACHINE | SLOW_START | path


class Job:
    """`python ARGUMENTS` on some ranks, in `folder`, with `folder/run` as its run folder.

    A variable in `env` that is None is left unset. `memories` are its hosts' /dev/shm.
    """

    def __init__(
        self,
        folder,
        arguments,
        ranks,
        env=None,
        prefix=(),
        bin_dir=BIN,
        program="python",
        memories=(Path("/dev/shm"),),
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
        self._pauses = Pauses(folder, env.get("DDP_HANG_TIMEOUT"), memories)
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

    @property
    def warnings(self):
        """Mark a test `alone` if it expects none: beside other jobs, a rank may truly be slow."""
        return [line for line in self.output.splitlines() if "warning" in line]

    @property
    def report(self):
        path = self.run_dir / "report.json"
        assert path.exists(), self.output
        return json.loads(path.read_text())

    @property
    def left_files(self):
        """What its run folder holds, apart from the times that a job of some length leaves."""
        return sorted(path.name for path in self.run_dir.glob("*") if path.name != "times")

    def processes(self):
        found = psutil.process_iter(["environ", "status"])
        return [
            process
            for process in found
            if (process.info["environ"] or {}).get("TEST_JOB") == self._mark
            and process.info["status"] != psutil.STATUS_ZOMBIE
        ]

    def wait_until(self, condition, deadline_s=DEADLINE_S):
        deadline = time.monotonic() + deadline_s
        while not (result := condition()):
            if time.monotonic() > deadline:
                pytest.fail(f"Gave up waiting after {deadline_s} s:\n{self.output}")
            self._pauses.end_those_watched_long_enough()
            time.sleep(0.05)
        return result

    def outlast_the_timeout(self):
        """Wait until the monitor has looked for longer than that, or has ended the job."""
        (pause := self.folder / "pause-test").touch()
        self.wait_until(lambda: not pause.exists() or self.process.poll() is not None)

    def finish(self, deadline_s=2 * DEADLINE_S):
        """Wait for the end. A job that hangs, or leaves a process behind, fails the test."""
        try:
            self.wait_until(lambda: self.process.poll() is not None, deadline_s)
            self.wait_until(lambda: not self.processes(), 5)
        finally:
            self.kill()
        self.returncode = self.process.returncode
        return self

    def succeed(self, deadline_s=2 * DEADLINE_S):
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
