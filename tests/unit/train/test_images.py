"""Folders of images."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from ddp import UsageError
from ddp.train.common.options import Options
from ddp.train.common.reading import Reading
from ddp.train.data import image_folders, image_scale
from ddp.train.data.files import make_dataset
from ddp.train.data.image_files import deep_values
from user_files import save_images


def read(folder, seed=None, **options):
    arrays, description = image_folders.read_for_training(folder, Options(**options))
    splits = (name[2:] for name in arrays if name[0] == "x")
    return {split: make_dataset(description.reading, arrays, split, seed) for split in splits}


def test_mixed_sizes_and_modes_become_alike(tmp_path):
    Image.fromarray(np.full((9, 9), 50 << 8, np.uint16)).save(save_images(tmp_path) / "dark/a.png")
    train = read(tmp_path, image_size=6, val_fraction=0)["train"]
    samples = [train[index] for index in range(len(train))]
    assert {image.shape for image, _ in samples} == {(3, 6, 6)}
    assert [int(image.float().mean() > 128) for image, _ in samples] == [0] * 7 + [1] * 6
    assert [int(label) for _, label in samples] == [0] * 7 + [1] * 6


def test_folders_above_the_classes_are_the_splits(tmp_path):
    for name, count in (("Train", 4), ("valid", 3), ("test", 2)):
        save_images(tmp_path / name, count)
    assert {s: len(d) for s, d in read(tmp_path).items()} == {"train": 8, "val": 6, "test": 4}
    (tmp_path / "test/dark").rename(tmp_path / "test/dim")
    with pytest.raises(UsageError, match="dim is a class that"):
        read(tmp_path)


def test_augmentation_depends_on_the_sample_and_epoch_alone(tmp_path):
    first, second, plain = (
        read(save_images(tmp_path / str(n)), s) for n, s in enumerate([0, 0, None])
    )
    first["train"].epoch = second["train"].epoch = first["val"].epoch = 1
    images = [first["train"][index][0] for index in range(5)]
    assert all(torch.equal(images[n], second["train"][n][0]) for n in reversed(range(5)))
    assert torch.equal(first["val"][0][0], plain["val"][0][0])
    first["train"].epoch = 2
    assert not all(torch.equal(images[n], first["train"][n][0]) for n in range(5))


def test_a_damaged_image_is_named(tmp_path):
    (cut := save_images(tmp_path) / "dark/1.PNG").write_bytes(cut.read_bytes()[:80])
    with pytest.raises(UsageError, match=r"dark/1\.PNG"):
        read(tmp_path, val_fraction=0)["train"][1]


def save_classes(folder, convert, suffix="tif", count=3, **options):
    """Levels from 0 to 79, with a bright patch on the left or on the right. Returns them all."""
    levels = np.random.default_rng(0).integers(20, size=(2 * count, 16, 16))
    levels[:count, 4:12, 1:7] += 60
    levels[count:, 4:12, 9:15] += 60
    for number, image in enumerate(levels):
        (place := folder / ("left", "right")[number // count]).mkdir(exist_ok=True)
        Image.fromarray(convert(image)).save(place / f"{number}.{suffix}", **options)
    return levels


def pixels_in(folder, **options):
    train = read(folder, val_fraction=0, **options)["train"]
    return np.stack([train[index][0] for index in range(len(train))])


def predicted(path, reading):
    return make_dataset(reading, image_folders.read_to_predict(path, reading), "test")[0][0]


def reading_of(folder):
    return image_folders.read_for_training(folder, Options(val_fraction=0))[1].reading


def save_deep_png(path, values):
    """Pillow writes none with several channels."""
    height, width, channels = values.shape
    head = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + head, b"IDAT" + rows, b"IEND")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def save_tiff(path, values, compressed=False, in_planes=False):
    """In the byte order of the values. Pillow writes few of these kinds."""
    order, (height, width, channels) = values.dtype.str[0], values.shape
    content = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if compressed else 1}
    tags |= {262: 1 + (channels > 1), 273: 256, 277: channels, 278: height, 279: len(content)}
    tags |= {284: 1 + in_planes, 339: 1 + "uif".index(values.dtype.kind)}
    head = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HIH", 42, 8, len(tags))
    head += b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    path.write_bytes(head.ljust(256, b"\0") + content)


DEEP = {
    "png": (lambda a: (300 + a).astype("u2"), "png"),
    "pgm": (lambda a: (300 + a).astype("i4"), "pgm"),
    "tiff": (lambda a: (300 + a).astype("<u2"), "tif"),
    "big-endian": (lambda a: (300 + a).astype(">u2"), "tif"),
    "32 bits": (lambda a: (2_000_000_000 + a).astype("i4"), "tif"),
    "fractions": (lambda a: (a / 79).astype("f4"), "tif"),
    "negative": (lambda a: (a - 1000).astype("f4"), "tif"),
    "tiny": (lambda a: (a * 1e-30).astype("f4"), "tif"),
    "huge": (lambda a: (a * 1e36).astype("f4"), "tif"),
}
FLOAT_ROUNDING = 1e-6  # a few roundings of float32, on values up to 1


@pytest.mark.parametrize("kind", DEEP)
def test_deep_images_keep_every_level(tmp_path, kind):
    levels = save_classes(tmp_path, *DEEP[kind])
    np.testing.assert_allclose(pixels_in(tmp_path)[:, 0], levels / 79, atol=FLOAT_ROUNDING)
    small = [ImageOps.fit(Image.fromarray((a / 79).astype("f4")), (6, 6)) for a in levels]
    np.testing.assert_allclose(pixels_in(tmp_path, image_size=6)[:, 0], small, atol=FLOAT_ROUNDING)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "channels"),
    [(">f4", 1), (">i2", 1), (">i4", 1), ("<u4", 1), ("<u2", 3), (">u2", 3)],
)
def test_a_tiff_gives_the_values_that_were_saved(tmp_path, dtype, channels, compressed):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 5, channels)).astype(dtype)
    save_tiff(path := tmp_path / "a.tif", values, compressed)
    assert np.array_equal(deep_values(bytes(path))[0], values)


def test_16_bit_colours_are_read_whole_or_refused(tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(3, 5, 4), dtype="u2")
    for channels, colours in ((2, 1), (3, 3), (4, 3)):
        save_deep_png(path := tmp_path / "a.png", values[..., :channels])
        assert np.array_equal(deep_values(bytes(path))[0], values[..., :colours])
    assert np.array_equal(deep_values(bytes(path))[1], values[..., 3:] / 65535)
    path.write_bytes(b"P6 5 3 4095\n" + values[..., :3].astype(">u2").tobytes())
    assert np.array_equal(deep_values(bytes(path))[0], values[..., :3])
    save_tiff(path, values[..., :3], in_planes=True)
    with pytest.raises(UsageError, match=r"a\.png: its 16-bit colours are in planes"):
        deep_values(bytes(path))


@pytest.mark.parametrize(("mark", "rows"), [(np.nan, 1), (np.inf, 1), (1e30, 1), (-9999, 4)])
def test_hot_and_missing_pixels_leave_the_scale_alone(tmp_path, mark, rows):
    def marked(levels):
        (values := levels.astype("f4"))[:rows] = mark
        return values

    levels, found = save_classes(tmp_path, marked), pixels_in(tmp_path)[:, 0]
    np.testing.assert_allclose(found[:, rows:], levels[:, rows:] / 79, atol=FLOAT_ROUNDING)
    assert abs(pixels_in(tmp_path, image_size=6)).max() < 20


def test_a_few_stars_keep_their_order_of_brightness():
    sky = np.random.default_rng(0).integers(300, 320, (2, 32, 32))
    sky[:, 5, 5] = 5000, 6000
    dim, bright = image_scale.scaled(sky, image_scale.measure(sky))[:, 5, 5]
    assert 1 < dim < bright - 0.1


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_deep_images_are_turned_upright_and_augmented(tmp_path, suffix):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    levels = save_classes(tmp_path, lambda a: (300 + a[:12]).astype("u2"), suffix, exif=exif)
    upright = np.rot90(levels[:, :12], -1, axes=(1, 2)) / 79
    np.testing.assert_allclose(pixels_in(tmp_path)[:, 0], upright, atol=FLOAT_ROUNDING)
    train = read(tmp_path, seed=0, val_fraction=0)["train"]
    plain, train.epoch = train[0][0], 1
    assert not torch.equal(train[0][0], plain)
    assert torch.isin(train[0][0], plain).all()


def test_the_scale_comes_from_the_training_images_alone(tmp_path):
    for split, lowest in (("train", 300), ("test", 340)):
        (tmp_path / split).mkdir()
        levels = save_classes(tmp_path / split, lambda a, n=lowest: (n + a).astype("u2"))
    reading = reading_of(tmp_path)
    assert reading.image_range == (300, 379)
    found = predicted(tmp_path / "test/left/0.tif", reading)[0, 0]
    np.testing.assert_allclose(found, (40 + levels[0, 0]) / 79, atol=FLOAT_ROUNDING)


@pytest.mark.parametrize(("usual", "odd"), [("u1", "u2"), ("u2", "u1"), ("u2", "f4"), ("u1", "f4")])
def test_an_image_of_another_depth_is_refused_by_name(tmp_path, usual, odd):
    levels = save_classes(tmp_path, lambda a: a.astype(usual))
    Image.fromarray(levels[0].astype(odd)).save(path := tmp_path / "left/-odd.tif")
    for attempt in (lambda: pixels_in(tmp_path), lambda: predicted(path, reading_of(tmp_path))):
        with pytest.raises(UsageError, match=r"-odd\.tif has .* values"):
            attempt()


def test_an_8_bit_copy_stands_for_an_image_that_fills_16_bits(tmp_path):
    levels = save_classes(tmp_path, lambda a: (3 * 257 * a).astype("u2"))
    Image.fromarray((3 * levels[0]).astype("u1")).save(tmp_path / "left/0.png")
    assert np.array_equal(*pixels_in(tmp_path)[:2])


def test_a_run_of_format_1_still_takes_the_high_byte(tmp_path):
    levels = save_classes(tmp_path, lambda a: (300 + 9 * a).astype("u2"))
    reading = Reading(
        "images", labels=("left", "right"), image_size=(16, 16), image_mode="L", as_format_1=True
    )
    assert np.array_equal(predicted(tmp_path, reading)[0], (300 + 9 * levels[0]) >> 8)


def test_a_colour_image_that_the_sample_missed_keeps_its_colour(tmp_path, monkeypatch):
    monkeypatch.setattr(image_folders, "_LOOKS", 1)
    save_classes(tmp_path, lambda a: a.astype("u1"))
    Image.new("RGB", (16, 16), "red").save(tmp_path / "right/red.png")
    assert pixels_in(tmp_path)[-1, :, 0, 0].tolist() == [255, 0, 0]


def test_a_stack_of_pages_is_refused_but_a_preview_is_not(tmp_path):
    pages = {"save_all": True, "append_images": [Image.new("L", (4, 4))]}
    levels = save_classes(tmp_path, lambda a: a.astype("u2"), **pages)
    np.testing.assert_allclose(pixels_in(tmp_path)[:, 0], levels / 79, atol=FLOAT_ROUNDING)
    Image.new("I;16", (4, 4)).save(tmp_path / "left/stack.tif", **pages)
    with pytest.raises(UsageError, match=r"stack\.tif has several pages"):
        pixels_in(tmp_path)
