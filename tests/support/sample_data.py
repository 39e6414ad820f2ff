"""Small data sets, saved in the ways that people save them."""

import gzip
import json
import struct

import numpy as np
import torch
from safetensors.torch import load_file

from launching import PROGRAMS, QUICK, Job

OWN = PROGRAMS / "own_code.py"
STEADY = ["--schedule", "constant", "--warmup-steps", 0, "--batch-size", 8]
NOISY = [*STEADY, "--model", f"{OWN}:noisy_model", "--data", f"{OWN}:NoisyPoints"]
IDX_NAMES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


def images(train=11, test=7, shape=(8, 8)):
    generator, arrays = np.random.default_rng(0), {}
    for split, count in (("train", train), ("test", test)):
        arrays[f"x_{split}"] = generator.integers(256, size=(count, *shape), dtype=np.uint8)
        arrays[f"y_{split}"] = (np.arange(count) % 3).astype(np.uint8)
    return arrays


def changed(arrays, x=lambda a: a, y=lambda a: a):
    return {key: (x if key[0] == "x" else y)(array) for key, array in arrays.items()}


def save_npy(folder, arrays):
    folder.mkdir()
    for key, array in arrays.items():
        np.save(folder / key, array)
    return folder


def save_idx(folder, arrays, rename=lambda name: name):
    folder.mkdir()
    for key, array in arrays.items():
        content = (
            struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        )
        name = rename(IDX_NAMES[key])
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def train_many(folder, runs, ranks, env=QUICK):
    """Return the message of each run that was refused."""
    (folder / "runs.json").write_text(json.dumps({k: list(map(str, v)) for k, v in runs.items()}))
    Job(folder, [PROGRAMS / "train_many.py"], ranks, env).succeed(deadline_s=240)
    return json.loads((folder / f"refusals-{ranks}.json").read_text())


def metrics(run_dir, split):
    rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


def steps_so_far(run_dir):
    path = run_dir / "metrics.jsonl"
    return path.read_text().count('"train"') if path.exists() else 0


def assert_same(first, second, tolerance=0):
    weights = [load_file(run / "model.safetensors") for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
    rows = [
        [(row["step"], row["loss"]) for row in metrics(run, "train")] for run in (first, second)
    ]
    # A loss gathers the differences of all weights, and a small loss makes them a larger share.
    np.testing.assert_allclose(*rows, rtol=100 * tolerance)
