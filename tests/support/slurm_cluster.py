"""A real SLURM on the lab's hosts, with all its state in one scratch folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import pytest

from lab import HOSTS
from launching import job_environment

_CONFIGURATION = """
ClusterName=lab
SlurmctldHost=h1
SlurmUser=root
AuthInfo=socket={state}/munge.socket,cred_expire=5
StateSaveLocation={state}/controller
SlurmctldPidFile={state}/controller.pid
SlurmctldLogFile={state}/controller.log
SlurmdSpoolDir={state}/%n/journals
SlurmdPidFile={state}/%n/pid
SlurmdLogFile={state}/%n/log
TmpFS={state}/%n/tmp
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=10
GresTypes=gpu
NodeName=h1 CPUs=32 Sockets=2 CoresPerSocket=16 ThreadsPerCore=1
NodeName=h2 CPUs=32 Sockets=2 CoresPerSocket=16 ThreadsPerCore=1 Gres=gpu:fake:2
NodeName=h3 CPUs=32 Sockets=2 CoresPerSocket=16 ThreadsPerCore=1 Gres=gpu:fake:3
PartitionName=lab Nodes=ALL Default=YES
PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE
"""
# SLURM wants a device file for each GPU, and never opens it.
_GPUS = """
NodeName=h2 Name=gpu Type=fake File={state}/gpu[0-1]
NodeName=h3 Name=gpu Type=fake File={state}/gpu[0-2]
"""
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL")


class Cluster:
    def __init__(self, lab):
        if not shutil.which("slurmctld"):
            pytest.skip("needs SLURM: see docs/development.md")
        self.lab, self.state = lab, lab.folder / "slurm"
        self.env = job_environment() | {
            "SLURM_CONF": str(self.state / "slurm.conf"),
            "XDG_STATE_HOME": str(self.state / "notes"),
            "PRTE_MCA_prte_if_include": "eth2",
        }
        self._daemons = []

    def __enter__(self):
        state = self.state
        for name in (
            "controller",
            *(f"{host}/{kind}" for host in HOSTS for kind in ("journals", "tmp")),
        ):
            (state / name).mkdir(parents=True)
        (state / "slurm.conf").write_text(_CONFIGURATION.format(state=state))
        (state / "gres.conf").write_text(_GPUS.format(state=state))
        for number in range(3):
            (state / f"gpu{number}").symlink_to(os.devnull)
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (state / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={state}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        try:
            self._start("h1", "munged", "-F", "--force", f"--socket={state}/munge.socket", *files)
            self.wait_until((state / "munge.socket").exists)
            self._start("h1", "slurmctld", "-D")
            for host in HOSTS:
                self._start(host, "slurmd", "-D", "-N", host)
            self.wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %T") == "3 idle\n")
        except BaseException:
            self.__exit__()
            raise
        self._own = {process.pid for host in HOSTS for process in self.lab.processes(host)}
        return self

    def _start(self, host, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._daemons.append(
            subprocess.Popen([*self.lab.on(host), *command], env=self.env, **quiet)
        )

    @contextlib.contextmanager
    def without(self, host):
        """The node loses its links and its processes at once, and is back after the block."""
        self.lab.set_links(host, "down")
        self.lab.signal(host, signal.SIGSTOP)
        self.lab.signal(host, signal.SIGKILL)
        try:
            yield
        finally:
            self.lab.set_links(host, "up")
            self._start(host, "slurmd", "-D", "-c", "-N", host)
            self.run("scontrol", "update", f"nodename={host}", "state=resume")
            self.run("scancel", "--user=root")
            self.wait_until(lambda: self.run("sinfo", "-h", "-o", "%D %T") == "3 idle\n")
            self._own |= {process.pid for process in self.lab.processes(host)}

    def __exit__(self, *_):
        for host in HOSTS:
            self.lab.signal(host, signal.SIGKILL)
        for daemon in self._daemons:
            daemon.wait()

    def run(self, *command, cwd=None, env=None):
        return subprocess.run(
            [*self.lab.on("h1"), *map(str, command)],
            env={k: value for k, value in (self.env | (env or {})).items() if value is not None},
            cwd=cwd,
            stdout=subprocess.PIPE,
            text=True,
            timeout=60,
        ).stdout

    def submit(self, folder, *command, env=None):
        """`command` prints sbatch's own line."""
        return BatchJob(self, folder, self.run(*command, cwd=folder, env=env).split()[-1])

    def leftovers(self):
        everything = (process for host in HOSTS for process in self.lab.processes(host))
        return [process for process in everything if process.pid not in self._own]

    @staticmethod
    def wait_until(condition, deadline_s=60, describe=str):
        deadline = time.monotonic() + deadline_s
        while not (result := condition()):
            if time.monotonic() > deadline:
                pytest.fail(f"Gave up waiting after {deadline_s} s:\n{describe()}")
            time.sleep(0.3)
        return result


class BatchJob:
    def __init__(self, cluster, folder, number):
        self._cluster, self.folder, self.id = cluster, folder, number
        self.run_dir = folder / "runs" / f"job-{number}"

    @property
    def output(self):
        path = self.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def field(self, name):
        words = self._cluster.run("scontrol", "show", "job", self.id).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    def wait_until(self, condition, deadline_s=90):
        return self._cluster.wait_until(condition, deadline_s, lambda: self.output)

    def finish(self, state, deadline_s=150):
        """It must end in that state, and leave no process and no journal on any node."""
        self.wait_until(lambda: self.field("JobState") in _ENDED, deadline_s)
        assert self.field("JobState") == state, self.output
        self.wait_until(lambda: not self._cluster.leftovers(), 15)
        return self
