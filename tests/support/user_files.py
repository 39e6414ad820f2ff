"""Tables and images as users have them."""

import csv

import numpy as np
from PIL import Image

HEADER = ["size", "colour", "kind", "price"]


def rows(count=60):
    generator, made = np.random.default_rng(0), []
    for number in range(count):
        size = round(generator.normal(4 * (number % 3), 1), 2)
        colour, kind = ("red", "green")[number % 2], ("ant", "bee", "=cat")[number % 3]
        made.append(["" if number == 7 else str(size), colour, kind, str(round(900 + 70 * size))])
    return made


def save_table(path, table=None, separator=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(table or [HEADER, *rows()])
    return path


def save_images(folder, count=6):
    """Dark and light ones, in several sizes, modes and formats, among stray files."""
    forms = [("RGB", "jpg"), ("L", "PNG"), ("RGBA", "png"), ("P", "gif")]
    for name, level in (("dark", 40), ("light", 200)):
        (folder / name).mkdir(parents=True)
        (folder / name / "._0.jpg").write_text("resource fork")
        (folder / name / "notes.txt").write_text("notes")
        for number in range(count):
            noise = np.random.default_rng(number).integers(40, size=(8 + number, 12, 3))
            mode, suffix = forms[number % len(forms)]
            image = Image.fromarray((level + noise).astype(np.uint8)).convert(mode)
            image.save(folder / name / f"{number}.{suffix}")
    return folder
