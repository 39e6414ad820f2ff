"""A Linux machine in QEMU with software RoCE, which gives MPI real verbs without an adapter.

It sees this machine's files read-only, and has no network card.
"""

import compileall
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from lab import shell
from launching import BIN

_ROOT = Path(__file__).parents[2]
_KERNELS = _ROOT / "build" / "kernel"
_MODULES = "virtio_pci 9pnet_virtio 9p crc32_generic rdma_rxe rdma_ucm ib_uverbs veth"
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in {modules}; do insmod "$module"; done
options=trans=virtio,version=9p2000.L,msize=1048576
mount -t 9p -o $options,ro,cache=loose outside /outside
cd /outside
mount -t proc none proc; mount -t sysfs none sys; mount -t devtmpfs none dev
mkdir -p dev/shm dev/pts
mount -t tmpfs none dev/shm; mount -t devpts none dev/pts
mount -t tmpfs none run; mkdir run/scratch run/results
mount -t 9p -o $options results run/results
chroot . /bin/bash /run/results/script.sh >run/results/output.txt 2>&1
sync; poweroff -f
"""
_PREAMBLE = """
export PATH={path}:/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/scratch TMPDIR=/run/scratch
hostname guest; ulimit -l unlimited
ip link set lo up
ip link add eth0 up type veth peer name peer; ip link set peer up
ip address add 10.71.3.1/24 dev eth0
rdma link add rxe0 type rxe netdev eth0
cd /run/results
"""


def _kernel():
    """Debian's, unpacked and not installed."""
    if not list(_KERNELS.glob("lib/modules/*/modules.dep")):
        _KERNELS.mkdir(parents=True, exist_ok=True)
        script = """
            package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
            apt-get download -qq "$package" && dpkg -x ./*.deb . && rm ./*.deb
            depmod -b . "$(ls lib/modules)"
        """
        subprocess.run(["sh", "-ec", script], cwd=_KERNELS, check=True, timeout=600)
    (image,) = _KERNELS.glob("boot/vmlinuz-*")
    return image, image.name.removeprefix("vmlinuz-")


def _initramfs(folder, version):
    listing = shell(f"modprobe -d {shlex.quote(str(_KERNELS))} -S {version} -aD {_MODULES}")
    words = [line.split() for line in listing.splitlines()]
    modules = list(dict.fromkeys(Path(line[1]) for line in words if line[0] == "insmod"))
    for name in ("bin", "outside"):
        (folder / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), folder / "bin")
    for module in modules:
        shutil.copy(module, folder)
    (folder / "init").write_text(_INIT.format(modules=" ".join(f"/{m.name}" for m in modules)))
    (folder / "init").chmod(0o755)
    shell(f"cd {shlex.quote(str(folder))}; find . | cpio --quiet -o -H newc > ../initramfs")
    return folder.parent / "initramfs"


def run_in_guest(folder, script, deadline_s):
    """Returns the folder that holds what the script left in its working directory."""
    if not shutil.which("qemu-system-x86_64"):
        pytest.skip("needs QEMU: see docs/development.md")
    image, version = _kernel()
    for package in ("ddp", "launch", "recorders", "watchdog"):  # the guest keeps nothing
        compileall.compile_dir(_ROOT / package, quiet=1)
    results = folder / "results"
    results.mkdir()
    (results / "script.sh").write_text(_PREAMBLE.format(path=shlex.quote(str(BIN))) + script)
    share = "security_model=none,multidevs=remap"
    command = f"""
        qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 3072 -nic none -nographic -no-reboot
        -kernel {image} -initrd {_initramfs(folder / "root", version)}
        -append 'console=ttyS0 quiet panic=-1 mitigations=off'
        -virtfs local,path=/,mount_tag=outside,readonly=on,{share}
        -virtfs local,path={results},mount_tag=results,{share}
    """
    subprocess.run(shlex.split(command), stdin=subprocess.DEVNULL, check=True, timeout=deadline_s)
    return results
