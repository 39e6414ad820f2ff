"""What a program's source shows about a line: the conditions, loops and signal handlers around it.

Blocks are found by their indentation, which serves for Python, C and Fortran alike.
"""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ddp_watchdog.model.evidence import Frame
from ddp_watchdog.model.log import ignoring

_HEADER = re.compile(r"(?:} *)?(if|elif|else|for|while|do|try|except)\b", re.IGNORECASE)
_NO_STATEMENT = ("#", "//", "/*", "*", "!", ")", "]", "{")
_KINDS = {"elif": "if", "else": "if", "while": "for", "do": "for"}
_CONDITION_IN_LINE = re.compile(r"\S (if .+?) else ")
_LONGEST_QUOTE = 60
_MOST_CALLERS = 4


class Block(NamedTuple):
    """`kind` is "if", "for", "try" or "except". An `else` has the `header` and text of its `if`."""

    kind: str
    header: Frame
    text: str
    lines: range

    def holds(self, frame: Frame) -> bool:
        return frame.file == self.header.file and frame.line in self.lines


def blocks_around(frame: Frame) -> list[Block]:
    """Within its function, the innermost first."""
    source = linecache.getlines(frame.file) if frame.line else []
    if not 0 < frame.line <= len(source):
        return []
    blocks, depth = [], _depth(source[frame.line - 1]) + 1
    own = source[frame.line - 1].partition("#")[0].strip()
    found = _CONDITION_IN_LINE.search(own)
    # Inside brackets, it only chooses an argument.
    if found and own.count("(", 0, found.start() + 1) == own.count(")", 0, found.start() + 1):
        blocks.append(Block("if", frame, found[1], range(frame.line, frame.line + 1)))
    for number, text in _statements(source, range(frame.line, 0, -1)):
        if _depth(text) < depth:
            if text.lstrip().startswith(("def ", "async def ")):
                break
            depth = _depth(text)
            if header := _HEADER.match(text.lstrip()):
                block = _block(frame, source, number, header[1].lower())
                is_the_test = number == frame.line and block.kind == "if" and len(block.lines) > 1
                blocks += [] if is_the_test else [block]
    return blocks


def _block(frame: Frame, source: list[str], first: int, word: str) -> Block:
    depth, opening = _depth(source[first - 1]), first
    later = _statements(source, range(first + 1, len(source) + 1))
    end = next((number for number, text in later if _depth(text) <= depth), len(source) + 1)
    if word in ("else", "elif"):
        earlier = _statements(source, range(first - 1, 0, -1))
        openers = (n for n, t in earlier if _depth(t) <= depth and t.lstrip()[:2].lower() == "if")
        opening = next(openers, first)
    header = Frame(frame.file, opening, frame.function)
    return Block(_KINDS.get(word, word), header, _quote(source[opening - 1]), range(first, end))


def _quote(line: str) -> str:
    """The header alone, where the body follows on the same line."""
    text, depth = line.strip(), 0
    in_brackets = re.match(r"\w+ *\(", text) and not text.partition("#")[0].rstrip().endswith(":")
    for place, letter in enumerate(text):
        depth += (letter in "([") - (letter in ")]")
        if not depth and (letter == ":" or (in_brackets and letter == ")")):
            text = text[: place + (letter == ")")]
            break
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def _statements(source: list[str], numbers: Iterable[int]) -> Iterator[tuple[int, str]]:
    for number in numbers:
        if (text := source[number - 1].rstrip()) and not text.lstrip().startswith(_NO_STATEMENT):
            yield number, text


def _depth(text: str) -> int:
    return len(text) - len(text.lstrip())


def jumps(frame: Frame, lines: range, pattern: str) -> list[tuple[Frame, list[Block]]]:
    """Among those lines of its file, each such statement and the blocks around it."""
    source = linecache.getlines(frame.file)
    statement = re.compile(rf"(^|[:;){{]) *({pattern})")
    numbers = (n for n, text in _statements(source, lines) if statement.search(text))
    found = (Frame(frame.file, number, frame.function) for number in numbers)
    return [(jump, blocks_around(jump)) for jump in found]


def start_of_function(frame: Frame) -> int:
    source = linecache.getlines(frame.file)
    if not 0 < frame.line <= len(source):
        return frame.line
    name = re.compile(rf"\b{re.escape(frame.function)} *\(")
    earlier = _statements(source, range(frame.line - 1, 0, -1))
    return next((number for number, text in earlier if name.search(text)), frame.line)


def with_only_callers(frame: Frame) -> list[Frame]:
    """For a Python line whose stack is lost: its callers, as far as its file has just one each."""
    frames, source = [frame], linecache.getlines(frame.file) * frame.file.endswith(".py")
    for _ in range(_MOST_CALLERS):
        name = re.compile(rf"(?<!def )\b{re.escape(frames[-1].function)}\b")
        uses = [(n, t) for n, t in _statements(source, range(1, len(source) + 1)) if name.search(t)]
        if len(uses) != 1 or f"{frames[-1].function}(" not in uses[0][1]:
            break
        frames.append(Frame(frame.file, uses[0][0], _function_around(source, uses[0][0])))
    return frames


def _function_around(source: list[str], line: int) -> str:
    depth = _depth(source[line - 1])
    for _, text in _statements(source, range(line, 0, -1)):
        if _depth(text) < depth and (found := re.match(r" *def (\w+)", text)):
            return found[1]
        depth = min(depth, _depth(text))
    return "<module>"


class SignalHandlers:
    """The handlers that some files of a program install, and the variables that those set."""

    def __init__(self, files: Iterable[str]) -> None:
        self._lines: list[tuple[str, str, range]] = []
        self._flags: set[str] = set()
        self.can_exit = False
        nodes: list[tuple[str, ast.AST]] = []
        for file in set(files):
            source = "".join(linecache.getlines(file))
            self._flags.update(re.findall(r"sig_atomic_t +(\w+)", source))
            with ignoring(SyntaxError, ValueError):
                nodes += [(file, n) for n in ast.walk(ast.parse(source * ("signal" in source)))]
        calls = (node for _, node in nodes if isinstance(node, ast.Call) and len(node.args) == 2)
        given = [_unwrapped(call.args[1]) for call in calls if _name(call.func) == "signal"]
        names = set(map(_name, given))
        for file, node in nodes:
            if isinstance(node, ast.FunctionDef) and node.name in names:
                self._add(file, node.name, node)
            elif isinstance(node, ast.Lambda) and node in given:
                self._add(file, "<lambda>", node)

    def _add(self, file: str, name: str, handler: ast.FunctionDef | ast.Lambda) -> None:
        self._lines.append((file, name, range(handler.lineno, (handler.end_lineno or 0) + 1)))
        for node in ast.walk(handler):
            if isinstance(node, ast.Global | ast.Nonlocal):
                self._flags.update(node.names)
            elif isinstance(node, ast.Attribute) and node.attr in ("set", "append", "update"):
                self._flags.add(_name(node.value))
            elif isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store:
                self._flags.add(_name(node) or _name(node.value))
            elif isinstance(node, ast.Name | ast.Attribute):
                self.can_exit |= _name(node) in ("exit", "_exit", "SystemExit")

    def holds(self, frame: Frame) -> bool:
        places = self._lines
        return any((frame.file, frame.function) == p[:2] and frame.line in p[2] for p in places)

    def decide(self, condition: Block) -> bool:
        return not self._flags.isdisjoint(re.findall(r"\w+", condition.text))


def _unwrapped(handler: ast.expr) -> ast.expr:
    is_partial = isinstance(handler, ast.Call) and _name(handler.func) == "partial"
    return handler.args[0] if isinstance(handler, ast.Call) and is_partial else handler


def _name(node: ast.AST) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")
