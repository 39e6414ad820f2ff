"""A column that names the rows is left out, and one that measures something is not."""

import numpy as np
import pytest
from table_reading import read, save_columns

from ddp import UsageError

ROWS = 600
CHANCE = np.random.default_rng(0)
SORTED = ["ill"] * (ROWS // 2) + ["well"] * (ROWS // 2)
NOISE = CHANCE.normal(size=ROWS).round(2)
COUNT, GAPS = np.arange(ROWS), 100_000 + CHANCE.integers(1, 10, ROWS).cumsum()
WIDE_GAPS = CHANCE.integers(1, 2000, ROWS).cumsum()
DRAWN = np.sort(CHANCE.choice(900_000, ROWS, replace=False))
SHUFFLED = CHANCE.permutation(ROWS)


def header(tmp_path, name, values, order=COUNT, kind=SORTED, **options):
    columns = {name: values, "noise": NOISE, "kind": kind}
    path = save_columns(tmp_path / "t.csv", **{n: np.array(c)[order] for n, c in columns.items()})
    return read(path, **options)[1].notes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("patient_id", GAPS),
        ("patient_id", np.repeat(GAPS[::3], 3)),
        ("id", ["", *GAPS[1:]]),
        ("id", [f"P{number}" for number in GAPS]),
        ("customer", DRAWN),
        ("akte", GAPS[::-1]),
        ("akte", WIDE_GAPS),
        ("akte", np.roll(GAPS, ROWS // 2)),
        ("n", COUNT),
    ],
)
def test_an_id_in_a_sorted_table_is_left_out(tmp_path, name, values):
    said = header(tmp_path, name, values)["left out"]
    assert said == f"{name} (an ID); to learn from one, pass --keep {name}"


@pytest.mark.parametrize(
    "name", ["ID", "PassengerId", "userid", "id_user", "Unnamed: 0", "index", "Case No.", "sample"]
)
def test_an_id_in_shuffled_rows_is_known_by_its_name(tmp_path, name):
    assert header(tmp_path, name, GAPS, SHUFFLED)["left out"].startswith(f"{name} (an ID)")


def test_an_id_beside_sorted_amounts_is_left_out(tmp_path):
    assert "akte (an ID)" in header(tmp_path, "akte", GAPS, kind=np.sort(NOISE))["left out"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("price", DRAWN),
        ("SalePrice", GAPS),
        ("preis", DRAWN),
        ("year", 1400 + COUNT),
        ("jahr", 1990 + COUNT // 20),
        ("x", np.sort(NOISE)),
        ("x", np.sort(CHANCE.integers(0, 1000, ROWS))),
        ("width", GAPS),
        ("valid", SHUFFLED),
        ("humid", SHUFFLED),
        ("prepaid", SHUFFLED),
        ("price_index", SHUFFLED),
        ("number of calls", SHUFFLED),
        ("pipe_id", NOISE + COUNT),
    ],
)
def test_a_measurement_is_kept_though_the_table_is_sorted(tmp_path, name, values):
    assert header(tmp_path, name, values)["numbers"] == f"{name}, noise"


def test_a_count_is_kept_where_the_target_is_not_sorted(tmp_path):
    assert header(tmp_path, "t", COUNT, kind=COUNT + 20 * NOISE)["numbers"] == "t, noise"


def test_the_ids_of_a_few_shops_are_categories(tmp_path):
    assert header(tmp_path, "shop_id", COUNT // 20)["categories"] == "shop_id (30)"


def test_a_column_can_be_kept(tmp_path):
    assert header(tmp_path, "id", GAPS, keep=["ID"])["numbers"] == "id, noise"
    names = [f"P{number}" for number in GAPS]
    assert header(tmp_path, "name", names, keep=["name"])["categories"] == "name (540)"
    with pytest.raises(UsageError, match="--keep: 'id' is the target, or is ignored"):
        header(tmp_path, "id", GAPS, keep=["id"], ignore=["id"])
