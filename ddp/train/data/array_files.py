"""Finds the arrays in a data set on disk, and where their bytes lie. Nothing is unpickled."""

import contextlib
import gzip
import math
import os
import re
import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddp.train.common.reading import SPLIT_NAMES
from ddp.train.data.scratch import Scratch, Stored, needing_room, stored_in
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_few

KEYS = ("x_train", "y_train", "x_val", "y_val", "x_test", "y_test")
_FORMATS = (
    "a table (.csv, .tsv, .parquet, .jsonl), a folder of images for each class, a .txt file with "
    "--model hf:, an .npz file, a folder of .npy or IDX files, or FILE.py:FUNCTION"
)
_NPY_NAME = re.compile(r"([xy])(?:_([a-z]+))?\.npy")
_IDX_NAME = re.compile(r"(?:[\w-]+-)?(train|t10k|test)[-_](images|labels)[-._]idx\d[-._]\w+(\.gz)?")
_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
# The fixed part of a zip member's header. It ends with the lengths of the name and the extra field.
_ZIP_HEADER = struct.Struct("<26xHH")

_Choose = Callable[[list[str], Callable[[str], str | None], Path], dict[str, str]]
_Header = tuple[tuple[int, ...], bool, np.dtype[Any]]  # shape, Fortran order, dtype


def has_arrays(path: Path) -> bool:
    names = os.listdir(path) if path.is_dir() else ()
    return any("x_train" in (_npy_key(name), _idx_key(name)) for name in names)


def locate_arrays(path: Path, scratch: Scratch) -> dict[str, Stored]:
    """Find the arrays to train on, by their `KEYS`. Compressed ones are unpacked into `scratch`."""
    return _locate(path, scratch, _for_training)


def locate_to_predict(path: Path, scratch: Scratch) -> dict[str, Stored]:
    """Find the samples to predict for, as `x_test`, and any targets as `y_test`."""
    if path.suffix.lower() != ".npy":
        return _locate(path, scratch, _to_predict)
    with path.open("rb") as file:
        return {"x_test": _in_place(file, _npy_header, path, path.stat().st_size)}


def _locate(path: Path, scratch: Scratch, choose: _Choose) -> dict[str, Stored]:
    with reading(path):
        if path.is_dir():
            return _in_folder(path, scratch, choose)
        if not path.exists():
            raise UsageError(f"--data: there is nothing at {path.absolute()}.\nGive {_FORMATS}.")
        if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
            raise UsageError(f"--data: {path} is a workbook.\nSave its sheet as CSV UTF-8.")
        if path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path):
            raise UsageError(f"--data: {path} is not an .npz file.\nGive {_FORMATS}.")
        return _in_archive(path, scratch, choose)


def _in_folder(folder: Path, scratch: Scratch, choose: _Choose) -> dict[str, Stored]:
    names = sorted(entry.name for entry in folder.iterdir() if entry.is_file())
    # A download is often kept beside its unpacked copy.
    names = [n for n in names if not (n.lower().endswith(".gz") and n[: -len(".gz")] in names)]
    idx = any(map(_idx_key, names)) and not any(_npy_key(name) in KEYS for name in names)
    key_of, read_header = (_idx_key, _idx_header) if idx else (_npy_key, _npy_header)
    found = {}
    for key, name in choose(names, key_of, folder).items():
        path = folder / name
        with reading(path), path.open("rb") as file:
            compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            if compressed:
                with gzip.open(file) as stream:
                    found[key] = _unpack(stream, read_header, path, scratch)
            else:
                found[key] = _in_place(file, read_header, path, path.stat().st_size)
    return found


def _in_archive(path: Path, scratch: Scratch, choose: _Choose) -> dict[str, Stored]:
    found = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for key, name in choose(archive.namelist(), _npy_key, path).items():
            member = archive.getinfo(name)
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
                start = member.header_offset + _ZIP_HEADER.size + name_length + extra_length
                file.seek(start)
                found[key] = _in_place(file, _npy_header, path / name, start + member.file_size)
            else:
                with archive.open(member) as stream:
                    found[key] = _unpack(stream, _npy_header, path / name, scratch)
    return found


def _npy_key(name: str) -> str | None:
    """Return the key that a file's name stands for, such as `x_val` for `X_valid.npy`."""
    match = _NPY_NAME.fullmatch(name.lower())
    if not match:
        return None
    side, split = match.groups()
    if split is None:
        return side
    return f"{side}_{SPLIT_NAMES[split]}" if split in SPLIT_NAMES else None


def _idx_key(name: str) -> str | None:
    match = _IDX_NAME.fullmatch(name.lower())
    if not match or not re.search(r"(byte|short|int|float|double)(\.gz)?$", name.lower()):
        return None
    split, content, _ = match.groups()
    side = "x" if content == "images" else "y"
    return f"{side}_train" if split == "train" else f"{side}_test"


def _by_key(names: list[str], key_of: Callable[[str], str | None], place: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if key := key_of(name):
            # The two usual spellings of one IDX file are the same data.
            if key in found and (key_of is _npy_key or _plain(found[key]) != _plain(name)):
                raise UsageError(
                    f"--data: {place} has both {found[key]} and {name}.\nKeep one of them there."
                )
            found.setdefault(key, name)
    return found


def _to_predict(
    names: list[str], key_of: Callable[[str], str | None], place: Path
) -> dict[str, str]:
    found = _by_key(names, key_of, place)
    for end in ("_test", "", "_val", "_train"):
        if f"x{end}" in found:
            return {f"{side}_test": found[side + end] for side in "xy" if side + end in found}
    if len(names) == 1 and names[0].endswith(".npy"):
        return {"x_test": names[0]}
    raise UsageError(
        f"--data: {place} has no x_test. It holds: {_listed(names)}.\n"
        "Name the samples x_test or x, and any targets y_test or y."
    )


def _for_training(
    names: list[str], key_of: Callable[[str], str | None], place: Path
) -> dict[str, str]:
    found = {key: name for key, name in _by_key(names, key_of, place).items() if key in KEYS}
    splits = {"train", *map(_split_of, found)}
    wanted = [key for key in KEYS if _split_of(key) in splits]
    if missing := [key for key in wanted if key not in found]:
        raise UsageError(
            f"--data: {place} has no {' or '.join(missing)}. It holds: {_listed(names)}.\n"
            f"Name the arrays {', '.join(KEYS)}; or for IDX files, train-images-idx3-ubyte, "
            "train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte; "
            "or give images a folder for each class."
        )
    return found


def _split_of(key: str) -> str:
    _, _, split = key.partition("_")
    return split


def _plain(name: str) -> str:
    return re.sub(r"[-._]", "", name.lower().removesuffix(".gz"))


def _listed(names: Iterable[str]) -> str:
    return first_few(names, 8) or "no files"


def _npy_header(file: IO[bytes]) -> _Header:
    major, _ = np.lib.format.read_magic(file)
    read = (
        np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    )
    header: _Header = read(file)
    return header


def _idx_header(file: IO[bytes]) -> _Header:
    zero, code, dimensions = struct.unpack(">HBB", file.read(4))
    if zero or code not in _IDX_TYPES:
        raise ValueError("it does not begin as an IDX file does")
    shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
    return shape, False, np.dtype(_IDX_TYPES[code])


def _in_place(file: Any, read_header: Callable[[Any], _Header], name: Path, end: int) -> Stored:
    """Read and check the header of the array that begins at the file's position."""
    shape, fortran, dtype = read_header(file)
    if dtype.kind not in "buif":
        pickled = ", which would have to be unpickled" if dtype.hasobject else ""
        raise UsageError(
            f"--data: {name} holds values of type {dtype}{pickled}.\n"
            "Save it as one array of numbers, with classes as integers from 0."
        )
    if not shape or not math.prod(shape):
        raise UsageError(f"--data: {name} has shape {shape}.\nIt needs one row for each sample.")
    needed = math.prod(shape) * dtype.itemsize
    present = end - file.tell()
    if present < needed:
        raise ValueError(f"it is cut short, with {present:,} of {needed:,} bytes")
    return stored_in(file, shape, fortran, dtype.str)


def _unpack(
    stream: Any, read_header: Callable[[Any], _Header], name: Path, scratch: Scratch
) -> Stored:
    with needing_room():
        copy = scratch.new_file()
        shutil.copyfileobj(stream, copy)
        copy.flush()
    size = copy.tell()
    copy.seek(0)
    return _in_place(copy, read_header, name, size)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report any failure to read `path` as a UsageError."""
    try:
        yield
    except PermissionError:
        raise UsageError(f"--data: you may not read {path}.\nCheck its permissions.") from None
    except (OSError, ValueError, EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise UsageError(f"--data: {path} is damaged: {error}.\nCopy or save it again.") from None
