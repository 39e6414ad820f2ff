"""Reads an image when it is needed, in one size, mode and scale."""

import os

import numpy as np
import torch
from PIL import Image, ImageOps

from ddp.train.common.reading import Reading
from ddp.train.data import image_scale
from ddp.train.data.collating import as_tensor
from ddp.train.data.image_files import deep_values, depth_of, has_pages, opened
from ddp_watchdog.model.errors import UsageError

_LARGEST_SHIFT = 1 / 8  # of a side
_LUMA = np.array([[0.299], [0.587], [0.114]])  # as Pillow makes grey


def describe_depth(depth: str) -> str:
    return "float" if depth == "F" else f"{depth}-bit"


class Images:
    """A dataset of image files, with channels first.

    Samples are uint8, or floats from about 0 to 1 if the run reads more than 8 bits. With a seed,
    they are shifted and flipped at random.
    """

    def __init__(
        self, files: np.ndarray, targets: np.ndarray, reading: Reading, seed: int | None
    ) -> None:
        self.files = files
        self._targets = targets
        self._seed = seed
        self._mode, _, depth = reading.image_mode.partition(";")
        self._depth = depth or "8"
        self._range = reading.image_range
        self._as_format_1 = reading.as_format_1
        height, width = reading.image_size
        self._size = (width, height)  # in Pillow's order
        self.epoch = 0  # before the first, images are shown as they are

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = self._read(self.files[index])
        if self._seed is not None and self.epoch:
            pixels = _augmented(pixels, np.random.default_rng([self._seed, self.epoch, index]))
        return as_tensor(pixels.transpose(2, 0, 1)), as_tensor(self._targets[index])

    def _read(self, file: bytes) -> np.ndarray:
        if self._as_format_1:  # which took 8 bits of any image
            with opened(file, by_name=True) as image:
                return self._read_8_bits(image)
        with opened(file) as image:
            if has_pages(image):
                raise UsageError(
                    f"The image {os.fsdecode(bytes(file))} has several pages or frames.\n"
                    "Save each as a file of its own, or give whole stacks as arrays."
                )
            depths = depth_of(image), self._depth
            if depths == ("8", "8"):
                return self._read_8_bits(image)
            if depths == ("8", "16") and image_scale.fills_16_bits(self._range):
                widened = self._read_8_bits(image) * 257.0
                return image_scale.scaled(widened, self._range).astype(np.float32)
        if depths[0] == self._depth:
            return self._read_deep(*deep_values(file))
        if depths == ("16", "8") and image_scale.survives_8_bits(deep_values(file)[0]):
            with opened(file) as image:
                return self._read_8_bits(image)
        found, usual = map(describe_depth, depths)
        raise UsageError(
            f"The image {os.fsdecode(bytes(file))} has {found} values, and this run reads "
            f"{usual} ones, which are on another scale.\n"
            f"Save it with {usual} values, as the training images have, or remove it."
        )

    def _read_8_bits(self, image: Image.Image) -> np.ndarray:
        enough = 2 * max(self._size)
        image.draft(None, (enough, enough))  # a large JPEG is decoded at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image if image.mode == self._mode else image.convert(self._mode)
        return np.atleast_3d(self._fitted(image))

    def _read_deep(self, values: np.ndarray, opacity: np.ndarray | float) -> np.ndarray:
        # Scaled first, so that resizing spreads neither a NaN nor a hot pixel.
        pixels = image_scale.scaled(values, self._range) * opacity + (1.0 - opacity)
        if self._mode == "L" and pixels.shape[2] > 1:
            pixels = pixels @ _LUMA
        planes = [*pixels.astype(np.float32).transpose(2, 0, 1)]
        planes = [self._fitted(Image.fromarray(plane)) for plane in planes]
        return np.stack(planes * (Image.getmodebands(self._mode) // len(planes)), axis=2)

    def _fitted(self, image: Image.Image) -> np.ndarray:
        return np.asarray(image if image.size == self._size else ImageOps.fit(image, self._size))


def _augmented(pixels: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Shift the image at random, mirroring its edges, and flip it half of the time."""
    height, width, _ = pixels.shape
    margins = [round(side * _LARGEST_SHIFT) for side in (height, width)]
    padded = np.pad(pixels, [(margin, margin) for margin in (*margins, 0)], mode="reflect")
    top, left = (generator.integers(2 * margin + 1) for margin in margins)
    crop = padded[top : top + height, left : left + width]
    return crop[:, ::-1] if generator.random() < 0.5 else crop
