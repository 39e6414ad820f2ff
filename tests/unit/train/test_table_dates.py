"""Dates give the same inputs however they are spelt, or a message where that cannot be told."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from table_reading import read, read_new, save_columns

from ddp import UsageError

START = datetime.datetime(1998, 11, 1)
DAYS = [None if n == 5 else START + datetime.timedelta(3 * n) for n in range(300)]
TIMES = [day and day + datetime.timedelta(minutes=97 * n % 1440) for n, day in enumerate(DAYS)]
KINDS = ["ant", "bee"] * 150


def spelt(tmp_path, moments, form="%Y-%m-%d", name="t.csv"):
    cells = [moment.strftime(form) if moment else "" for moment in moments]
    return save_columns(tmp_path / name, "\t", when=cells)


@pytest.mark.parametrize(
    ("moments", "form"),
    [
        *((DAYS, form) for form in ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%Y%m%d"]),
        *((DAYS, form) for form in ["%d.%m.%y", "%-m/%-d/%y", "%d %b %Y", "%b %d, %Y", "%d-%b-%y"]),
        *((DAYS, form) for form in ["%A, %B %-d, %Y", "%d%b%Y", "%FT00:00:00+01:00", "%F 12:00"]),
        *((TIMES, form) for form in ["%FT%TZ", "%F %T.%f-0500", "%d.%m.%Y %H:%M", "%F %T UTC"]),
        (TIMES, "%m/%d/%Y %-I:%M %p"),
    ],
)
def test_every_spelling_gives_the_same_inputs(tmp_path, moments, form):
    usual, description = read(spelt(tmp_path, moments, "%F %T" if moments is TIMES else "%F"))
    np.testing.assert_equal(read(path := spelt(tmp_path, moments, form))[0], usual)
    new = read_new(path, description.reading)[0]
    np.testing.assert_equal(
        new, read_new(spelt(tmp_path, moments, "%F %T"), description.reading)[0]
    )


@pytest.mark.parametrize(
    ("moments", "kind"),
    [(DAYS, pa.date32()), (TIMES, pa.timestamp("ns")), (TIMES, pa.timestamp("ms", "UTC"))],
)
def test_typed_files_give_the_same_inputs(tmp_path, moments, kind):
    usual = read(spelt(tmp_path, moments, "%F %T"))[0]
    table = pa.table({"when": pa.array(moments).cast(kind), "kind": KINDS})
    parquet.write_table(table, tmp_path / "t.parquet")
    np.testing.assert_equal(read(tmp_path / "t.parquet")[0], usual)
    rows = ({"when": m and f"{m:%FT%T}+02:00", "kind": KINDS[n]} for n, m in enumerate(moments))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    np.testing.assert_equal(read(tmp_path / "t.jsonl")[0], usual)


@pytest.mark.parametrize(
    "effect",
    [
        lambda moment: moment.toordinal() / 1000,
        lambda moment: moment.weekday() > 4,
        lambda moment: np.cos(2 * np.pi * moment.timetuple().tm_yday / 365),
        lambda moment: np.sin(2 * np.pi * (moment.hour + moment.minute / 60) / 24),
    ],
)
def test_trend_weekday_season_and_hour_follow_from_the_inputs(tmp_path, effect):
    arrays, description = read(spelt(tmp_path, TIMES, "%F %T"), val_fraction=0)
    assert description.notes["dates"] == "when (trend, weekday, season, time of day)"
    assert np.flatnonzero(arrays["x_train"][5]).tolist() == [1]  # which marks the missing one
    inputs = np.delete(arrays["x_train"], 5, axis=0).astype(float)
    wanted = np.array([effect(moment) for moment in TIMES if moment], float)
    # A day's worth of the season is 2 pi / 365, or 0.017.
    np.testing.assert_allclose(inputs @ np.linalg.lstsq(inputs, wanted)[0], wanted, atol=0.03)


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["01/02/2024", "03/04/2024"], "column 'when': no cell shows whether '01/02/2024'"),
        ([f"24-12-{day}" for day in range(13, 29)], "day first or the year first"),
        (["2024-01-01", "2024-01-02", "2024-02-30"], "row 4, column 'when': '2024-02-30' is not a"),
        (["2024-01-01", "2024-01-02", "soon"], "row 4, column 'when': 'soon' is not a date"),
        (["2024-01-01", "2024-01-02", "2024-01-02 25:00"], "row 4, column 'when'"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "row 4, .* does not have the day first"),
    ],
)
def test_what_cannot_be_told_is_refused(tmp_path, cells, words):
    with pytest.raises(UsageError, match=words):
        read(save_columns(tmp_path / "t.csv", when=cells * 10))


@pytest.mark.parametrize(
    "cells", [["2010-11", "2012-13", "2013-14"], ["1.2.10", "1.2.11", "1.3.10"], ["May", "June"]]
)
def test_what_only_resembles_dates_is_categories(tmp_path, cells):
    assert "categories" in read(save_columns(tmp_path / "t.csv", when=cells * 10))[1].notes


def test_new_dates_that_are_ambiguous_have_the_order_of_training(tmp_path):
    new = [datetime.datetime(2000, 2, 1)]
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        reading = read(spelt(tmp_path, DAYS, form))[1].reading
        meant = read_new(spelt(tmp_path, new), reading)[0]
        np.testing.assert_equal(read_new(spelt(tmp_path, new, form), reading)[0], meant)
    reading = read(spelt(tmp_path, DAYS))[1].reading
    with pytest.raises(UsageError, match="column 'when': no cell shows"):
        read_new(spelt(tmp_path, new, "%d/%m/%Y"), reading)


def test_a_time_in_a_new_zone_is_the_same_moment(tmp_path):
    reading = read(spelt(tmp_path, TIMES, "%FT%TZ"))[1].reading
    cells = ["2000-01-01T23:30Z", "2000-01-02T01:30+02:00", "2000-01-01 23:30"]
    inputs = read_new(save_columns(tmp_path / "new.csv", when=cells), reading)[0]
    assert len(np.unique(inputs, axis=0)) == 1
