"""Signs that messages pass between a host's ranks, which their stacks would not show."""

import mmap
import re
import zlib
from collections.abc import Iterator
from itertools import islice

from ddp_watchdog.model.log import ignoring
from ddp_watchdog.system.connections import listening_ports
from ddp_watchdog.system.processes import Process
from ddp_watchdog.system.waits import polled_by

# Devices, of which a read may have an effect, and what changes even while a job hangs: semaphores,
# the batches of loader workers, Python's own shared objects, and our journals.
_NO_MESSAGES = re.compile(r"^/dev/(?!shm/|zero)|^anon_inode|/(sem\.|torch_|pym-|ddp-\d+-)|^$")
_MOST_BYTES = 16 << 20
_MOST_PAGES = 1 << 16
_PRESENT = 0x80  # in the highest byte of a page's entry


class SharedMemory:
    """The pages through which MPI may pass messages to a rank."""

    def __init__(self, process: Process) -> None:
        self._process = process
        # The kernel takes a page out of the rank's page table while it moves or swaps it. That is
        # no message, so a page keeps its last checksum for as long as it is away.
        self._checksums: dict[int, int] = {}

    def digest(self) -> int:
        """It changes when MPI passes a message, and not while MPI only polls."""
        with ignoring(OSError), open(f"/proc/{self._process.pid}/mem", "rb", 0) as memory:
            for address, present in islice(self._used_pages(), _MOST_BYTES // mmap.PAGESIZE):
                if present:
                    memory.seek(address)
                    self._checksums[address] = zlib.crc32(memory.read(mmap.PAGESIZE))
        return hash(frozenset(self._checksums.items()))

    def _used_pages(self) -> Iterator[tuple[int, bool]]:
        """Each with whether it is present. To read any other would make the kernel allocate it."""
        shared = (m for m in self._process.mappings() if m.permissions == "rw-s")
        for mapped in sorted(shared, key=lambda m: m.end - m.start):
            if _NO_MESSAGES.search(mapped.path):
                continue
            pages = range(mapped.start, mapped.end, mmap.PAGESIZE)[:_MOST_PAGES]
            with open(f"/proc/{self._process.pid}/pagemap", "rb", 0) as table:
                table.seek(mapped.start // mmap.PAGESIZE * 8)
                flags = table.read(8 * len(pages))[7::8]
            for page, flag in zip(pages, flags, strict=False):
                if flag & _PRESENT or page in self._checksums:
                    yield page, bool(flag & _PRESENT)


def store_ports(process: Process) -> set[str]:
    """Those of torch's TCPStore, which NCCL asks for news every second even when it hangs."""
    servers = (t for t, name in process.thread_names().items() if name.startswith("pt_tcpstore"))
    served = [descriptor for thread in servers for descriptor in polled_by(process, thread)]
    return {process.environment().get("MASTER_PORT", ""), *listening_ports(process, served)} - {""}
