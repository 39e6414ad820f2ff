"""Several hosts on one machine: network namespaces with their own names, clocks and /dev/shm.

Every host is on two working networks, eth1 and eth2, and has a docker0 that leads nowhere. No
route leads out of the namespaces.
"""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from launching import BIN, SLOW_START, Job

HOSTS = ("h1", "h2", "h3")
PLACES = "h1:2,h2:1,h3:1"
# The launcher talks over eth2. Ranks choose eth1, which has the lower address.
NETWORKS = {"eth1": "10.71.1", "eth2": "10.71.2"}

# Stands in for ssh, which also passes on next to none of the caller's variables.
_SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=$1; shift
exec env -i PATH="$PATH" HOME="$HOME" TEST_JOB="$TEST_JOB" {folder}/enter "$host" sh -c "$*"
"""
_ENTER = """#!/bin/sh
host=$1; shift
exec ip netns exec {name}-$host unshare --uts --time --monotonic "${{host#h}}000" sh -c '
  hostname "$0"
  mount --bind {folder}/hosts /etc/hosts
  mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
  mount --bind {folder}/"$0".boot /proc/sys/kernel/random/boot_id
  mount --bind {memory}/"$0" /dev/shm
  [ ! -f {folder}/"$0".sh ] || . {folder}/"$0".sh
  exec "$@"' "$host" "$@"
"""


def shell(script):
    return subprocess.run(
        ["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True, timeout=60
    ).stdout


class Lab:
    def __init__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        self.name = f"ddp-lab-{os.getpid()}"
        self.folder = Path(tempfile.mkdtemp(prefix=self.name))
        self.memory = self.folder / "memory"
        self._jobs, self._cut_off = [], set()
        self.ssh = self.folder / "ssh"
        for name, text in {"ssh": _SSH, "enter": _ENTER}.items():
            (self.folder / name).write_text(text.format(**vars(self)))
            (self.folder / name).chmod(0o755)
        addresses = [f"{NETWORKS['eth2']}.{host[1:]} {host}\n" for host in HOSTS]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *addresses]))
        for host in HOSTS:  # by which UCX knows that it cannot use shared memory
            (self.folder / f"{host}.boot").write_text(f"{uuid.uuid4()}\n")
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")

    def __enter__(self):
        switch = f"ip -n {self.name}-switch"
        lines = [f"mount -t tmpfs -o X-mount.mkdir none {self.memory}"]
        lines += [f"ip netns add {self.name}-switch"]
        lines += [f"{switch} link add {network} up type bridge" for network in NETWORKS]
        for host in HOSTS:
            ip = f"ip -n {self.name}-{host}"
            lines += [
                f"mkdir -m 1777 {self.memory}/{host}",
                f"ip netns add {self.name}-{host}",
                f"{ip} link set lo up",
                f"{ip} link add docker0 up type bridge",
                f"{ip} link add container up master docker0 type veth peer name inside",
                f"{ip} link set inside up",
                f"{ip} address add 10.17.0.1/16 dev docker0",
            ]
            for network, prefix in NETWORKS.items():
                lines += [
                    f"{switch} link add {host}{network} up master {network} "
                    f"type veth peer name {network} netns {self.name}-{host}",
                    f"{ip} address add {prefix}.{host[1:]}/24 dev {network}",
                    f"{ip} link set {network} up",
                ]
        try:
            shell("\n".join(lines))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in (*HOSTS, "switch"):
            if Path("/run/netns", f"{self.name}-{host}").exists():
                self.signal(host, signal.SIGKILL)
                shell(f"ip netns delete {self.name}-{host}")
        shell(f"umount --lazy {self.memory}")
        shutil.rmtree(self.folder)

    def on(self, host):
        """The start of a command that runs on that host."""
        return [str(self.folder / "enter"), host]

    def run(self, host, script):
        return shell(
            shlex.join(["ip", "netns", "exec", f"{self.name}-{host}", "sh", "-ec", script])
        )

    @property
    def variables(self):
        """How each launcher reaches the hosts. None of this steers the ranks' own traffic."""
        return {
            "PRTE_MCA_plm_ssh_agent": str(self.ssh),
            "PRTE_MCA_prte_if_include": "eth2",
            "OMPI_MCA_plm_rsh_agent": str(self.ssh),
            "OMPI_MCA_oob_tcp_if_include": "eth2",
            "HYDRA_LAUNCHER": "ssh",
            "HYDRA_LAUNCHER_EXEC": str(self.ssh),
        }

    def mpirun(self, folder, arguments, env=None, hosts=PLACES, **options):
        """A job under plain mpirun, started on h1."""
        env = {"DDP_RUN_DIR": str(folder / "run")} | SLOW_START | (env or {})
        ranks = sum(int(place.partition(":")[2]) for place in hosts.split(","))
        prefix = [*self.on("h1"), "mpirun", "-n", str(ranks), "-host", hosts]
        if not (BIN / "hydra_pmi_proxy").exists():
            prefix += ["--bind-to", "none"]
            prefix += [word for name in env if env[name] is not None for word in ("-x", name)]
        return self._start(folder, arguments, env, prefix, options)

    def python(self, folder, arguments, env=None, host="h1", **options):
        """One process."""
        return self._start(folder, arguments, env or {}, self.on(host), options)

    def ddp(self, folder, arguments, env=None, **options):
        return self.python(folder, arguments, env, program="ddp", **options)

    def _start(self, folder, arguments, env, prefix, options):
        memories = [self.memory / host for host in HOSTS]
        job = Job(folder, arguments, 0, self.variables | env, prefix, memories=memories, **options)
        self._jobs.append(job)
        return job

    def processes(self, host):
        found = []
        for pid in shell(f"ip netns pids {self.name}-{host}").split():
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def signal(self, host, number):
        for process in self.processes(host):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def at_login(self, host, script):
        """Shell lines that come before every command on that host."""
        (self.folder / f"{host}.sh").write_text(script)

    def unshare(self, folder):
        """Give h2 and h3 a disk of their own at `folder`. Returns where each host's really is."""
        disks = {"h1": folder} | {host: folder.with_name(host) for host in HOSTS[1:]}
        for host, disk in disks.items():
            disk.mkdir()
            if disk != folder:
                self.at_login(host, f"mount --bind {disk} {folder}")
        return disks

    @contextlib.contextmanager
    def cached_views(self, backing, place, lag_s):
        """Each host sees `backing` at `place` through caches of its own, as with NFS."""
        options = ",".join(f"{kind}_timeout={lag_s}" for kind in ("attr", "entry", "negative"))
        with contextlib.ExitStack() as mounts:
            for host in HOSTS:
                view = self.folder / f"view-{host}"
                shell(f"mkdir -p {view}; bindfs -o {options} {backing} {view}")
                mounts.callback(shell, f"umount --lazy {view}")
                self.at_login(host, f"mount --bind {view} {place}")
            yield

    def filter(self, host, rule):
        self.run(
            host,
            "nft add table inet fault\n"
            "nft add chain inet fault input '{ type filter hook input priority 0; }'\n"
            f"nft add rule inet fault input {rule}",
        )

    def set_links(self, host, state):
        """`state` is up or down. It acts on the switch's side, as a pulled cable does."""
        switch = f"ip -n {self.name}-switch"
        shell("\n".join(f"{switch} link set {host}{network} {state}" for network in NETWORKS))
        if state == "down":
            return self._cut_off.add(host)
        self._cut_off.discard(host)
        # A link takes up to a second to carry packets again, and hosts remember who did not answer.
        for network in NETWORKS:
            while "forwarding" not in self.run("switch", f"bridge link show dev {host}{network}"):
                time.sleep(0.05)
        shell("\n".join(f"ip -n {self.name}-{each} neighbour flush all" for each in HOSTS))

    def drop_large_packets(self, host, interface="eth1"):
        self.filter(host, f"iifname {interface} meta length gt 1200 drop")

    def slow_down(self, host, rate, burst="64k"):
        self.run(host, f"tc qdisc add dev eth1 root tbf rate {rate} burst {burst} latency 200ms")

    def sent_bytes(self, host, interface):
        return int(self.run(host, f"cat /sys/class/net/{interface}/statistics/tx_bytes"))

    def journal_folders(self):
        return sorted(self.memory.glob("*/ddp-*"))

    def mend(self):
        while self._jobs:
            self._jobs.pop().kill()
        for host in list(self._cut_off):
            self.set_links(host, "up")
        for host in HOSTS:
            (self.folder / f"{host}.sh").unlink(missing_ok=True)
            self.run(host, "nft flush ruleset; tc qdisc del dev eth1 root 2>/dev/null || true")
            for leftover in (self.memory / host).iterdir():
                shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
