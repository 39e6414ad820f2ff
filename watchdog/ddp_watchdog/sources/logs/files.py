"""Finds the logs and dumps under the paths that the user gave, and reads each."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.model.log_evidence import Dump
from ddp_watchdog.sources.logs.dumps import MOST_DUMP_BYTES, CutShortError, DumpReader, is_pickle
from ddp_watchdog.sources.logs.lines import plain
from ddp_watchdog.sources.logs.log_file import LogFile

_START_BYTES = 2**16
# A folder may also hold the program, whose text can look like the errors that it prints.
_NO_LOGS = (".py", ".ipynb", ".sh", ".sbatch", ".slurm", ".md", ".html", ".json", ".cpp", ".h")
_ATTEMPT = re.compile(r"attempt_(\d{1,6})")  # torchrun makes these under its --log-dir
_DUMPS_RANK = re.compile(r"(?<!\d)(\d{1,6})(\.pkl|\.pickle)?$")


class Files:
    """The contents of some files and folders.

    A file that cannot be read is refused if the user named it. In a folder it is passed over with
    a note, unless its name says that it is a dump.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.logs: list[LogFile] = []
        self.dumps: list[Dump] = []
        self.notes: list[str] = []
        self.last_written = 0.0
        with contextlib.closing(DumpReader()) as self._dump_reader:
            for path, is_named in sorted(self._list(paths).values()):
                self._read(path, is_named)
        if not (self.logs or self.dumps):
            raise UsageError(
                f"There is no log or dump in {plain(', '.join(paths))}.\n"
                + " ".join([*self.notes[:1], "Give the job's output, such as slurm-1234.out."])
            )

    def _list(self, paths: Sequence[str]) -> dict[str, tuple[str, bool]]:
        """Return each file once, with whether the user named it."""
        found: dict[str, tuple[str, bool]] = {}
        for path in sorted(paths):
            for inner in self._walk(path) if path != "-" and os.path.isdir(path) else ():
                found.setdefault(os.path.realpath(inner), (inner, False))
        named = (path for path in sorted(paths) if path == "-" or not os.path.isdir(path))
        return found | {os.path.realpath(path): (path, True) for path in named}

    def _walk(self, top: str) -> Iterator[str]:
        def note(error: OSError) -> None:
            self.notes.append(f"Cannot read {plain(error.filename)}: {error.strerror}.")

        for folder, inner, names in os.walk(top, onerror=note):
            attempts = sorted(filter(_ATTEMPT.fullmatch, inner), key=lambda name: (len(name), name))
            inner[:] = sorted(n for n in inner if n not in attempts[:-1] and not n.startswith("."))
            for name in sorted(names):
                path = os.path.normpath(os.path.join(folder, name))
                if os.path.isfile(path) and not name.endswith(_NO_LOGS):
                    yield path

    def _read(self, path: str, is_named: bool) -> None:
        name = "standard input" if path == "-" else plain(path)
        try:
            with open(sys.stdin.fileno() if path == "-" else path, "rb") as stream:
                if is_pickle(start := stream.read(_START_BYTES)):
                    is_named |= bool(re.search(r"rank|trace", Path(path).name))
                    self._read_dump(name, start, stream)
                else:
                    self._read_log(name, start, stream)
                written = os.fstat(stream.fileno()).st_mtime if os.path.isfile(path) else 0.0
                self.last_written = max(self.last_written, written)
        except (OSError, UsageError) as error:
            reason = f"Cannot read {name}: {error.strerror}." if isinstance(error, OSError) else ""
            if is_named and not isinstance(error, CutShortError):
                raise UsageError(reason or str(error)) from None
            self.notes.append(reason or str(error).partition("\n")[0])

    def _read_log(self, name: str, start: bytes, stream: BinaryIO) -> None:
        text = start.decode(errors="replace")
        if 4 * (text.count("\ufffd") + text.count("\0")) > len(text):
            raise UsageError(
                f"{name} is neither text in UTF-8 nor a flight-recorder dump.\n"
                "Unpack or convert it first, as in: zcat FILE | ddp report --logs -"
            )
        if not start:
            self.notes.append(f"{name} is empty.")
        self.logs.append(LogFile(name, start, stream))

    def _read_dump(self, name: str, start: bytes, stream: BinaryIO) -> None:
        if not (rank := _DUMPS_RANK.search(name)):
            raise UsageError(
                f"{name} is a pickle, but its name does not end in a rank.\n"
                "A dump's rank is only in its name. Give it the name that PyTorch gave it."
            )
        try:
            data = start + stream.read(MOST_DUMP_BYTES + 1 - len(start))
            if len(data) > MOST_DUMP_BYTES:
                raise UsageError(f"it is larger than {MOST_DUMP_BYTES >> 20} MiB")
            self.dumps.append(self._dump_reader.read(name, int(rank[1]), data))
        except UsageError as error:
            raise type(error)(
                f"{name} was not loaded as a flight-recorder dump: {error}.\n"
                "Only plain data is loaded. Leave this file out."
            ) from None
