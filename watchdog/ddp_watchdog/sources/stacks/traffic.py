"""Detects messages between a host's ranks, which their stacks would not show."""

import mmap
import re
import zlib
from collections.abc import Iterator
from itertools import islice

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.connections import listening_ports
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.waits import polled_by

# Mappings to skip. Reading a device may have an effect. The others change even while a job hangs:
# semaphores, loader workers' batches, Python's shared objects, and our journals.
_NO_MESSAGES = re.compile(r"^/dev/(?!shm/|zero)|^anon_inode|/(sem\.|torch_|pym-|ddp-\d+-)|^$")
_MOST_BYTES = 16 << 20
_MOST_PAGES = 1 << 16
_ENTRY_BYTES = 8  # for each page in /proc/PID/pagemap
_PRESENT = 0x80  # in the highest byte of an entry


class SharedMemory:
    """The pages through which MPI may pass messages to a rank."""

    def __init__(self, process: Process) -> None:
        self._process = process
        # The kernel takes a page out of the rank's page table while it moves or swaps it. That is
        # no message, so a page keeps its last checksum for as long as it is away.
        self._checksums: dict[int, int] = {}

    def digest(self) -> int:
        """Return a checksum that changes when MPI passes a message, but not while it only polls."""
        with ignoring(OSError), open(f"/proc/{self._process.pid}/mem", "rb", 0) as memory:
            for address, present in islice(self._used_pages(), _MOST_BYTES // mmap.PAGESIZE):
                if present:
                    memory.seek(address)
                    self._checksums[address] = zlib.crc32(memory.read(mmap.PAGESIZE))
        return hash(frozenset(self._checksums.items()))

    def _used_pages(self) -> Iterator[tuple[int, bool]]:
        """Yield the address of each shared page that has been used, and whether it is present.

        Only present pages may be read: reading another would make the kernel allocate it.
        """
        shared = (m for m in self._process.mappings() if m.permissions == "rw-s")
        for mapped in sorted(shared, key=lambda m: m.end - m.start):
            if _NO_MESSAGES.search(mapped.path):
                continue
            pages = range(mapped.start, mapped.end, mmap.PAGESIZE)[:_MOST_PAGES]
            with open(f"/proc/{self._process.pid}/pagemap", "rb", 0) as table:
                table.seek(mapped.start // mmap.PAGESIZE * _ENTRY_BYTES)
                entries = table.read(_ENTRY_BYTES * len(pages))
            flags = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
            for page, flag in zip(pages, flags, strict=False):
                if flag & _PRESENT or page in self._checksums:
                    yield page, bool(flag & _PRESENT)


def store_ports(process: Process) -> set[str]:
    """Return the ports of torch's TCPStore, which NCCL polls every second even in a hang."""
    servers = (t for t, name in process.thread_names().items() if name.startswith("pt_tcpstore"))
    served = [descriptor for thread in servers for descriptor in polled_by(process, thread)]
    return {process.environment().get("MASTER_PORT", ""), *listening_ports(process, served)} - {""}
