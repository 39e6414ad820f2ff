"""Signs that messages pass between a host's ranks, which their stacks would not show."""

import mmap
import re
import zlib

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.connections import listening_ports
from ddp_watchdog.system.processes import Mapped, Process
from ddp_watchdog.system.waits import polled_by

# Devices, of which a read may have an effect, and what changes even while a job hangs: semaphores,
# the batches of loader workers, Python's own shared objects, and our journals.
_NO_MESSAGES = re.compile(r"^/dev/(?!shm/|zero)|^anon_inode|/(sem\.|torch_|pym-|ddp-\d+-)|^$")
_MOST_BYTES = 16 << 20
_MOST_PAGES = 1 << 16
_PRESENT = 0x80  # in the highest byte of a page's entry


def shared_memory_digest(process: Process) -> int:
    """It changes when MPI passes a message through shared memory, and not while MPI only polls."""
    shared = (m for m in process.mappings() if m.permissions == "rw-s")
    digest, left = 0, _MOST_BYTES
    with ignoring(OSError), open(f"/proc/{process.pid}/mem", "rb", 0) as memory:
        for mapped in sorted(shared, key=lambda m: m.end - m.start):
            for address in () if _NO_MESSAGES.search(mapped.path) else _resident(process, mapped):
                if (left := left - mmap.PAGESIZE) < 0:
                    return digest
                memory.seek(address)
                digest = zlib.crc32(memory.read(mmap.PAGESIZE), digest)
    return digest


def _resident(process: Process, mapped: Mapped) -> list[int]:
    """To read any other page would make the kernel allocate it."""
    pages = range(mapped.start, mapped.end, mmap.PAGESIZE)[:_MOST_PAGES]
    with open(f"/proc/{process.pid}/pagemap", "rb", 0) as table:
        table.seek(mapped.start // mmap.PAGESIZE * 8)
        flags = table.read(8 * len(pages))[7::8]
    return [page for page, flag in zip(pages, flags, strict=False) if flag & _PRESENT]


def store_ports(process: Process) -> set[str]:
    """Those of torch's TCPStore, which NCCL asks for news every second even when it hangs."""
    servers = (t for t, name in process.thread_names().items() if name.startswith("pt_tcpstore"))
    served = [descriptor for thread in servers for descriptor in polled_by(process, thread)]
    return {process.environment().get("MASTER_PORT", ""), *listening_ports(process, served)} - {""}
