"""Labels and categories stay as typed, and each new row gets inputs of its own."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from table_reading import read, read_new, save_columns

from ddp.train.common.reading import Column, Reading
from ddp.train.common.task import IGNORED, Task
from ddp.train.data import profiles
from ddp.train.data.spellings import UNKNOWN
from ddp.train.output.recipe import Recipe
from ddp.train.predict.tally import Tally


def trained_on(tmp_path, words):
    path = save_columns(tmp_path / "t.csv", word=words * 12)
    return read(path, val_fraction=0)[1].reading


@pytest.mark.parametrize(
    "words",
    [
        ["1.1", "1.10", "1.2"],
        ["1", "1.0", "1.1", "1.10"],
        ["007", "7", "12"],
        ["1.1", "1.10", "beta"],
        ["1.1", "1.10", "none"],
        ["-", "drug", "NA", "none", "null"],
        ["NA", "none"],
        ["A", "a", "b"],
        ["AA", "Aa", "aa"],
    ],
)
def test_these_stay_apart(tmp_path, words):
    assert trained_on(tmp_path, [*words, ""]).columns[0].categories == (*words, "")
    path = save_columns(tmp_path / "t.csv", x=np.arange(12 * len(words)) / 7, kind=words * 12)
    arrays, description = read(path, val_fraction=0)
    assert [description.reading.labels[n] for n in arrays["y_train"]] == words * 12


def test_slips_of_case_are_one_category(tmp_path):
    reading = trained_on(tmp_path, ["Yes", "Yes", "YES", "No", "No", "no"])
    assert reading.columns[0].categories == ("Yes", "No")


@pytest.mark.parametrize(
    "words",
    [
        [f"{number / 10:.{places}f}" for number in range(40) for places in (1, 2)],
        ["-0.1", "-0.0", "0.0", "0.1", "+0.1"],
        ["1", "1.0", "1.5"],
    ],
)
def test_amounts_in_two_formats_stay_numbers(tmp_path, words):
    assert not trained_on(tmp_path, words).columns[0].categories


@pytest.mark.parametrize(
    ("words", "new"),
    [
        (["Y", "N"], {"y": "Y", "n": "N", "m": None}),
        (["a", "A", "b"], {"a": "a", "A": "A", "B": "b"}),
        (["1", "2.5", "007", "3+"], {"1.0": "1", "2.50": "2.5", "7": "007"}),
        (["1.1", "1.10", "1.2", "2.0"], {"1.10": "1.10", "1.20": None, "2": "2.0"}),
        (["drug", ""], {"none": None, "": ""}),
    ],
)
def test_a_new_cell_is_the_only_category_like_it(tmp_path, words, new):
    reading = trained_on(tmp_path, words)
    inputs, _, _ = read_new(save_columns(tmp_path / "new.csv", word=[*new]), reading)
    categories = reading.columns[0].categories
    assert [categories[row.argmax()] if row.any() else None for row in inputs] == [*new.values()]


def test_unknown_cells_and_classes_are_counted_over_all_ranks(tmp_path):
    words, kinds = ["red", "pink", "pink", "", "teal"], ["ANT", "wasp", "?", "", "bee"]
    path = save_columns(tmp_path / "new.csv", word=words, kind=kinds)
    reading = trained_on(tmp_path, ["red", "green"])
    _, targets, (remark,) = read_new(path, reading, lambda places: places < 4)
    assert targets.tolist() == [0, UNKNOWN, IGNORED, IGNORED]
    assert remark.startswith("Column 'word': 3 of 5 cells were unknown")
    assert remark.endswith("'pink', 'teal'")


@pytest.mark.parametrize("scores", [[[1.0, 0], [0, 1], [1, 0], [1, 0]], [-1.0, 1, -1, -1]])
def test_a_class_that_training_lacked_counts_as_wrong(scores):
    recipe = Recipe(
        format=2,
        model="mlp",
        reading=Reading("table"),
        presentation=None,
        task=Task(2, ()),
        input_shape=(),
        pixels=False,
        seed=0,
    )
    tally = Tally(recipe)
    tally.add(torch.tensor(scores), torch.tensor([0, 1, UNKNOWN, IGNORED]))
    assert tally.describe() == [
        "On 3 samples: accuracy 66.67%  F1 55.56%",
        "Counted as wrong: 1 of a class that training lacked.",
        "Not counted: 1 with no known target.",
    ]


def test_a_run_of_format_1_goes_on_with_its_inputs(tmp_path):
    columns = (Column("word", ("1.1", "", "Y")),)
    earlier = Reading("table", "kind", ("ant", "bee"), columns=columns, as_format_1=True)
    path = save_columns(tmp_path / "t.csv", word=["1.10", "none", "Y", "y"], new=range(4))
    inputs = read(path, earlier, val_fraction=0)[0]["x_train"]
    assert inputs.tolist() == np.eye(4, 3).tolist()


def test_hundreds_of_categories_each_have_an_input(tmp_path):
    inputs = read(save_columns(tmp_path / "t.csv", town=[f"t{n}" for n in range(400)] * 9))[0]
    assert inputs["x_train"].shape == (3240, 400)
    assert inputs["x_train"].sum(1).tolist() == [1] * 3240


def test_common_categories_are_found_among_countless_rare_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "_MOST_COUNTED", 200)
    monkeypatch.setattr(profiles, "_KEPT_COUNTS", 100)
    towns = [town for n in range(400) for town in (f"t{n}", "Paris", "Rome")]
    reading = read(save_columns(tmp_path / "t.csv", town=towns))[1].reading
    assert set(reading.columns[0].categories[:2]) == {"Paris", "Rome"}


def save_parquet(path):
    parquet.write_table(pa.table({"a": [1, None, 3, None], "b": [1, None, 3, None]}), path)


EMPTY_ROWS = {
    "commas.csv": "a,b,c\n1,1,x\n,,\n\n  \n3,3,x\n,\n\n\n",
    "tabs.tsv": "a\tb\r\n1\t1\r\n\t\r\n\r\n3\t3\r\n\t",
    "quoted.csv": 'a,b,c\n1,1,"x\n\ny"\n"","",""\n\n3,3,\n,,\n',
    "lines.jsonl": '{"a": 1, "b": 1}\n{}\n\n{"a": 3, "b": 3}\n{"a": null, "b": null}\n\n',
    "columns.parquet": None,
}


@pytest.mark.parametrize("name", EMPTY_ROWS)
def test_a_row_of_empty_cells_is_predicted_for(tmp_path, name):
    reading = read(save_columns(tmp_path / "t.csv", a=[1, 3] * 9, b=[1, 3] * 9))[1].reading
    path = tmp_path / name
    path.write_text(EMPTY_ROWS[name]) if EMPTY_ROWS[name] else save_parquet(path)
    assert read_new(path, reading)[0].tolist() == [[-1, -1], [0, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("text", ['a\n1\n\n3\n""\n', 'a\r\n1\r\n\r\n3\r\n""\r\n\r\n \r\n'])
def test_in_one_column_a_blank_line_is_an_empty_cell_until_the_last(tmp_path, text):
    reading = read(save_columns(tmp_path / "t.csv", a=[1, 3] * 9))[1].reading
    (path := tmp_path / "new.csv").write_text(text)
    assert read_new(path, reading)[0].tolist() == [[-1], [0], [1], [0]]


def test_json_labels_that_look_like_times_stay_as_typed(tmp_path):
    rows = ({"x": n / 7, "kind": f"2024-01-0{1 + n % 2}"} for n in range(20))
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read(path)[1].reading.labels == ("2024-01-01", "2024-01-02")
