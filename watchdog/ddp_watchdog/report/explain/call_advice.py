"""Advice for ranks that disagree on their collectives. Each piece needs evidence of its own."""

import re

from ddp_watchdog.model.evidence import UNKNOWN_ARGUMENTS, Frame, RankSnapshot
from ddp_watchdog.model.frames import line_text
from ddp_watchdog.report.explain.program_text import Block, SignalHandlers
from ddp_watchdog.report.explain.sides import Side
from ddp_watchdog.report.phrases import listed, name_ranks

_AGREE = {
    "ddp": "`comm.any(flag)`",
    "torch": "an all_reduce of a flag",
    "horovod": "hvd.allreduce of a flag",
    "mpi": "an allreduce of a flag",
}
_EVEN_OUT = {
    "ddp": "Put the loop in `with model.join():`, or use ddp.DataLoader, which evens them out.",
    "torch": "Give all the same number, or put the loop in DDP's `with model.join():`.",
    "horovod": "Give all the same number, or call hvd.join() after the loop.",
    "mpi": "Give all the same number, or let a rank without data join in each call with zeros.",
}
_NAMES_A_RANK = re.compile(
    r"rank|\bmy_?id\b|is_(\w+_)?(main|master|root|chief|zero)|master_process|process_index",
    re.IGNORECASE,
)
_NAMED_AS_A_HANDLER = re.compile(r"sig(nal|term|int|usr\d?)_?handler|(handle|on)_sig")
_SAME_LENGTH_ON_ALL_RANKS = re.compile(r"range\([\d_]+\)$|^while True$")
_PARTS = re.compile(
    r"(?:(?P<operator>.+) of )?(?P<count>[\d,]+ )?(?P<dtype>(?!root)\w+)? ?(?P<root>root \d+)?"
)
_LEAVES = r"break\b|return\b|(sys\.|os\._)?exit\("


def for_different_calls(odd: Side, usual: Side) -> list[str]:
    """Empty if nothing shows why they differ."""
    pairs = (odd, usual), (usual, odd)
    for rule in (_in_a_signal_handler, _inside_the_model):
        if advice := next(filter(None, (rule(*pair) for pair in pairs)), ""):
            return [advice]
    if _are_branches_of_one_call(odd, usual):
        return _same_arguments(odd, usual)
    guarded = [(s, o, block) for s, o in pairs for block in s.conditions(o)]
    for side, other, block in guarded:
        if advice := _for_some_ranks_only(side, other.rank, block):
            return [advice]
    found = [_agree_on(side, block) for side, _, block in guarded[:1]]
    found += [advice for side, other in pairs if (advice := _skipped(side, other))][:1]
    # The loop that a rank has left is the one with a backward in it, or else the earlier one.
    for side, other in sorted(pairs, key=lambda p: (not p[0].in_backward, _outer_line(*p))):
        repeats = side.in_backward or side.in_forward or side.was_made_before_by(other.rank)
        if repeats and (loop := side.loop_left_by(other)):
            return [*found, *_left_the_loop(side, loop, name_ranks(other.ranks))]
    return found or _sent_fewer_gradients(odd, usual) or _same_arguments(odd, usual)


def for_a_call_never_made(side: Side, absent: RankSnapshot, who: str) -> list[str]:
    """For ranks that made a call, and one that finished without it. `who` names all such."""
    if advice := _in_a_signal_handler(side, None):
        return [advice]
    found = [_agree_on(side, block) for block in side.conditions_in_a_loop()[:1]]
    if not (side.was_made_before_by(absent) or side.in_backward or side.in_forward):
        for block in side.conditions():
            if advice := _for_some_ranks_only(side, absent, block):
                return [advice]
        innermost = (b for b in side.conditions() if b.header.function == side.frames[0].function)
        return found or [_agree_on(side, block) for block in innermost][:1]
    found += filter(None, [_skipped(side, None)])
    if SignalHandlers(frame.file for frame in side.frames).can_exit:
        found.append(f"A signal handler exits, perhaps only on {who}. {_only_set_a_flag(side)}")
    loop = next(iter(side.blocks("for")), None)
    if found and loop and _SAME_LENGTH_ON_ALL_RANKS.search(loop.text):
        return found + _stopped_early(side)
    return found + _left_the_loop(side, loop, who)


def _outer_line(side: Side, other: Side) -> int:
    return sum(frame.line for frame in side.apart_from(other)[-1:])


def _quoted(block: Block) -> str:
    return f"`{block.text}` at {line_text(block.header)}"


def _only_set_a_flag(side: Side) -> str:
    return (
        f"Let the handler only set a flag. At each step, agree on it with {_AGREE[side.interface]}"
        ", and then act together."
    )


def _in_a_signal_handler(side: Side, other: Side | None) -> str:
    handlers = SignalHandlers(frame.file for frame in (*side.frames, *(other or side).frames))
    for frame in side.stack:
        if handlers.holds(frame) or _NAMED_AS_A_HANDLER.search(frame.function):
            return (
                f"A signal handler made {side.call_text}, and a signal does not reach all ranks "
                f"at the same point. {_only_set_a_flag(side)}"
            )
    return next(
        (_agree_on_a_signal(side, b) for b in side.conditions(other) if handlers.decide(b)), ""
    )


def _agree_on_a_signal(side: Side, block: Block) -> str:
    return (
        f"A signal decides {_quoted(block)}, and it does not reach all ranks at the same step. "
        f"Agree on it first, with {_AGREE[side.interface]}."
    )


def _inside_the_model(side: Side, other: Side) -> str:
    """Two passes of one step differ. A forward beside a backward may also be of the next step."""
    if not (side.in_a_layer and (other.in_forward or other.in_backward)):
        return ""
    branches = [block for block in side.conditions(other) if block.header.function == "forward"]
    if side.in_forward and other.in_forward:
        callers = zip(_outside_the_model(side), _outside_the_model(other), strict=False)
        if any(mine != theirs for mine, theirs in callers):
            return ""
    elif side.in_forward and not branches:
        if other.conditions(side) or _skipped(other, side):
            return ""
    elif other.in_forward or not (side.in_forward or side.in_backward):
        return ""
    branches += [block for block in other.conditions(side) if block.header.function == "forward"]
    return (
        f"The ranks ran different modules{f' (see {_quoted(branches[0])})' if branches else ''}. "
        "One that communicates, as under FSDP or with SyncBatchNorm, must run on all ranks or "
        "none: choose from a shared seed, or run it everywhere and multiply its output by zero."
    )


def _outside_the_model(side: Side) -> list[Frame]:
    names = [frame.function for frame in side.frames]
    return side.frames[len(names) - names[::-1].index("forward") if "forward" in names else 0 :]


def _are_branches_of_one_call(one: Side, other: Side) -> bool:
    mine, theirs = (
        {b.header for b in a.blocks("if", b_)} for a, b_ in ((one, other), (other, one))
    )
    return one.call.op == other.call.op and bool(mine & theirs)


def _for_some_ranks_only(side: Side, other: RankSnapshot, block: Block) -> str:
    if (
        not _NAMES_A_RANK.search(block.text)
        or side.in_backward
        or side.was_made_before_by(other, surely=True)
    ):
        return ""
    return (
        f"Because of {_quoted(block)}, only {name_ranks(side.ranks)} made {side.call_text}. "
        "Make every rank make it, or none."
    )


def _agree_on(side: Side, block: Block) -> str:
    if re.search(r"\.grad\b", block.text):
        return (
            f"A module that only some ranks ran makes them differ at {_quoted(block)}. "
            "Reduce zeros for a gradient that is missing."
        )
    return f"The ranks may differ on {_quoted(block)}. {_skip_together(side)}"


def _skip_together(side: Side) -> str:
    ours = side.in_backward and side.interface == "ddp"
    otherwise = ", or call model.sync_gradients() in place of backward" if ours else ""
    return f"Let all ranks decide together, with {_AGREE[side.interface]}{otherwise}."


def _skipped(side: Side, other: Side | None) -> str:
    """The other side did not make this call, because of a `continue` or an error that it caught."""
    if other and not (side.in_backward or side.was_made_before_by(other.rank)):
        return ""
    if skips := side.jumps_in_its_loops(r"continue\b", before=True):
        how = f"the `continue` at {line_text(skips[0][0])}"
    elif tries := [b for b in side.blocks("try", None) if _is_in_a_loop(side, b)]:
        how = f"an error inside the `try` at {line_text(tries[0].header)}"
    else:
        return ""
    return f"A rank skips {side.call_text} by {how}. {_skip_together(side)}"


def _is_in_a_loop(side: Side, block: Block) -> bool:
    return any(loop.holds(block.header) for loop in side.blocks("for"))


def _stopped_early(side: Side) -> list[str]:
    handlers = SignalHandlers(frame.file for frame in side.frames)
    for jump, blocks in side.jumps_in_its_loops(_LEAVES, before=False):
        if blocks[0].kind == "if" and handlers.decide(blocks[0]):
            return [_agree_on_a_signal(side, blocks[0])]
        return [
            f"A rank can leave the loop alone at {line_text(jump)}. Decide an early stop together, "
            f"with {_AGREE[side.interface]}."
        ]
    return []


def _left_the_loop(side: Side, loop: Block | None, who: str) -> list[str]:
    stopped = _stopped_early(side)
    if stopped and loop and _SAME_LENGTH_ON_ALL_RANKS.search(loop.text):
        return stopped
    where = f" in the loop at {line_text(loop.header)}" if loop else ""
    return [*stopped, f"Check whether {who} had fewer batches{where}. {_EVEN_OUT[side.interface]}"]


def _sent_fewer_gradients(odd: Side, usual: Side) -> list[str]:
    """Nothing lets a rank skip that backward, and the other call is one that all ranks make."""
    for side, other in ((odd, usual), (usual, odd)):
        all_make_it = other.in_backward or other.was_made_before_by(side.rank)
        in_one_loop = any(any(map(loop.holds, other.frames)) for loop in side.blocks("for"))
        if side.interface == "torch" and side.in_backward and all_make_it and in_one_loop:
            return [
                "Check whether some ranks left out a module, and so sent fewer gradients. "
                "DDP allows that only with find_unused_parameters=True."
            ]
    return []


def _same_arguments(odd: Side, usual: Side) -> list[str]:
    """If the two are one call of the program."""
    one, other = odd.call, usual.call
    is_one_call = odd.line == usual.line or _are_branches_of_one_call(odd, usual)
    if (one.op, one.label) != (other.op, other.label) or (odd.frames and not is_one_call):
        return []
    parts = [
        _PARTS.fullmatch(c.arguments) for c in (one, other) if c.arguments != UNKNOWN_ARGUMENTS
    ]
    if one.arguments == other.arguments or len(parts) < 2 or not (parts[0] and parts[1]):
        return []
    differing = [name for name, text in parts[0].groupdict().items() if text != parts[1][name]]
    conditions = odd.conditions() if "count" in differing else []
    out_of_step = odd.was_made_before_by(usual.rank) and usual.was_made_before_by(odd.rank)
    if skips := [block for block in conditions if out_of_step or ".grad" in block.text]:
        return [_agree_on(odd, skips[0])]
    if out_of_step and (advice := _skipped(odd, None)):
        return [advice]
    may_be_padded = differing == ["count"] and "gather" in one.op
    pad = " Pad a short part to the common size." if may_be_padded else ""
    return [f"Pass the same {listed(differing)} to {odd.call_text} on every rank.{pad}"]
