"""Folders of images."""

import numpy as np
import pytest
import torch
from PIL import Image

from ddp import UsageError
from ddp.train.data import image_folders
from ddp.train.data.files import make_dataset
from ddp.train.options import Options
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
