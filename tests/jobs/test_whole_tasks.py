"""From the user's own files and functions to the best weights, and to predictions."""

import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from launching import PROGRAMS, QUICK, Job
from sample_data import assert_same, metrics, train_many
from tolerances import SGD_ROUNDING
from user_files import HEADER, rows, save_images, save_table

OWN = PROGRAMS / "own_tasks.py"
SGD = ["--optimizer", "sgd", "--epochs", 2, "--batch-size", 6, "--lr", 0.02]
TABLE = ["--data", "table.csv", "--target", "kind"]


def own(model, data, *more):
    return [*SGD, "--model", f"{OWN}:{model}", "--data", f"{OWN}:{data}", *more]


TASKS = {
    "table": [*SGD, *TABLE],
    "price": [
        *SGD,
        "--data",
        "table.csv",
        "--target",
        "price",
        "--optimizer",
        "adamw",
        "--lr",
        1e-4,
    ],
    "images": [*SGD, "--data", "images", "--augment", "--workers", 1, "--lr", 0.002],
    "held out": [*SGD, "--data", "plain.npz", "--val-fraction", 0.25],
    "given": [*SGD, "--data", "given.npz"],
    "multilabel": [*SGD, "--data", "multilabel.npz"],
    "own multilabel": [*SGD, "--data", "multilabel.npz", "--model", f"{OWN}:three_scores"],
    "binary": own("one_score", "three_splits"),
    "tuple": own("WithFeatures", "dicts"),
    "own loss": own("OwnLoss", "dicts"),
    "loss function": own("WithFeatures", "dicts", "--loss", f"{OWN}:tripled"),
    "no targets": own("Autoencoder", "unlabelled_dicts"),
    "collated": own("Bag", "collated", "--batch-size", 3, "--accumulate", 2),
    "causal": own("Recurrent", "own_labels", "--batch-size", 16, "--lr", 0.3),
}
STEADY = ["--schedule", "constant", "--warmup-steps", 0, "--data", "noise.npz", "--patience", 3]
AUGMENTED = [*TASKS["images"], "--schedule", "constant", "--warmup-steps", 0, "--epochs", 9]
ALONE = {
    "both ways": [*TASKS["causal"], "--model", f"{OWN}:both_ways", "--task", "classification"],
    "overfit": STEADY,
    "overfit, begun": [*STEADY, "--steps", 3, "--run-dir", "resumed"],
    "overfit, resumed": [*STEADY, "--run-dir", "resumed", "--resume"],
    "overfit, again": [*STEADY, "--run-dir", "resumed", "--resume"],
    "augmented": [*AUGMENTED, "--steps", 5],
    "augmented, begun": [*AUGMENTED, "--steps", 3, "--run-dir", "resumed images"],
    "augmented, resumed": [*AUGMENTED, "--steps", 5, "--run-dir", "resumed images", "--resume"],
    "new head": [
        "--data",
        "rescaled.npz",
        "--init-from",
        "1-ranks/given",
        "--steps",
        1,
        "--lr",
        1e-9,
    ],
}
REFUSALS = {
    "no target": (["--data", "table.csv"], "columns size, colour, kind, price"),
    "sum": (own("WithFeatures", "dicts", "--loss", f"{OWN}:summed"), "no plain mean"),
    "unequal lengths": (own("Bag", "sentences"), "collate function that pads"),
    "damaged": (["--data", "damaged"], "light/0.jpg"),
    "no validation": (["--patience", 2], "--val-fraction"),
    "two validations": (["--data", "given.npz", "--val-fraction", 0.1], "of its own"),
    "augmented table": ([*TABLE, "--augment"], "--augment does nothing for a table"),
    "spare field": (["--data", f"{OWN}:dicts"], "a sample has id, x"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    save_table(folder / "table.csv"), save_images(folder / "images")
    (save_images(folder / "damaged") / "light/0.jpg").write_text("not found")
    x, y = generator.normal(size=(24, 4)).astype("f4"), np.arange(24) % 2
    plain = {"x_train": x[:16], "y_train": y[:16]}
    np.savez(folder / "plain", **plain)
    np.savez(folder / "given", **plain, x_val=x[16:], y_val=y[16:])
    np.savez(
        folder / "noise", **plain, X_valid=x[:16], y_valid=1 - y[:16], x_test=x[:16], y_test=y[:16]
    )
    np.savez(folder / "multilabel", x_train=x, y_train=x[:, :3] > 0)
    np.savez(folder / "rescaled", x_train=1e4 * x, y_train=np.arange(24) % 5)
    assert train_many(folder, TASKS | ALONE, ranks=1) == {}
    (folder / "refusals.json").write_text(
        json.dumps(train_many(folder, TASKS | {n: r[0] for n, r in REFUSALS.items()}, ranks=3))
    )
    return folder


@pytest.mark.parametrize("name", TASKS)
def test_three_ranks_equal_one(folder, name):
    runs = [folder / f"{ranks}-ranks" / name for ranks in (1, 3)]
    assert_same(*runs, tolerance=SGD_ROUNDING)
    # A loss adds up the differences of many weights, so it gets a hundred times their tolerance.
    losses = [[row["loss"] for row in metrics(run, "val")] for run in runs]
    np.testing.assert_allclose(*losses, rtol=100 * SGD_ROUNDING)


@pytest.mark.parametrize("name", REFUSALS)
def test_it_is_refused_with_its_cause(folder, name):
    assert REFUSALS[name][1] in json.loads((folder / "refusals.json").read_text())[name]


@pytest.mark.parametrize("name", ["table", "images", "held out", "given", "binary", "collated"])
def test_a_validation_set_is_evaluated_each_epoch(folder, name):
    assert [row["epoch"] for row in metrics(folder / "3-ranks" / name, "val")] == [1, 2]
    assert (folder / "3-ranks" / name / "best.safetensors").exists()


@pytest.mark.parametrize("name", ["own loss", "loss function"])
def test_the_users_loss_is_the_one_trained_on(folder, name):
    usual, theirs = (metrics(folder / "3-ranks" / n, "train")[0]["loss"] for n in ("tuple", name))
    assert theirs == pytest.approx(3 * usual)


def test_a_causal_model_cannot_learn_to_copy_its_input(folder):
    causal, both_ways = (folder / "1-ranks" / name for name in ("causal", "both ways"))
    assert metrics(causal, "test")[-1]["loss"] > 0.95 * math.log(16)
    assert metrics(both_ways, "test")[-1]["loss"] < 0.5 * math.log(16)


def test_the_best_weights_follow_validation_and_the_run_stops_early(folder):
    run = folder / "1-ranks/overfit"
    val, test = ([row["loss"] for row in metrics(run, split)] for split in ("val", "test"))
    with safe_open(run / "best.safetensors", "pt") as file:
        assert int(file.metadata()["ddp_epoch"]) == np.argmin(val) + 1 == len(val) - 3
    assert np.argmin(test) == len(test) - 1
    assert f"loss {min(val):.4g}" in (run / "training.html").read_text()


@pytest.mark.parametrize(
    ("whole", "resumed"), [("overfit", "resumed"), ("augmented", "resumed images")]
)
def test_a_resumed_run_is_the_same_bit_for_bit(folder, whole, resumed):
    assert_same(*(runs := (folder / "1-ranks" / whole, folder / resumed)))
    assert len({(run / "best.safetensors").read_bytes() for run in runs}) == 1


def test_saved_weights_take_a_new_head_and_new_scales(folder):
    old, new = (
        load_file(folder / "1-ranks" / n / "model.safetensors") for n in ("given", "new head")
    )
    torch.testing.assert_close(new["network.3.weight"], old["network.3.weight"])
    assert metrics(folder / "1-ranks/new head", "train")[0]["loss"] < 2 * math.log(5)
    said = "".join(log.read_text() for log in folder.glob("output-*"))
    assert "left out network.5" in said
    assert "inputs are on another scale" in said


@pytest.fixture
def predict(folder, ddp_main, monkeypatch, tmp_path):
    def run(name, data):
        monkeypatch.chdir(folder)
        done = ddp_main(
            "predict",
            f"3-ranks/{name}",
            "--data",
            data,
            "--out",
            tmp_path / "p.csv",
            "--batch-size",
            7,
        )
        assert done.returncode == 0, done.stderr
        return list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines())), done.stdout

    return run


def test_predictions_have_the_labels_names_and_stay_text(folder, predict):
    found, said = predict("table", "table.csv")
    assert [*found[0]] == ["prediction", "probability_=cat", "probability_ant", "probability_bee"]
    right = [a["prediction"].lstrip("'") == b[2] for a, b in zip(found, rows(), strict=True)]
    assert np.mean(right) > 0.6
    assert f"accuracy {np.mean(right):.2%}" in said
    assert {row["prediction"] for row in found} == {"'=cat", "ant", "bee"}
    assert "=cat" in (folder / "3-ranks/table/training.html").read_text()


def test_new_rows_need_no_target_and_no_order_of_columns(predict, tmp_path):
    table = [[row[3], row[1].upper(), row[0]] for row in [HEADER, *rows()]]
    found, said = predict("table", save_table(tmp_path / "new.csv", table, "\t"))
    assert found == predict("table", "table.csv")[0]
    assert "accuracy" not in said


@pytest.mark.parametrize(
    ("name", "data", "split"),
    [
        ("given", "given.npz", "val"),
        ("binary", f"{OWN}:three_splits", "test"),
        ("collated", f"{OWN}:collated", "val"),
    ],
)
def test_it_measures_what_training_measured_for_the_best_weights(
    folder, predict, name, data, split
):
    best = np.argmin([row["loss"] for row in metrics(folder / "3-ranks" / name, "val")])
    accuracy = metrics(folder / "3-ranks" / name, split)[best]["accuracy"]
    assert f"accuracy {accuracy:.2%}" in predict(name, data)[1]


@pytest.mark.parametrize(
    ("name", "data", "count", "columns"),
    [
        ("images", "images", 12, "file prediction probability_dark probability_light"),
        ("images", "images/dark/0.jpg", 1, "file prediction probability_dark probability_light"),
        ("price", "table.csv", 60, "prediction"),
        (
            "multilabel",
            "multilabel.npz",
            24,
            "prediction probability_0 probability_1 probability_2",
        ),
        ("own loss", f"{OWN}:unlabelled_dicts", 13, "prediction probability_0 probability_1"),
        ("causal", f"{OWN}:own_labels", 40, "prediction"),
    ],
)
def test_each_sample_gets_a_row(predict, name, data, count, columns):
    found, _ = predict(name, data)
    assert (len(found), " ".join(found[0])) == (count, columns)


def test_it_never_writes_over_its_data(folder, ddp_main):
    table = folder / "table.csv"
    done = ddp_main("predict", folder / "3-ranks/table", "--data", table, "--out", table)
    assert (done.returncode, table.read_text()[:4]) == (2, "size")


def test_ranks_predict_what_a_process_without_mpi_does(folder, tmp_path):
    shutil.copytree(folder / "3-ranks/table", tmp_path / "moved")
    save_table(tmp_path / "new.csv", [HEADER, *rows(130), [""] * 4, ["1", "pink", "wasp", "900"]])
    command = ["predict", "moved", "--data", "new.csv", "--batch-size", 2, "--out"]
    one_thread = QUICK | {"OMP_NUM_THREADS": "1"}
    no_mpi = one_thread | {"MPI4PY_LIBMPI": "/nowhere/libmpi.so", "MPI4PY_MPIABI": "none"}
    alone = Job(tmp_path, [*command, "1.csv"], 0, no_mpi, program="ddp").succeed()
    ranks = Job(tmp_path, [*command, "2.csv"], 2, one_thread, program="ddp").succeed()
    assert (tmp_path / "1.csv").read_bytes() == (tmp_path / "2.csv").read_bytes()
    assert len((tmp_path / "2.csv").read_text().splitlines()) == 1 + 132
    assert alone.output.splitlines()[-4:] == ranks.output.splitlines()[-4:]
    assert ranks.output.count("Column 'colour': 1 of 132 cells were unknown") == 1
