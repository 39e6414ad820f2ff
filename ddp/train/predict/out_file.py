"""Writes the predictions as they come, and gives the file its name only once it is whole."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddp.train.predict.part import Lines, Part
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import counted


class OutFile:
    """The file of predictions. It has no name until `finish`, so a killed job leaves nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._writing():
            self._file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115

    def add(self, batches: Iterable[Lines]) -> None:
        for header, rows in batches:
            with self._writing():
                text = rows if self._file.tell() else header + rows
                self._file.write(text.encode(errors="replace"))

    def finish(self, part: Part) -> str:
        """Give the file its name, and return the summary. The tally must cover all ranks."""
        partial = self._path.with_name(f".{self._path.name}.{uuid.uuid4().hex}")
        try:
            with self._writing():
                with self._file, partial.open("xb") as copy:
                    self._file.seek(0)
                    shutil.copyfileobj(self._file, copy)
                partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        count = counted(part.tally.samples, "prediction")
        wrote = f"Wrote {count} to {self._path}, with {part.weights}."
        return "\n".join([wrote, *part.samples.remarks, *part.tally.describe()])

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk, which has been reported
            self._file.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"Cannot write {self._path}: {error.strerror}.\nMake room.") from None
