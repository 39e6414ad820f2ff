"""Reads an image when it is needed, in one size and mode."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ddp.train.data.collating import as_tensor
from ddp.train.reading import Reading
from ddp_watchdog.model.errors import UsageError

_LARGEST_SHIFT = 1 / 8  # of a side


@contextlib.contextmanager
def opened(file: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(name := os.fsdecode(bytes(file))) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = (
            "it is damaged, or no image" if unknown else getattr(error, "strerror", "") or error
        )
        raise UsageError(
            f"Cannot read the image {name}: {reason}.\nReplace or remove it."
        ) from None


def is_grey(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) == "L"


class Images:
    """Samples of uint8, channels first. With a seed, they are shifted and flipped at random."""

    def __init__(
        self, files: np.ndarray, targets: np.ndarray, reading: Reading, seed: int | None
    ) -> None:
        self.files, self._targets, self._reading, self._seed = files, targets, reading, seed
        self.epoch = 0  # before the first, images are shown as they are

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        with opened(self.files[index]) as image:
            pixels = np.atleast_3d(np.asarray(self._uniform(image)))
        if self._seed is not None and self.epoch:
            pixels = _augmented(pixels, np.random.default_rng([self._seed, self.epoch, index]))
        return as_tensor(pixels.transpose(2, 0, 1)), as_tensor(self._targets[index])

    def _uniform(self, image: Image.Image) -> Image.Image:
        mode, (height, width) = self._reading.image_mode, self._reading.image_size
        image.draft(None, (2 * max(height, width),) * 2)  # a large JPEG is decoded at a fraction
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == mode else image.convert(mode)
        return image if image.size == (width, height) else ImageOps.fit(image, (width, height))


def _augmented(pixels: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """A crop of the same size from the image with a mirrored margin, flipped half of the time."""
    height, width, _ = pixels.shape
    margins = [round(side * _LARGEST_SHIFT) for side in (height, width)]
    padded = np.pad(pixels, [(margin, margin) for margin in (*margins, 0)], mode="reflect")
    top, left = (chance.integers(2 * margin + 1) for margin in margins)
    crop = padded[top : top + height, left : left + width]
    return crop[:, ::-1] if chance.random() < 0.5 else crop
