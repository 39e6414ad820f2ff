"""How a group's ranks lie on hosts, and the communicators within and between those."""

from collections.abc import Sequence

from mpi4py import MPI

from ddp.comm.core.waiting import timeout_check, wait_until


class HostLayout:
    """The communicators within each host and across hosts, for one group."""

    def __init__(self, mpi: MPI.Intracomm, hosts: Sequence[Sequence[int]]) -> None:
        """Collective. `hosts` lists each host's ranks."""
        rank = mpi.Get_rank()
        self.hosts = hosts
        index = next(index for index, ranks in enumerate(hosts) if rank in ranks)
        self.local_ranks = hosts[index]
        self.local_rank = self.local_ranks.index(rank)
        # A slice of a buffer needs an owner on every host.
        self.slices = min(map(len, hosts))
        self.within = mpi
        self.across: MPI.Intracomm | None = None  # the owners of this rank's slice
        if len(hosts) > 1:
            owns = self.local_rank < self.slices
            self.within = MPI.Intracomm(mpi.Split(index, rank))
            across = mpi.Split(self.local_rank if owns else MPI.UNDEFINED, index)
            self.across = MPI.Intracomm(across) if owns else None

    @property
    def in_blocks(self) -> bool:
        """Whether each host has consecutive ranks."""
        return all(ranks[-1] - ranks[0] == len(ranks) - 1 for ranks in self.hosts)

    def barrier(self) -> None:
        """A barrier of this host's ranks inside a call. It also orders accesses to shared memory.

        MPI's own hand-over of a message has the release and acquire fences that this takes.
        """
        wait_until(self.within.Ibarrier().Test, timeout_check.current)

    def free(self) -> None:
        if len(self.hosts) > 1:
            self.within.Free()
        if self.across:
            self.across.Free()
