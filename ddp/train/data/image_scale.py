"""Finds the values of black and white in images of more than 8 bits, and scales them by those."""

from collections.abc import Iterable, Sequence

import numpy as np

from ddp_watchdog.model.errors import UsageError

_VALUES_AN_IMAGE = 4096
_FARTHEST = 16.0  # beyond black or white, after the logarithm


def measure(images: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return the images' lowest and highest value, leaving out any far from all the rest."""
    inner = []
    drawn = []
    ends = []
    for image in images:
        if len(values := image[np.isfinite(image)]):
            ends.append(np.array([values.min(), values.max()], np.float64))
            if len(values) > _VALUES_AN_IMAGE:
                values = np.random.default_rng(0).choice(values, _VALUES_AN_IMAGE)
            drawn.append(values.astype(np.float64))
            # An image's extremes may mark saturated or missing pixels, however many those are.
            inner.append(drawn[-1][~np.isin(drawn[-1], ends[-1])])
    if not ends:
        raise UsageError("--data: the training images hold only NaN.\nCheck how they were saved.")
    seen = np.concatenate(drawn + ends)
    for usual in map(np.concatenate, (inner, drawn)):
        low, high = np.quantile(usual, [0.01, 0.99], method="nearest") if len(usual) else (0, 0)
        if width := high - low:
            seen = seen[(low - width <= seen) & (seen <= high + width)]
            break
    return float(seen.min()), float(seen.max())


def scaled(values: np.ndarray, limits: Sequence[float]) -> np.ndarray:
    """Map black and NaN to 0, and white to 1. Values beyond those grow only logarithmically."""
    black, white = limits
    linear = (values.astype(np.float64) - black) / (white - black or 1.0)
    linear = np.nan_to_num(linear, copy=False, nan=0.0, posinf=1.0, neginf=0.0)
    within = linear.clip(0, 1)
    beyond = linear - within
    result: np.ndarray = within + np.sign(beyond) * np.log1p(abs(beyond)).clip(max=_FARTHEST)
    return result


def fills_16_bits(limits: Sequence[float]) -> bool:
    """Whether the values span most of 16 bits, so that 8-bit images can be scaled up to match."""
    black, white = limits
    return black >= 0 and white - black >= 1 << 15


def survives_8_bits(values: np.ndarray) -> bool:
    """Whether 16-bit values were made from 8 bits, or spread wider than a 12-bit camera's can."""
    if values.min() < 0:
        return False
    widened = not (values % 256).any() or not (values % 257).any()
    return widened or bool(np.ptp(np.quantile(values, [0.01, 0.99])) >= 1 << 12)
