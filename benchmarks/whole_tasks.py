"""The trainer's defaults beside each task's usual baseline: python whole_tasks.py SECTION ...

`text` takes a CSV file with the columns `text` and `label`.
"""

import argparse
import csv
import gzip
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn import datasets, linear_model, model_selection, pipeline, preprocessing

BIN = Path(sys.executable).parent
FASHION = Path("/usr/share/datasets/fashion-mnist")
PRETRAINED = "distilbert/distilbert-base-uncased"


def launch(folder: Path, *command: object) -> tuple[str, float]:
    """On 2 ranks. Returns the output, and the seconds that all of it took."""
    started, words = time.perf_counter(), [str(word) for word in command]
    prefix = [f"{BIN}/ddp", "run", "-n", "2", "--run-dir", str(folder), "--", sys.executable]
    output = subprocess.check_output([*prefix, *words], text=True, timeout=3600)
    return output, time.perf_counter() - started


def train(folder: Path, *options: object) -> tuple[str, float]:
    return launch(folder, "-m", "ddp.train", *options)


def last(name: str, output: str) -> float:
    return float(re.findall(rf"{name} ([\d.]+)", output)[-1])


def save(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Path:
    path.parent.mkdir(exist_ok=True, parents=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def tables(scratch: Path, options: argparse.Namespace) -> None:
    for name in ("wine", "breast_cancer", "diabetes"):
        data, classes, pairs = getattr(datasets, f"load_{name}")(), name != "diabetes", []
        targets = data.target_names[data.target] if classes else data.target
        kind = model_selection.StratifiedKFold if classes else model_selection.KFold
        for fold, parts in enumerate(
            kind(5, shuffle=True, random_state=0).split(data.data, targets)
        ):
            folder = scratch / f"{name}-{fold}"
            for split, rows in zip(("train", "test"), parts, strict=True):
                cells = ([*data.data[row], targets[row]] for row in rows)
                save(folder / f"{split}.csv", [*data.feature_names, "answer"], cells)
            output, _ = train(folder / "run", "--data", folder, "--target", "answer")
            linear = linear_model.LogisticRegression() if classes else linear_model.Ridge()
            peer = pipeline.make_pipeline(preprocessing.StandardScaler(), linear)
            guesses = peer.fit(data.data[parts[0]], targets[parts[0]]).predict(data.data[parts[1]])
            if classes:
                pairs.append(
                    (last("accuracy", output), 100 * np.mean(guesses == targets[parts[1]]))
                )
            else:
                pairs.append(
                    (last("RMSE", output) ** 2, np.mean((guesses - targets[parts[1]]) ** 2))
                )
        ours, theirs = np.mean(pairs, axis=0)
        print(
            f"{name}: ours {ours:.1f}, scikit-learn {theirs:.1f}; folds {np.round(pairs).tolist()}"
        )


def growth(scratch: Path, options: argparse.Namespace) -> None:
    generator, seconds = np.random.default_rng(0), {}
    for count in (100_000, 1_000_000):
        values = generator.normal(size=(count, 12)).round(4).tolist()
        rows = ([*row, "abc"[number % 3], int(row[0] > 0)] for number, row in enumerate(values))
        path = save(scratch / f"{count}.csv", [*"abcdefghijklm", "answer"], rows)
        flags = ["--data", path, "--target", "answer", "--epochs", 1, "--batch-size", 256]
        seconds[count] = train(scratch / f"run-{count}", *flags)[1]
    print(f"growth: {seconds}, ratio {seconds[1_000_000] / seconds[100_000]:.1f}")


def images(scratch: Path, options: argparse.Namespace) -> None:
    for split, stem in (("train", "train"), ("test", "t10k")):
        pixels, labels = (
            np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), "u1", offset=offset)
            for name, offset in (
                (f"{stem}-images-idx3-ubyte.gz", 16),
                (f"{stem}-labels-idx1-ubyte.gz", 8),
            )
        )
        for number, (image, label) in enumerate(
            zip(pixels.reshape(-1, 28, 28), labels, strict=True)
        ):
            (folder := scratch / "png" / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number}.png")
    for name, data in (("PNG", scratch / "png"), ("IDX", FASHION)):
        output, seconds = train(scratch / name, "--data", data, "--model", "cnn", "--epochs", 2)
        print(f"Fashion-MNIST as {name}: {last('accuracy', output)}% in {seconds:.0f} s")


def text(scratch: Path, options: argparse.Namespace) -> None:
    with options.labelled.open(newline="") as file:
        rows = [(row["text"], row["label"]) for row in csv.DictReader(file)]
    shuffled = (rows[row] for row in np.random.default_rng(0).permutation(len(rows)))
    for split, count in (("train", 720), ("val", 80), ("test", 1000)):
        save(scratch / f"{split}.csv", ["text", "label"], [next(shuffled) for _ in range(count)])
    flags = [
        "--data",
        scratch,
        "--text",
        "text",
        "--target",
        "label",
        "--model",
        f"hf:{PRETRAINED}",
    ]
    peer, ratios = Path(__file__).with_name("hugging_face_trainer.py"), []
    for seed in range(options.rounds):
        ours, ours_s = train(scratch / f"ours-{seed}", *flags, "--seed", seed)
        started = time.perf_counter()
        command = [f"{BIN}/torchrun", "--nproc-per-node", 2, peer, scratch, PRETRAINED, seed]
        theirs = subprocess.check_output([*map(str, command)], text=True, timeout=3600)
        ratios.append((theirs_s := time.perf_counter() - started) / ours_s)
        print(
            f"seed {seed}: ours {last('accuracy', ours)}% in {ours_s:.0f} s, "
            f"Trainer {last('accuracy', theirs)}% in {theirs_s:.0f} s"
        )
    print(f"Trainer's time over ours: {statistics.median(ratios):.2f}")


def main() -> None:
    sections = {section.__name__: section for section in (tables, growth, images, text)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=sections)
    parser.add_argument("--labelled", type=Path, metavar="FILE.csv")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    for name in options.sections:
        with tempfile.TemporaryDirectory() as scratch:
            sections[name](Path(scratch), options)


if __name__ == "__main__":
    main()
