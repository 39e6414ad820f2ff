"""What the journal, the stack and the source show about one side of a disagreement on a call."""

import re
from collections.abc import Sequence
from functools import cached_property

from ddp_watchdog.diagnosis.parting import is_same, trace_of
from ddp_watchdog.model.conclusion import Conclusion
from ddp_watchdog.model.evidence import Call, Frame, Kind, RankSnapshot
from ddp_watchdog.model.frames import is_users_file, line_text, source_line, telling_frame
from ddp_watchdog.report.explain.program_text import (
    Block,
    blocks_around,
    jumps,
    start_of_function,
    with_only_callers,
)
from ddp_watchdog.system.symbols import named

_LAYERS_THAT_COMMUNICATE = re.compile(
    r"torch/distributed/(_composable/)?fsdp/|torch/nn/modules/(_functions|batchnorm)\.py"
    r"|ddp/sync/batch_norm\.py"
)
_GRADIENT_LABELS = ("bucket ", "used parameters")
_TRUE_ON_ALL_RANKS = re.compile(
    r"__name__|initiali[sz]ed|is_available|world_size *> *1|size *> *1|distributed\b[^.]*$"
)


def line_of(call: Call) -> Frame | None:
    """Compiled code has recorded an address."""
    return telling_frame(named((call.site,))) if call.site else None


def at_line(frame: Frame | None) -> str:
    """Words that go on from a noun. Without debug symbols, only the function is known."""
    if not frame:
        return ""
    return f" at {line_text(frame)}" if frame.line else f" in {frame.function}"


class Side:
    """Some ranks that made the same call. The first stands for all of them."""

    def __init__(self, conclusion: Conclusion, ranks: Sequence[int], call: Call) -> None:
        self.ranks, self.call, self.rank = sorted(ranks), call, conclusion.rank(min(ranks))
        self._library = conclusion.evidence.route.library
        site, stack = line_of(call), conclusion.stack(self.rank.rank)
        self.stack = stack if not site or site in stack else (site,)
        from_site = self.stack[self.stack.index(site) if site else 0 :]
        self.frames = [frame for frame in from_site if is_users_file(frame.file)]
        if len(self.stack) == len(self.frames) == 1:
            self.frames = with_only_callers(self.frames[0])
        self.line = telling_frame(from_site)

    @property
    def call_text(self) -> str:
        return f"the {self.call.op}{at_line(self.line)}"

    def _passes_through(self, path: str) -> bool:
        return any(path in frame.file for frame in self.stack)

    @property
    def interface(self) -> str:
        """One of "torch", "horovod", "mpi" and "ddp"."""
        if self._passes_through("ddp/horovod/"):
            return "horovod"
        if self.call.kind is Kind.CHECKED:
            theirs = ("ddp/torch_backend/", "torch/distributed/", "torch/nn/parallel/")
            ours = self.call.label or not any(map(self._passes_through, theirs))
            return "ddp" if ours else "torch"
        return "torch" if self._library else "mpi"

    @cached_property
    def in_backward(self) -> bool:
        if self.call.label.startswith(_GRADIENT_LABELS) or self._passes_through(
            "torch/autograd/__"
        ):
            return True
        return len(self.stack) == 1 and "backward(" in source_line(self.stack[0])

    @property
    def in_forward(self) -> bool:
        inside = any(frame.function in ("forward", "_call_impl") for frame in self.stack)
        return inside and not self.in_backward

    @property
    def in_a_layer(self) -> bool:
        """One that makes collectives of its own, unlike a wrapper that only averages gradients."""
        own = self.frames and self.frames[0].function == "forward"
        return bool(own) or any(_LAYERS_THAT_COMMUNICATE.search(f.file) for f in self.stack)

    def was_made_before_by(self, rank: RankSnapshot, surely: bool = False) -> bool:
        """`surely` leaves out the calls that were recorded without their lines."""
        call = trace_of(self.rank, self.call.comm).get(self.call.seq, self.call)
        earlier = (c for c in trace_of(rank, call.comm).values() if c.site or not surely)
        return any(other.seq < call.seq and is_same(other, call) for other in earlier)

    def apart_from(self, other: "Side | None") -> list[Frame]:
        """The user's frames from where the two stacks divide, the innermost first."""
        mine, theirs = list(self.frames), list(other.frames if other else ())
        mine, theirs = _no_further_out(mine, theirs), _no_further_out(theirs, mine)
        while mine and theirs and mine[-1] == theirs[-1]:
            del mine[-1], theirs[-1]
        return mine

    def blocks(self, kind: str, other: "Side | None" = None) -> list[Block]:
        """Those around this call that the other side is not in."""
        around = (block for frame in self.apart_from(other) for block in blocks_around(frame))
        theirs = other.frames if other else ()
        return [b for b in around if b.kind == kind and not any(map(b.holds, theirs))]

    def conditions(self, other: "Side | None" = None) -> list[Block]:
        """Those that can have kept the other side from this call, with a `return` before it."""
        found = self.blocks("if", other)
        for frame in self.apart_from(other):
            before = range(start_of_function(frame), frame.line)
            for _, blocks in jumps(frame, before, r"return\b"):
                found += [block for block in blocks[:1] if block.kind == "if"]
        return [block for block in found if not _TRUE_ON_ALL_RANKS.search(block.text)]

    def conditions_in_a_loop(self) -> list[Block]:
        """Those that are tested anew each time that the call is due."""
        inner: list[Block] = []
        for block in (block for frame in self.frames for block in blocks_around(frame)):
            if block.kind == "for":
                return [condition for condition in self.conditions() if condition in inner]
            inner.append(block)
        return []

    def loop_left_by(self, other: "Side") -> Block | None:
        """A rank that is in a generator of the other side's loop is still in that loop."""
        divided_at = self.apart_from(other)[-1:]
        if any(loop.header in divided_at for loop in other.blocks("for")):
            return None
        # Where its callers are unknown, only a call that the loop has never made lies outside it.
        meet = not set(map(_function, self.frames)).isdisjoint(map(_function, other.frames))
        if not meet and (other.in_forward or other.was_made_before_by(self.rank)):
            return None
        return next(iter(self.blocks("for", other)), None)

    def jumps_in_its_loops(self, pattern: str, before: bool) -> list[tuple[Frame, list[Block]]]:
        """Such statements in the innermost loop around each frame, perhaps only `before` it."""
        found = []
        for frame in self.frames:
            if loop := next((b for b in blocks_around(frame) if b.kind == "for"), None):
                lines = range(loop.lines.start, frame.line if before else loop.lines.stop)
                for jump, blocks in jumps(frame, lines, pattern):
                    if next((b for b in blocks if b.kind == "for"), None) == loop:
                        found.append((jump, blocks))
        return found


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def _no_further_out(frames: list[Frame], others: list[Frame]) -> list[Frame]:
    """One of two stacks may lack its outer part."""
    places = [
        n for n, frame in enumerate(frames) if _function(frame) in map(_function, others[-1:])
    ]
    return frames[: places[-1] + 1] if places else frames
