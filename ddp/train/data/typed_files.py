"""Reads a Parquet or JSON Lines file, a block of rows at a time."""

import bisect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import json, parquet

from ddp.train.data import separated_files
from ddp.train.data.separated_files import Block
from ddp_watchdog.model.errors import UsageError

_PARQUET_ROWS = 8192
_PARQUET_BUFFER_BYTES = 64 << 10  # of each column


class ParquetFile:
    """A Parquet file. Its rows are numbered from 1."""

    separator = ""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names: list[str] = parquet.read_schema(path).names

    def blocks(self, without_blank_lines: bool) -> Iterator[Block]:
        row = 1
        with parquet.ParquetFile(
            self._path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(_PARQUET_ROWS, use_threads=False):
                yield Block(batch.columns, range(row, row + len(batch)))
                row += len(batch)


class JsonLinesFile:
    """A JSON Lines file. Rows may lack keys, and are numbered from 1, skipping blank lines."""

    separator = ""

    def __init__(self, path: Path, times_as_typed: bool) -> None:
        self._path = path
        self._times_as_typed = times_as_typed
        self._texts: list[tuple[str, Any]] = []  # the keys that Arrow would turn into times
        self.names = [*{name: None for table, _ in self._tables() for name in table.column_names}]

    def blocks(self, without_blank_lines: bool) -> Iterator[Block]:
        for table, rows in self._tables():
            found = dict(zip(table.column_names, table.columns, strict=True))
            absent = pa.nulls(len(rows))
            columns = [found[n].combine_chunks() if n in found else absent for n in self.names]
            yield Block(columns, rows)

    def _tables(self) -> Iterator[tuple[Any, range]]:
        row = 1
        with self._path.open("rb") as file:
            while data := file.read(separated_files.BLOCK_BYTES) + file.readline():
                if data.isspace():
                    continue
                table = self._parse(data, row)
                times = [field.name for field in table.schema if pa.types.is_timestamp(field.type)]
                if times and self._times_as_typed:
                    self._texts += [(name, pa.string()) for name in times]
                    table = self._parse(data, row).select(table.column_names)
                yield table, range(row, row + len(table))
                row += len(table)

    def _parse(self, data: bytes, first_row: int) -> Any:
        try:
            return self._read(data)
        except pa.ArrowInvalid as error:
            lines = [line for line in data.splitlines() if line.strip()]
            # Find the first line with which the block fails.
            place = bisect.bisect(
                range(len(lines)), False, key=lambda n: self._fail(lines[: n + 1])
            )
            reason = str(error).splitlines()[0].partition(" in row ")[0].rstrip(".")
            raise UsageError(
                f"{self._path}, row {first_row + place}: {reason}.\n"
                "Make each line a JSON object, and give each key one type of value, or null."
            ) from None

    def _fail(self, lines: list[bytes]) -> bool:
        try:
            self._read(b"\n".join(lines))
        except pa.ArrowInvalid:
            return True
        return False

    def _read(self, data: bytes) -> Any:
        return json.read_json(
            pa.BufferReader(data),
            json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            json.ParseOptions(explicit_schema=pa.schema(self._texts)),
        )
