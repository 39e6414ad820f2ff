"""How a group's ranks lie on hosts, and the communicators within and between those."""

from collections.abc import Sequence

from mpi4py import MPI

from ddp.comm.core.waiting import timeout_check, wait_until


class HostLayout:
    """The communicators within each host and across hosts, for one group.

    A buffer is reduced in `slices` parts. On each host, local rank i owns slice i: it sums that
    part over the host's ranks, and then with the owners of the same slice on the other hosts.
    """

    def __init__(
        self, mpi: MPI.Intracomm, hosts: Sequence[Sequence[int]], host_of: Sequence[int]
    ) -> None:
        """Split `mpi`, which is collective. `hosts` lists each host's ranks.

        `host_of` says where each rank really is, since a restart may scatter those of a host.
        """
        rank = mpi.Get_rank()
        self.hosts = hosts
        host_index = next(index for index, ranks in enumerate(hosts) if rank in ranks)
        self.local_ranks = hosts[host_index]
        self.local_rank = self.local_ranks.index(rank)
        self.sharers: list[Sequence[int]] = []  # the ranks that can map one window
        for ranks in hosts:
            is_whole = len({host_of[rank] for rank in ranks}) == 1
            self.sharers += [ranks] if is_whole else [[rank] for rank in ranks]
        self.own_sharers = next(ranks for ranks in self.sharers if rank in ranks)
        self.place_among_sharers = self.own_sharers.index(rank)
        # Each slice needs an owner on every host, so the smallest host sets their number.
        self.slices = min(map(len, hosts))
        self.within = mpi
        self.across: MPI.Intracomm | None = None  # the owners of this rank's slice, if it has one
        if len(hosts) > 1:
            owns_a_slice = self.local_rank < self.slices
            self.within = MPI.Intracomm(mpi.Split(host_index, rank))
            across = mpi.Split(self.local_rank if owns_a_slice else MPI.UNDEFINED, host_index)
            self.across = MPI.Intracomm(across) if owns_a_slice else None

    @property
    def in_blocks(self) -> bool:
        """Whether each host has consecutive ranks."""
        return all(ranks[-1] - ranks[0] == len(ranks) - 1 for ranks in self.hosts)

    def barrier(self) -> None:
        """Wait for this host's ranks, inside a call.

        Afterwards each sees the others' earlier writes to shared memory, because MPI uses release
        and acquire fences to pass a message.
        """
        wait_until(self.within.Ibarrier().Test, timeout_check.current)

    def free(self) -> None:
        if len(self.hosts) > 1:
            self.within.Free()
        if self.across:
            self.across.Free()
