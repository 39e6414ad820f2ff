"""Bad input is refused before training, with its cause and its fix."""

import numpy as np
import pytest

from ddp.train.data.array_files import locate_arrays
from ddp.train.data.scratch import Scratch
from sample_data import OWN, changed, images, save_idx, save_npy, train_many

GOOD = ["--data", "good.npz"]
REFUSALS = {
    "missing path": (["--data", "nowhere"], "nothing at"),
    "missing array": (["--data", "no-labels.npz"], "has no y_test"),
    "empty folder": (["--data", "empty"], "It holds: no files"),
    "not an archive": (["--data", "notes.txt"], "not an .npz"),
    "cut short": (["--data", "cut"], "cut short"),
    "cut gzip": (["--data", "cut-gzip"], "damaged"),
    "cut archive": (["--data", "cut.npz"], "damaged"),
    "pickled": (["--data", "pickled.npz"], "unpickled"),
    "text labels": (["--data", "text.npz"], "classes as integers"),
    "unequal counts": (["--data", "unequal.npz"], "11 samples but 10 labels"),
    "unlike test set": (["--data", "unlike.npz"], "test input has shape [4, 4]"),
    "negative labels": (["--data", "negative.npz"], "from -1 to 1"),
    "huge labels": (["--data", "huge.npz"], "2,000,000"),
    "labels out of range": (
        [*GOOD, "--model", f"{OWN}:two_outputs"],
        "label 2, but the model has 2",
    ),
    "test label out of range": (["--data", "rare.npz", "--model", f"{OWN}:linear"], "label 7"),
    "model does not fit": ([*GOOD, "--model", f"{OWN}:wrong_width"], "does not fit the data"),
    "float labels": (["--data", "float.npz", "--model", f"{OWN}:linear"], "save them as integers"),
    "cnn on a table": (["--data", "table.npz", "--model", "cnn"], "takes images"),
    "lone sample": ([*GOOD, "--model", f"{OWN}:normalised", "--batch-size", 9], "single sample"),
    "summed loss": ([*GOOD, "--model", f"{OWN}:SummedLoss"], "no plain mean"),
    "missing file": (["--model", "nowhere.py:make"], "no file"),
    "missing function": (["--model", f"{OWN}:nothing"], "It has: linear"),
    "no function named": (["--model", OWN], "FILE.py:FUNCTION"),
    "not a module": (["--model", f"{OWN}:not_a_module"], "returned a str"),
    "broken function": (["--model", f"{OWN}:broken"], "KeyError at own_code.py:"),
    "syntax error": (["--data", "typo.py:make"], "SyntaxError"),
    "not a dataset": (["--data", f"{OWN}:not_a_module"], "Return a Dataset"),
    "unlabelled": (["--data", f"{OWN}:unlabelled"], "(input, target)"),
    "drill on no rank": (["--inject", "stall:rank=2,step=1"], "rank from 0 to 1"),
    "long warm-up": (["--steps", 5, "--warmup-steps", 9], "only 5 steps"),
    "folder holds a run": (["--run-dir", "taken"], "already holds a run"),
    "folder is a file": (["--run-dir", "notes.txt/run"], "not a folder"),
    "folder is unwritable": (["--run-dir", "/proc/run"], "Cannot write"),
}


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, good = tmp_path_factory.mktemp("bad"), images()
    archives = {
        "good": good,
        "no-labels": {key: good[key] for key in good if key != "y_test"},
        "pickled": good | {"y_train": np.array([Trap(folder / "unpickled")] * 11)},
        "text": changed(good, y=lambda y: y.astype(str)),
        "unequal": good | {"y_train": good["y_train"][:10]},
        "unlike": good | {"x_test": good["x_test"][:, :4, :4]},
        "negative": changed(good, y=lambda y: y.astype(int) - 1),
        "huge": changed(good, y=lambda y: y.astype(int) * 10**6),
        "rare": good | {"y_test": np.array([0, 0, 0, 0, 0, 0, 7])},
        "float": changed(good, y=lambda y: y.astype(float)),
        "table": changed(good, x=lambda x: x[:, 0]),
    }
    for name, arrays in archives.items():
        np.savez(folder / name, **arrays)
    (folder / "cut.npz").write_bytes((folder / "good.npz").read_bytes()[:900])
    for cut in (
        save_npy(folder / "cut", good) / "x_train.npy",
        save_idx(folder / "cut-gzip", good, lambda n: f"{n}.gz") / "train-images-idx3-ubyte.gz",
    ):
        cut.write_bytes(cut.read_bytes()[:-100])
    (folder / "empty").mkdir()
    (folder / "taken").mkdir()
    (folder / "taken" / "metrics.jsonl").write_text("precious")
    (folder / "notes.txt").write_text("notes")
    (folder / "typo.py").write_text("def make(:\n")
    return folder


@pytest.fixture(scope="module")
def refusals(folder):
    return train_many(folder, {name: case[0] for name, case in REFUSALS.items()}, ranks=2)


@pytest.mark.parametrize("name", REFUSALS)
def test_it_is_refused_with_its_cause(refusals, name):
    assert REFUSALS[name][1] in refusals[name]


def test_refusals_touch_nothing(folder, refusals):
    assert (folder / "taken" / "metrics.jsonl").read_text() == "precious"
    assert not (folder / "unpickled").exists()
    assert not (folder / "2-ranks").exists()


def test_uncompressed_arrays_are_mapped_where_they_lie(folder):
    mapped = locate_arrays(folder / "good.npz", Scratch())["x_test"].map()
    assert str(mapped.filename) == str(folder / "good.npz")
    assert np.array_equal(mapped, images()["x_test"])
