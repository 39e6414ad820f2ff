"""A table gives the same arrays however it was saved, or a message that names the cell."""

import json
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from table_reading import read

from ddp import UsageError
from ddp.train.common.options import Options
from ddp.train.common.reading import Column
from ddp.train.data import separated_files, typed_files
from ddp.train.data.datasets import hold_out
from ddp.train.data.records import record_type
from ddp.train.data.scratch import Scratch
from ddp.train.data.tables import read_for_training
from user_files import HEADER, rows, save_table


@pytest.fixture(autouse=True, params=["one batch", "many batches"])
def batches(request, monkeypatch):
    if request.param == "many batches":
        monkeypatch.setattr(separated_files, "BLOCK_BYTES", 100)
        monkeypatch.setattr(typed_files, "_PARQUET_ROWS", 25)


def edited(row, column, value):
    table = [HEADER, *rows()]
    table[row - 1][HEADER.index(column)] = value
    return table


def records():
    numbers = ([float(r[0]) if r[0] else None, r[1], r[2], int(r[3])] for r in rows())
    return [dict(zip(HEADER, row, strict=True)) for row in numbers]


COMMAS = [[cell.replace(".", ",") for cell in row] for row in rows()]
SAVED = {
    "semicolons.csv": lambda p: save_table(p, [HEADER, *COMMAS], ";"),
    "quoted commas.csv": lambda p: save_table(p, [HEADER, *COMMAS]),
    "tabs.TSV": lambda p: save_table(p, separator="\t"),
    "mark.csv": lambda p: p.write_bytes(b"\xef\xbb\xbf" + save_table(p).read_bytes()),
    "title.csv": lambda p: save_table(p, [["Kind", "", "", ""], ["a\nnote"], [], HEADER, *rows()]),
    "gaps.csv": lambda p: save_table(
        p, [HEADER, *rows()[:9], [], [" "], [""] * 4, *rows()[9:], []]
    ),
    "capitals.csv": lambda p: save_table(
        p, [[f" {c.upper()} " for c in r] for r in [HEADER, *rows()]]
    ),
    "index.csv": lambda p: save_table(p, [[n or "", *r] for n, r in enumerate([HEADER, *rows()])]),
    "missing.csv": lambda p: save_table(p, edited(9, "size", "N/A")),
    "lines.jsonl": lambda p: p.write_text("".join(f"{json.dumps(r)}\n" for r in records())),
    "columns.parquet": lambda p: parquet.write_table(pa.Table.from_pylist(records()), p),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_as_the_clean_file_does(tmp_path, name):
    SAVED[name](tmp_path / name)
    np.testing.assert_equal(read(tmp_path / name)[0], read(save_table(tmp_path / "clean.csv"))[0])


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (edited(5, "size", "1.2.3"), "row 5, column 'size': '1.2.3' is not a plain number"),
        (edited(5, "price", "1,234"), "row 5, column 'price'.*\n.*thousands separator"),
        (edited(5, "price", "inf"), "row 5, column 'price'"),
        ([["a\ntitle"], [], *edited(5, "kind", "")], "row 7, column 'kind': it is empty"),
        ([HEADER, [" "], [], *edited(5, "size", "x")[1:]], "row 7, column 'size'"),
        ([["title"], HEADER, *rows()[:3], ["1", "red", "ant"]], "row 6: it has 3 cells"),
        ([HEADER, *([r[0], *r[1:3], f"${r[3]}"] for r in rows())], "row 2, column 'price'"),
        ([["size", "colour", "kinds", "price"], *rows()], "Did you mean 'kinds'"),
        ([["size", "size", "kind", "price"], *rows()], "two columns named 'size'"),
        ([HEADER], "no rows below"),
        ([[""]], "is empty"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, table, words):
    with pytest.raises(UsageError, match=words):
        read(save_table(tmp_path / "bad.csv", table))


def test_a_json_key_may_first_appear_late(tmp_path):
    late = [*records(), *({"kind": "ant", "weight": n} for n in range(9))]
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, late)))
    assert read(path)[1].reading.columns[-1].name == "weight"
    path.write_text(path.read_text() + "\n{oops")
    with pytest.raises(UsageError, match="row 70: "):
        read(path)


def test_a_row_is_stored_in_few_bytes_however_many_categories_it_has():
    categories = [Column(name, tuple(map(str, range(100)))) for name in "abc"]
    assert record_type([Column("x"), *categories]).itemsize == 4 + 3


class Letters:
    """A tokenizer with a token for each."""

    pad_token_id, model_max_length = 0, 9

    def __call__(self, texts, **_):
        return {"input_ids": [[*text.encode()] for text in texts]}


def test_texts_are_tokenised_end_to_end(tmp_path):
    options = Options(target="kind", text="colour", val_fraction=0.05)
    with closing(Scratch()) as scratch:
        read_for_training({"train": save_table(tmp_path / "t.csv")}, options, Letters(), scratch)
        arrays = {name: stored.map() for name, stored in scratch.arrays.items()}
    for split, places in hold_out(np.arange(1, 61) % 3, 0.05, 0).items():
        texts = np.split(arrays[f"x_{split}"], arrays[f"ends_{split}"][:-1])
        assert ["".join(map(chr, text)) for text in texts] == [rows()[n][1] for n in places]


def test_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "old.csv").write_bytes(save_table(path).read_text().encode("utf-16"))
    with pytest.raises(UsageError, match="CSV UTF-8"):
        read(path)


def test_only_training_rows_decide_how_a_column_is_read(tmp_path):
    table, (held, *_) = [HEADER, *rows()], hold_out(np.arange(1, 61) % 3, None, 0)["val"]
    before = read(save_table(tmp_path / "a.csv", table))[1].reading
    table[held + 1][:2] = "1e6", "violet"
    arrays, description = read(save_table(tmp_path / "b.csv", table))
    assert description.reading == before
    assert arrays["x_val"][0, 0] > 1e4
    assert arrays["x_val"][0, 2:4].tolist() == [0, 0]
    np.testing.assert_allclose(arrays["x_train"][:, 0].mean(), 0, atol=1e-6)  # float32 has 1e-7


@pytest.mark.parametrize(
    ("options", "labels"),
    [({}, ("=cat", "ant", "bee")), ({"target": "Price"}, ()), ({"target": "size"}, None)],
)
def test_the_task_follows_from_the_target(tmp_path, options, labels):
    path = save_table(tmp_path / "t.csv")
    if labels is None:
        with pytest.raises(UsageError, match="row 9, column 'size': it is empty"):
            read(path, **options)
    else:
        assert read(path, **options)[1].reading.labels == labels


def test_a_few_whole_numbers_are_classes_unless_asked(tmp_path):
    table = [["x", "kind"], *([n / 7, ("10", "9.0", "9")[n % 3]] for n in range(30))]
    path = save_table(tmp_path / "t.csv", table)
    assert read(path)[1].reading.labels == ("9", "10")
    assert set(read(path, task="regression")[0]["y_train"].flat) == {9, 10}


@pytest.mark.parametrize(("name", "classes"), [("label", 40), ("ClassId", 40), ("age", 0)])
def test_many_whole_numbers_are_classes_if_named_so(tmp_path, name, classes):
    path = save_table(tmp_path / "t.csv", [["x", name], *([n / 7, n % 40] for n in range(120))])
    assert len(read(path, target=name)[1].reading.labels) == classes


@pytest.mark.parametrize(("separator", "price"), [(";", "1,050"), ("\t", "1.050")])
def test_thousands_are_not_taken_for_decimals(tmp_path, separator, price):
    table = [["price", "kind"], *[["950", "ant"], [price, "bee"]] * 5]
    with pytest.raises(UsageError, match=r"row 3, column 'price': .* in thousands"):
        read(save_table(tmp_path / "t.csv", table, separator))


def test_one_label_has_one_class_in_any_unicode_form_and_a_lone_one_is_pointed_out(tmp_path):
    kinds = ["caf\u00e9", "cafe\u0301", "tea", "Tea", "teaa"]
    path = save_table(tmp_path / "t.csv", [["x", "kind"], *enumerate(kinds)])
    description = read(path, val_fraction=0)[1]
    assert description.reading.labels == ("caf\u00e9", "tea", "teaa")
    assert description.notes["target"].endswith("typo: teaa")


def test_validation_takes_its_share_of_each_class_by_the_seed():
    groups = np.repeat([0, 1, 2], [80, 19, 1])
    held = hold_out(groups, 0.25, 0)
    assert np.bincount(groups[held["val"]]).tolist() == [20, 5]
    assert sorted([*held["train"], *held["val"]]) == list(range(100))
    assert held["val"].tolist() != hold_out(groups, 0.25, 1)["val"].tolist()
