"""Opens an image file, and reads all its bits where Pillow would drop or misread some."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
)

from ddp_watchdog.model.errors import UsageError

_GREY_AND_ALPHA = "LA;16B"  # of a PNG, which Pillow opens as RGBA
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
# Values of TIFF's tags.
_SIGNED = 2
_WHITE_IS_ZERO = 0
_IN_PLANES = 2


@contextlib.contextmanager
def opened(file: bytes, by_name: bool = False) -> Iterator[Image.Image]:
    """Open an image, and report any failure to read it as a UsageError.

    It is opened as a stream unless `by_name`. Given a name, Pillow maps a plain TIFF into memory,
    and garbles one that is stored rotated.
    """
    name = os.fsdecode(bytes(file))
    try:
        with open(name, "rb") as stream, Image.open(name if by_name else stream) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", "") or error
        if isinstance(error, UnidentifiedImageError):
            reason = "it is damaged, or of a kind that Pillow does not read"
        raise UsageError(
            f"Cannot read the image {name}: {reason}.\nReplace or remove it."
        ) from None


def _tags(image: Any) -> Any:
    return getattr(image, "tag_v2", {})


def _decoding(image: Any) -> tuple[Any, ...]:
    """Return the arguments of the image's decoder. The first is the layout of a pixel."""
    if not image.tile:
        return ("",)
    _, _, _, arguments = image.tile[0]
    return arguments if isinstance(arguments, tuple) else (arguments,)


def is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L" or _decoding(image)[0] == _GREY_AND_ALPHA


def depth_of(image: Image.Image) -> str:
    """Return the bits of a value, such as "8", or "F" for floats. Call it before loading."""
    if image.mode == "F":
        return "F"
    layout, *others = _decoding(image)
    bits = max(_tags(image).get(BITSPERSAMPLE, (8,)))
    if image.format in ("PNG", "PPM") and ";16" in layout:
        bits = 16
    elif image.format == "PPM" and others:
        bits = int(others[0] or 0).bit_length()
    return str(max(bits, 8))


def has_pages(image: Image.Image) -> bool:
    """Whether the file has several pages. A preview, smaller or in an MPO, does not count."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    sizes = [page.size for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return any(width * height >= image.width * image.height for width, height in sizes[1:])


def deep_values(file: bytes) -> tuple[np.ndarray, np.ndarray | float]:
    """Read an image of more than 8 bits, and how opaque each pixel is, from 0 to 1.

    The values are upright, and have one or three channels on the last axis.
    """
    with opened(file) as image:
        tags = dict(_tags(image))
        depth = depth_of(image)
        layout = _decoding(image)[0]
        if image.format == "PPM" and depth != "F":
            return _netpbm_values(image, file), 1.0
        in_planes = tags.get(PLANAR_CONFIGURATION) == _IN_PLANES and len(image.getbands()) > 1
        if in_planes or layout.startswith(("CMYK", "RGBa")):
            raise ValueError(
                "its 16-bit colours are in planes, CMYK or premultiplied, "
                "which Pillow reads only to 8 bits (it reads plain RGB whole)"
            )
        clear = image.info.get("transparency")
    if layout == _GREY_AND_ALPHA:
        values = _decoded(file, "RGBA").view(">u2")
    elif layout.startswith("RGB"):
        # Pillow keeps the high byte of each value. Told the other byte order, it keeps the low.
        low = _decoded(file, layout[:-1] + _OTHER_BYTE[layout[-1]])
        values = _decoded(file, layout).astype(np.uint16) << 8 | low
    else:
        values = _decoded(file, layout)
    if depth == "32" and _SIGNED not in tags.get(SAMPLEFORMAT, ()):
        values = values.view(np.uint32)
    if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        values = -values if depth == "F" else ~values
    if values.shape[2] in (2, 4):
        return values[..., :-1], values[..., -1:] / 0xFFFF
    return values, 1.0 if clear is None else (values != clear).any(2, keepdims=True)


def _decoded(file: bytes, layout: str) -> np.ndarray:
    with opened(file) as image:
        tiles: Any = image.tile  # type: ignore[attr-defined]
        for place, (decoder, box, offset, arguments) in enumerate(tiles):
            if decoder == "libtiff":  # which has put the bytes into this machine's order already
                layout = re.sub(r"(16|32)B([FS])", r"\1N\2", layout)
            changed = (layout, *arguments[1:]) if isinstance(arguments, tuple) else layout
            tiles[place] = getattr(tiles[place], "_make", tuple)((decoder, box, offset, changed))
        ImageOps.exif_transpose(image, in_place=True)
        return np.atleast_3d(np.asarray(image))


def _netpbm_values(image: Any, file: bytes) -> np.ndarray:
    decoder, _, offset, _ = image.tile[0]
    content = Path(os.fsdecode(bytes(file))).read_bytes()[offset:]
    shape = image.height, image.width, len(image.getbands())
    if decoder == "ppm_plain":
        return np.array(re.sub(rb"#.*", b"", content).split()).astype(np.uint16).reshape(shape)
    return np.frombuffer(content, ">u2", np.prod(shape)).reshape(shape)
