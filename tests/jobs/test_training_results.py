"""What the trainer computes depends on neither the rank count nor how the data was saved."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import own_code
from ddp.train import load_model
from sample_data import OWN, changed, images, metrics, save_idx, save_npy, train_many
from tolerances import ADAMW_ROUNDING, SGD_ROUNDING

# 11 samples at batch 9: on 4 ranks, two get nothing in an epoch's last step.
BASE = ["--data", "plain.npz", "--batch-size", 9, "--epochs", 2]
SGD = [*BASE, "--optimizer", "sgd"]
SETUPS = {
    "mlp": BASE,
    "sgd": SGD,
    "cnn": [*SGD, "--model", "cnn"],
    # One epoch: in a longer run, rounding can tip one of its many ReLUs, and the runs part.
    "resnet": [*SGD, "--model", "resnet", "--lr", 0.01, "--epochs", 1],
    "transformer": [*SGD, "--model", "transformer"],
    "token ids": [*SGD, "--model", "transformer", "--data", "tokens.npz"],
    "regression": [*SGD, "--data", "regression.npz", "--lr", 0.01],
    "clipped": [*SGD, "--clip-norm", 0.01],
    "accumulated": [*SGD, "--batch-size", 3, "--accumulate", 3],
    "workers": [*SGD, "--workers", 2],
    "own model": [*SGD, "--model", f"{OWN}:linear", "--weight-decay", 0.1],
    "sync batch norm": [*SGD, "--model", f"{OWN}:normalised_over_ranks"],
    "small buckets": [*SGD, "--bucket-cap-mb", 0.01, "--device", "cpu"],
    "own dataset": [*SGD, "--data", f"{OWN}:split_points"],
    "stream": [*SGD, "--data", f"{OWN}:stream", "--workers", 2],
    "masked labels": [*SGD, "--model", f"{OWN}:tagger", "--data", f"{OWN}:masked_tokens"],
    "own pad id": [*SGD, "--model", f"{OWN}:LastToken", "--data", f"{OWN}:ragged_tokens"],
    "no padding": [*SGD, "--model", f"{OWN}:MeanToken", "--data", f"{OWN}:ragged_tokens"],
    "colour": [*SGD, "--model", "cnn", "--data", "colour.npz"],
}
ON_FOUR_RANKS_ONLY = {
    "bf16": [*SGD, "--precision", "bf16"],
    "traced": [*SGD, "--trace", "--compress", "bf16"],
    "batch norm": [*SGD, "--model", f"{OWN}:convolutional"],
    "schedule": [*SGD, "--steps", 10, "--epochs", 99, "--warmup-steps", 2, "--lr", 0.1],
    "one step": [*SGD, "--model", f"{OWN}:linear", "--batch-size", 11, "--epochs", 1],
    "channels last": [*SGD, "--model", "cnn", "--data", "channels-last.npz"],
}
ON_GLOO = (
    "mlp",
    "cnn",
    "clipped",
    "accumulated",
    "sync batch norm",
    "small buckets",
    "masked labels",
)
ON_FOUR_RANKS_ONLY |= {f"{n}, gloo, late": [*SETUPS[n], "--data-path", "gloo"] for n in ON_GLOO}
FORMS = {
    "compressed.npz": lambda path, a: np.savez_compressed(path, **a),
    "capitals.npz": lambda path, a: np.savez(path, notes=[{}], **{k.title(): a[k] for k in a}),
    "float64.npz": lambda path, a: np.savez(path, **changed(a, x=lambda x: x / 255)),
    "big-endian.npz": lambda path, a: np.savez(path, **changed(a, y=lambda y: y.astype(">u2"))),
    "fortran.npz": lambda path, a: np.savez(path, **changed(a, x=np.asfortranarray)),
    "one-channel.npz": lambda path, a: np.savez(path, **changed(a, x=lambda x: x[..., None])),
    "column.npz": lambda path, a: np.savez(path, **changed(a, y=lambda y: y[:, None])),
    "one-hot.npz": lambda path, a: np.savez(path, **changed(a, y=lambda y: np.eye(3)[y])),
    "npy": save_npy,
    "idx": save_idx,
    "idx-gzipped": lambda path, a: save_idx(path, a, lambda name: f"{name}.gz"),
    "idx-dotted": lambda path, a: save_idx(path, a, lambda name: name.replace("-idx", ".idx")),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("results"), images()
    np.savez(folder / "plain.npz", **arrays)
    rows = changed(arrays, x=lambda x: x[:, 0].astype(int))
    np.savez(folder / "tokens.npz", **rows)
    np.savez(folder / "regression.npz", **changed(rows, y=lambda y: y + 0.5))
    colour = images(shape=(3, 8, 8))
    np.savez(folder / "colour.npz", **colour)
    np.savez(folder / "channels-last.npz", **changed(colour, x=lambda x: x.transpose(0, 2, 3, 1)))
    for name, save in FORMS.items():
        save(folder / name, arrays)
        if (folder / name).is_dir():
            for stray in ("README.txt", "._x_train.npy", "train-images-idx3-ubyte.gz.md5"):
                (folder / name / stray).write_text("not data")
    forms = {name: [*SGD, "--data", name] for name in FORMS}
    assert train_many(folder, SETUPS, ranks=1) == {}
    assert train_many(folder, SETUPS | ON_FOUR_RANKS_ONLY | forms, ranks=4) == {}
    return lambda name, ranks=4: folder / f"{ranks}-ranks" / name


def assert_same_run(first, second, tolerance=SGD_ROUNDING):
    weights = [load_file(run / "model.safetensors") for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
    for split in ("train", "test"):
        for a, b in zip(metrics(first, split), metrics(second, split), strict=True):
            # A loss gathers the differences of all weights, so it may differ ten times as much.
            assert a["loss"] == pytest.approx(b["loss"], rel=1e-4, abs=1e-6)
            assert (a["step"], a.get("accuracy")) == (b["step"], b.get("accuracy"))


@pytest.mark.parametrize("name", SETUPS)
def test_four_ranks_equal_one(runs, name):
    tolerance = ADAMW_ROUNDING if name == "mlp" else SGD_ROUNDING
    assert_same_run(runs(name), runs(name, ranks=1), tolerance)


@pytest.mark.parametrize("name", ON_GLOO)
def test_four_ranks_on_gloo_equal_one_with_the_loss_read_a_step_late(runs, name):
    tolerance = ADAMW_ROUNDING if name == "mlp" else SGD_ROUNDING
    assert_same_run(runs(f"{name}, gloo, late"), runs(name, ranks=1), tolerance)


@pytest.mark.parametrize("name", [*FORMS, "accumulated", "workers"])
def test_the_same_samples_give_the_same_run(runs, name):
    assert_same_run(runs(name), runs("sgd"))


def test_channels_may_come_last(runs):
    assert_same_run(runs("channels last"), runs("colour"))


def test_a_step_equals_one_written_in_plain_pytorch(runs):
    torch.manual_seed(0)
    model, arrays = own_code.linear(), changed(images(), torch.tensor, torch.tensor)
    nn.functional.cross_entropy(model(arrays["x_train"] / 255), arrays["y_train"].long()).backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    torch.testing.assert_close(
        load_file(runs("one step") / "model.safetensors"), model.state_dict()
    )


@pytest.mark.parametrize("name", ["cnn", "resnet", "transformer", "bf16", "batch norm"])
def test_the_saved_weights_give_the_logged_figures(runs, name):
    if name == "batch norm":
        model = own_code.convolutional().eval()
        model.load_state_dict(load_file(runs(name) / "model.safetensors"), strict=True)
    else:
        model = load_model(runs(name))
    arrays = changed(images(), torch.tensor, torch.tensor)
    scores, labels = model(arrays["x_test"][:, None] / 255), arrays["y_test"].long()
    logged = metrics(runs(name), "test")[-1]
    assert logged["accuracy"] == (scores.argmax(1) == labels).double().mean().item()
    assert logged["loss"] == pytest.approx(nn.functional.cross_entropy(scores, labels).item(), 1e-4)


@pytest.mark.parametrize(
    ("name", "model"), [("own pad id", own_code.LastToken()), ("no padding", own_code.MeanToken())]
)
def test_a_sample_is_predicted_as_it_would_be_alone(runs, ddp_main, tmp_path, name, model):
    out = tmp_path / "p.csv"
    done = ddp_main("predict", runs(name), "--data", f"{OWN}:ragged_tokens", "--out", out)
    assert done.returncode == 0, done.stderr
    model.load_state_dict(load_file(runs(name) / "model.safetensors"))
    samples = own_code.ragged_tokens()[1]
    alone = [model(sample["input_ids"][None]).softmax(1)[0, 1].item() for sample in samples]
    found = [float(row["probability_1"]) for row in csv.DictReader(out.read_text().splitlines())]
    assert found == pytest.approx(alone, abs=1e-6)  # the file has seven digits


def test_tied_weights_load_strictly(runs):
    weights = load_file(runs("masked labels") / "model.safetensors")
    assert weights.keys() == own_code.tagger().state_dict().keys()


def test_bf16_is_close_to_fp32_but_not_it(runs):
    coarse, fine = (metrics(runs(name), "train")[0]["loss"] for name in ("bf16", "sgd"))
    assert 1e-6 < abs(coarse - fine) < 0.02


def test_regression_logs_its_squared_error_and_no_accuracy(runs):
    assert all("accuracy" not in row for row in metrics(runs("regression"), "test"))
    data = np.load(runs("regression").parents[1] / "regression.npz")
    predicted = load_model(runs("regression"))(torch.tensor(data["x_test"]).float()).detach()
    error = np.square(predicted.numpy()[:, 0] - data["y_test"]).mean()
    assert metrics(runs("regression"), "test")[-1]["loss"] == pytest.approx(error, 1e-4)


def test_the_rate_warms_up_then_follows_a_cosine(runs):
    rows = metrics(runs("schedule"), "train")
    cosine = [0.05 * (1 + math.cos(math.pi * step / 8)) for step in range(8)]
    assert [row["lr"] for row in rows] == pytest.approx([0.05, 0.1, *cosine])
    assert [(row["step"], row["epoch"]) for row in rows] == [(s + 1, s // 2 + 1) for s in range(10)]


def test_the_trace_has_every_ranks_calls_inside_its_steps(runs):
    events = json.loads((runs("traced") / "trace.json").read_text())["traceEvents"]
    ranks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [name.split()[1] for name in ranks.values()] == ["0", "1", "2", "3"]
    spans = {
        (pid, name): [
            (e["ts"], e["ts"] + e["dur"]) for e in events if (e["pid"], e["name"]) == (pid, name)
        ]
        for pid in ranks
        for name in ("backward", "allreduce bucket 0")
    }
    calls = [spans[pid, "allreduce bucket 0"] for pid in ranks]
    assert list(map(len, calls)) == [4] * 4
    for pid, own in zip(ranks, calls, strict=True):
        for (start, end), (outer_start, outer_end) in zip(own, spans[pid, "backward"], strict=True):
            assert outer_start <= start <= end <= outer_end
    for step in zip(*calls, strict=True):  # on one clock, no rank leaves before the last arrives
        assert max(start for start, _ in step) <= min(end for _, end in step)
