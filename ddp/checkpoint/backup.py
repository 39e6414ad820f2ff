"""Copies each rank's state into memory that outlives it, for `ddp run` to recover after a failure.

A rank writes to two slots in turn, and all ranks make a collective between any two copies. So
whenever one rank dies, there is a step of which every rank has a complete copy. The same holds for
the copies that partners keep on other hosts, since a transfer ends before that collective.

A small state is copied at every step, but may be sent less often. The copies that are not sent get
two more slots, so that a rank keeps its own copy of the step that the partners have.
"""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ddp.checkpoint.contents import Description, TrainingState
from ddp.checkpoint.partners import Partners, partners_of
from ddp.checkpoint.slot import SLACK_BYTES, Slot
from ddp.checkpoint.snapshot import FileLayout, form_of
from ddp.session import Session
from ddp_launch.checkpoint_store import COPIES
from ddp_launch.helper.slots import HEADER, START
from ddp_watchdog.launch.settings import RUN_ID, backup_mode
from ddp_watchdog.model.log import ignoring
from ddp_watchdog.peers.helper_link import call_helper
from ddp_watchdog.report.phrases import size_text
from ddp_watchdog.system.memory import free_bytes

_SHARE_OF_TIME = 0.015  # of the training time, the most that copies of a large state may take
_SMALL_BYTES = 8 << 20  # copied at every step, whatever share of a short step that takes
_SMALL_TRANSFER_BYTES = 256 << 10  # sent along with every copy
_ADVICE = "`ddp run --backup off` silences this."


class Backup:
    """This rank's backup in memory.

    The ranks decide together whether to copy after the next step: the caller reduces the results of
    `votes` over the ranks, and passes them to `agree`.
    """

    def __init__(
        self,
        session: Session,
        state: TrainingState,
        folder: Path,
        *,
        companions: Sequence[Path],
        folder_is_shared: bool,
        may_skip_steps: bool,
    ) -> None:
        """`companions` are the files that rank 0 keeps with the checkpoints."""
        self._session = session
        self._state = state
        self._folder = folder
        self._companions = companions
        self._companions_to_send = () if folder_is_shared else companions
        self._mode = backup_mode() if RUN_ID in os.environ else "off"
        if self._mode == "auto" and not may_skip_steps:
            self._mode = "every-step"
        self._on = all(session.world.exchange(self._mode != "off", "backup"))
        self.due = self._on
        self._is_open = False
        self._sends = True  # whether the next copy goes to the partner too
        self._slots: dict[bool, deque[Slot]] = {}  # for the copies that are sent, and the others
        self._partners: Partners | None = None
        self._layout: FileLayout | None = None
        self._problem = ""
        # The times of the latest copies. The shortest counts, since the first ones are slow.
        self._costs_s = deque([0.0], maxlen=4)
        self._copied_at = self._sent_at = self._voted_at = time.perf_counter()

    def after_step(self, step: int) -> None:
        """Collective. Copy the state. Call it only when a copy is `due`."""
        session = self._session
        state = Description()
        header = b""
        started = time.perf_counter()
        with self._noting_problems():
            state = self._state.describe(step, session.rank, session.size)
            header = self._lay_out(state) if session.rank == 0 else b""
        describing_s = time.perf_counter() - started  # the wait for other ranks is no cost of ours
        if self._partners and self._sends:
            self._partners.finish()
        places = self._layout.places if self._layout and len(session.hosts) > 1 else {}
        checksums = {}
        if session.size > 1:
            mine = state.checksums, places
            checksums, places = session.world.broadcast_object(mine, 0, "state of rank 0")
        duplicates = state.equal_to(checksums) if session.rank else {}
        state = state.without(duplicates)
        if not self._is_open:
            self._open(state)
        partners = self._partners if self._sends else None
        copy = memoryview(b"")
        started = time.perf_counter()
        with self._noting_problems():
            if not self._problem:
                copy = self._copy(step, state, header or self._lay_out(state))
            if partners and 0 in partners.slots:
                partners.fill_in(duplicates | self._state.slices_like_rank_0s(), places)
        self._copied_at = time.perf_counter()
        self._costs_s.append(describing_s + self._copied_at - started)
        if partners:
            self._sent_at = self._copied_at
            partners.start(step, copy)

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        """Record any error for the next vote, since a failed backup must not end a healthy job."""
        try:
            yield
        except (ConnectionError, TimeoutError):
            self._problem = f"rank {self._session.rank} cannot reach the helper on its host"
        except Exception as error:
            text = getattr(error, "strerror", None) or str(error) or type(error).__name__
            self._problem = text.partition("\n")[0].rstrip(".")

    def _open(self, state: Description) -> None:
        """Collective. Hand slots to the host's helper, and check that every host has room."""
        session = self._session
        self._is_open = True
        with self._noting_problems():
            self._slots = {sent: deque([Slot(), Slot()]) for sent in (True, False)}
            own = [*self._slots[True], *self._slots[False]]
            self._hand_over(session.rank, own, {path: path for path in self._companions})
        size = sum(tensor.nbytes for tensor in state.tensors.values())
        sizes, free, problems = zip(
            *session.world.exchange([size, free_bytes(), self._problem], "backup"), strict=True
        )
        needs = self._needs(sizes, {})
        self._problem = next(filter(None, problems), "") or self._lack_of_room(needs, free)
        if self._problem:
            return
        if partners := partners_of(session.ranks_by_host):
            with_partners = self._needs(sizes, partners)
            if lack := self._lack_of_room(with_partners, free):
                session.warn(
                    f"no host keeps a copy of another's backup: {lack}. The loss of a host will "
                    f"lose the steps since the last checkpoint. {_ADVICE}"
                )
            else:
                needs = with_partners
                self._open_partners(partners)
        if session.rank == 0:
            where = " on the fullest host" if len(needs) > 1 else ""
            print(f"ddp: the backup in memory takes {size_text(max(needs))}{where}.", flush=True)

    def _needs(self, sizes: Sequence[int], partners: dict[int, int]) -> list[int]:
        """Return the bytes that each host needs, given those of each rank's state."""
        may_skip_transfers = partners and self._mode == "auto" and max(sizes) <= _SMALL_BYTES
        needs = [size * (4 if may_skip_transfers else 2) for size in sizes]
        for rank, partner in partners.items():
            needs[partner] += 2 * sizes[rank]
        return [sum(needs[rank] for rank in ranks) for ranks in self._session.ranks_by_host]

    def _lack_of_room(self, needs: Sequence[int], free: Sequence[int]) -> str:
        session = self._session
        for host, ranks, needed in zip(session.hosts, session.ranks_by_host, needs, strict=True):
            if 2 * needed > (least := min(free[rank] for rank in ranks)):
                return (
                    f"it needs {size_text(needed)} on host {host}, "
                    f"which is over half of the {size_text(least)} that is free"
                )
        return ""

    def _open_partners(self, partners: dict[int, int]) -> None:
        copies = self._folder / COPIES
        companions = self._companions_to_send
        self._partners = Partners(
            self._session.world, partners, companions, copies, self._noting_problems
        )
        with self._noting_problems():
            for rank, slots in self._partners.slots.items():
                self._hand_over(rank, slots, {path: copies / path.name for path in companions})

    def _hand_over(self, rank: int, slots: Iterable[Slot], companions: dict[Path, Path]) -> None:
        """Have the helper hold these slots of that rank, in place of any earlier ones.

        `companions` gives each file's place on this host.
        """
        files = [[str(path), str(here)] for path, here in companions.items() if rank == 0]
        owner = str(self._folder), rank, self._session.size, files
        call_helper("keep", *owner, descriptors=[slot.descriptor for slot in slots])

    def _lay_out(self, state: Description) -> bytes:
        """Make a new layout unless the state fits the last one, and return the file's header."""
        layout = self._layout
        header = layout.header(state.outline) if layout else b""
        if not layout or len(header) > layout.header_size or layout.form != form_of(state.tensors):
            self._layout = FileLayout(state.tensors, state.outline, SLACK_BYTES, START)
            header = self._layout.header(state.outline)
        return header

    def _copy(self, step: int, state: Description, header: bytes) -> memoryview:
        """Write the state to the older slot, and return the bytes of it that are in use."""
        layout = self._layout
        assert layout
        slots = self._slots[self._sends]
        slots.rotate()
        manifest = json.dumps(state.manifest).encode() if state.manifest else b""
        end = START + layout.size + len(manifest)
        memory = slots[0].begin(end)
        HEADER.pack_into(memory, 0, 0, layout.size, len(manifest))
        memory[START : START + len(header)] = header
        memory[end - len(manifest) : end] = manifest
        slots[0].fill(state.tensors, layout.places, layout.form)
        slots[0].complete(step)
        return memoryview(memory)[:end]

    def votes(self) -> tuple[bool, bool, bool, bool]:
        """Return this rank's arguments for `agree`, about a copy after the next step."""
        now = time.perf_counter()
        next_at = 2 * now - self._voted_at
        self._voted_at = now
        if self._mode != "auto":
            return False, False, False, bool(self._problem)
        partners = self._partners
        # All of a transfer's time counts, since it may take the link from the gradients.
        cost_s = min(self._costs_s) + (partners.time_s if partners else 0)
        sends_much = partners is not None and partners.sent_bytes > _SMALL_TRANSFER_BYTES
        return (
            self._layout is not None and self._layout.size > _SMALL_BYTES,
            cost_s > _SHARE_OF_TIME * (next_at - self._copied_at),
            sends_much and cost_s > _SHARE_OF_TIME * (next_at - self._sent_at),
            bool(self._problem),
        )

    def agree(self, is_large: bool, too_soon: bool, transfer_too_soon: bool, failed: bool) -> None:
        """Collective. Act on the votes, each of which is true if it was on any rank."""
        if failed:
            problem = next(filter(None, self._session.world.exchange(self._problem, "backup")))
            self._session.warn(
                f"no backup is kept in memory: {problem}. A failure will lose the steps since the "
                f"last checkpoint. {_ADVICE}"
            )
            self.close()
        self.due = self._on and not (is_large and (too_soon or transfer_too_soon))
        self._sends = not transfer_too_soon

    def give_up_transfers(self) -> None:
        """Call it before the program may leave without `close`. It is not collective."""
        if self._partners:
            self._partners.give_up()

    def close(self) -> None:
        """Collective. Free the memory. A failing job must not call this, since it needs it."""
        self._on = False
        self.due = False
        held = [self._session.rank] if self._slots else []
        if self._partners:
            held += self._partners.slots
            self._partners.close()
            self._partners = None
        self._problem = ""
        for rank in held:
            with ignoring(OSError, ValueError):
                self._hand_over(rank, (), {})
        while self._slots:
            for slot in self._slots.popitem()[1]:
                os.close(slot.descriptor)
