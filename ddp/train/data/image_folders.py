"""Lists the images in a folder for each class."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ImageOps

from ddp.train.common.options import Options
from ddp.train.common.reading import SPLIT_NAMES, Reading
from ddp.train.common.task import IGNORED, NO_TARGET, Task
from ddp.train.data import image_scale
from ddp.train.data.datasets import Description, hold_out, refuse_second_validation_set
from ddp.train.data.image_files import deep_values, depth_of, is_grey, opened
from ddp.train.data.images import describe_depth
from ddp_watchdog.model.errors import UsageError
from ddp_watchdog.report.phrases import first_few

_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pnm",
)
_LOOKS = 512  # the most images that are opened to choose a size and a mode
# Without --image-size: the longest side that is left as it is, and the longest that we resize to.
_LARGEST_KEPT = 128
_LARGEST_CHOSEN = 64


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _folders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not _is_system_file(p.name) and p.is_dir())


def _images(folder: Path) -> list[str]:
    found = []
    for place, below, names in os.walk(folder, onerror=_raise, followlinks=True):
        below[:] = [name for name in below if not _is_system_file(name)]
        names = [n for n in names if n.lower().endswith(_SUFFIXES) and not _is_system_file(n)]
        found += [os.path.join(place, name) for name in names]
    return sorted(found)


def _raise(error: OSError) -> None:
    raise error


def _by_class(folder: Path) -> dict[str, list[str]]:
    return {each.name: files for each in _folders(folder) if (files := _images(each))}


def _names(files: Iterable[str]) -> np.ndarray:
    return np.array([os.fsencode(os.path.abspath(file)) for file in files])


def _number(name: str, labels: Sequence[str]) -> int:
    """Return the class that a folder's name means, in any case of letters, or IGNORED."""
    alike = [place for place, label in enumerate(labels) if label.casefold() == name.casefold()]
    return labels.index(name) if name in labels else next(iter(alike), IGNORED)


def read_for_training(
    folder: Path, options: Options, earlier: Reading | None = None
) -> tuple[dict[str, np.ndarray], Description] | None:
    """List the images and their classes. Returns None if no folder in `folder` has an image.

    `earlier` is how a resumed run read its images, if that has to be kept.
    """
    tops = {
        SPLIT_NAMES[p.name.lower()]: p for p in _folders(folder) if p.name.lower() in SPLIT_NAMES
    }
    # Among other folders, `train` may be a class of vehicles.
    has_splits = "train" in tops and (len(tops) > 1 or any(map(_images, _folders(tops["train"]))))
    tops = tops if has_splits else {"train": folder}
    found = {split: _by_class(top) for split, top in tops.items()}
    labels = tuple(found["train"])
    if len(labels) < 2:
        if not labels and not _images(tops["train"]):
            return None
        raise UsageError(
            f"--data: {tops['train']} has images in {len(labels)} folder(s).\n"
            "Put each class's images in a folder of its own, and give the folder above those."
        )
    arrays = {}
    notes = {"classes": first_few(labels, 12)}
    for split, classes in found.items():
        if unknown := [name for name in classes if _number(name, labels) == IGNORED]:
            raise UsageError(
                f"--data: {tops[split] / unknown[0]} is a class that {tops['train']} lacks.\n"
                "Give the classes the same names in both, or move that folder away."
            )
        if not classes:
            notes["left out"] = f"{tops[split]}, which has no folder for each class"
            continue
        arrays[f"x_{split}"] = _names(file for files in classes.values() for file in files)
        numbers = [_number(name, labels) for name in classes]
        arrays[f"y_{split}"] = np.repeat(numbers, [*map(len, classes.values())])
    if "x_val" in arrays:
        refuse_second_validation_set(options.val_fraction)
    else:
        files = arrays["x_train"]
        targets = arrays["y_train"]
        for split, rows in hold_out(targets, options.val_fraction, options.seed).items():
            arrays |= {f"x_{split}": files[rows], f"y_{split}": targets[rows]}
    if earlier and earlier.kind == "images":
        reading = earlier
        form = "read as when this run began"
    else:
        reading, form = _choose_form(arrays["x_train"], options.image_size)
    notes["images"] = f"{form}, augmented" if options.augment else form
    return arrays, Description(replace(reading, labels=labels), Task(len(labels), ()), notes)


def _choose_form(files: np.ndarray, side: int | None) -> tuple[Reading, str]:
    """Choose the size, mode and scale for all images, and describe that choice for the header."""
    sizes = []
    by_depth = defaultdict(list)
    for file in files[:: math.ceil(len(files) / _LOOKS)]:
        with opened(file) as image:
            by_depth[depth_of(image)].append(file)
            # A larger image is cropped to a square, so its orientation does not matter here.
            if max(image.size) <= _LARGEST_KEPT:
                ImageOps.exif_transpose(image, in_place=True)
            sizes.append((image.height, image.width))
    size = sizes[0]
    if side or len(set(sizes)) > 1 or max(size) > _LARGEST_KEPT:
        side = side or min(statistics.median_low(map(min, sizes)), _LARGEST_CHOSEN)
        size = (side, side)
    mode, word = ("L", "grey") if all(map(_is_grey, files)) else ("RGB", "colour")
    form = f"{size[0]} x {size[1]} (see --image-size), {word}"
    limits = (0.0, 255.0)
    depth = max(by_depth, key=lambda depth: len(by_depth[depth]))
    if depth != "8":
        limits = image_scale.measure(deep_values(file)[0] for file in by_depth[depth])
        mode += f";{depth}"
        black, white = (f"{limit:.{4 if depth == 'F' else 10}g}" for limit in limits)
        form += f", {describe_depth(depth)} values from {black} to {white}"
    return Reading("images", image_size=size, image_mode=mode, image_range=limits), form


def _is_grey(file: bytes) -> bool:
    with opened(file) as image:
        return is_grey(image)


def read_to_predict(path: Path, reading: Reading) -> dict[str, np.ndarray]:
    """List one image, or all below a folder. A folder named for a class gives their target."""
    if not (files := _images(path) if path.is_dir() else [str(path)]):
        raise UsageError(f"--data: {path} has no images.\nGive an image, or a folder of them.")
    folders = [Path(os.path.relpath(file, path)).parts[:-1] for file in files]
    numbers = {name: _number(name, reading.labels) for name in set().union(*folders)}
    known = ([numbers[name] for name in names if numbers[name] != IGNORED] for names in folders)
    targets = np.array([some[-1] if some else IGNORED for some in known])
    unlabelled = np.zeros((len(files), *NO_TARGET))
    return {"x_test": _names(files), "y_test": targets if (targets >= 0).any() else unlabelled}
