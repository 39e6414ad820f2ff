"""A quote at the start of a cell swallows no rows, and quoted cells stay whole."""

import pytest
from table_reading import save_columns

from ddp import UsageError
from ddp.train.data import separated_files
from ddp.train.data.table_files import Table
from user_files import save_table

ROWS = 60
pytestmark = pytest.mark.parametrize("separator", [",", "\t"])


@pytest.fixture(params=[400, separated_files.BLOCK_BYTES], ids=["many blocks", "one block"])
def notes_in(request, monkeypatch):
    monkeypatch.setattr(separated_files, "BLOCK_BYTES", request.param)
    monkeypatch.setattr(separated_files, "_BYTES_A_COLUMN", 1)

    def read(path):
        batches = Table(path, ["note"]).batches()
        return [note for batch in batches for note in batch.text("note").to_pylist()]

    return read


def with_notes(path, separator, place, odd):
    notes = [odd.get(row, "fine") for row in range(ROWS)]
    others = [("size", range(ROWS)), ("kind", ["ant"] * (ROWS // 2) + ["bee"] * (ROWS // 2))]
    others.insert(place, ("note", notes))
    return save_columns(path / "t.csv", separator, **dict(others)), notes


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "odd",
    [
        {0: '"cheap'},
        {ROWS - 1: '"'},
        {5: '"cheap', 50: '"dear'},
        {5: '"cheap', 6: '12"', 50: '"dear'},
        {5: '"a ""b', 9: 'a "b" c'},
    ],
)
def test_a_quote_that_is_never_closed_is_text(tmp_path, notes_in, separator, place, odd):
    path, notes = with_notes(tmp_path, separator, place, odd)
    assert notes_in(path) == notes


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    ("last", "pair"), [(6, ('"cheap', '12"')), (50, ('"', '"')), (ROWS - 1, ('"cheap', '12"'))]
)
def test_two_that_pair_up_are_refused_by_row(tmp_path, notes_in, separator, place, last, pair):
    path, _ = with_notes(tmp_path, separator, place, dict(zip((5, last), pair, strict=True)))
    with pytest.raises(UsageError, match=f"row 7: .* {last - 4} lines that look like rows"):
        notes_in(path)


def test_a_pair_in_a_table_of_one_column_is_refused(tmp_path, notes_in, separator):
    (path := tmp_path / "t.csv").write_text('note\nred\n"red\nblue\nred\nblue"\nblue\n')
    with pytest.raises(UsageError, match="row 3: "):
        notes_in(path)


def test_a_pair_that_begins_in_the_header_is_refused(tmp_path, notes_in, separator):
    path, _ = with_notes(tmp_path, separator, 1, {20: '12"'})
    path.write_text(path.read_text().replace("note", '"note'))
    with pytest.raises(UsageError, match=r"row 1: .* 22 lines"):
        notes_in(path)


def test_a_stray_quote_among_quoted_cells(tmp_path, notes_in, separator):
    path, notes = with_notes(tmp_path, separator, 1, {3: '"a ""b"""', 9: '"cheap'})
    assert notes_in(path) == [*notes[:3], 'a "b"', *notes[4:]]
    path, _ = with_notes(tmp_path, separator, 1, {3: f'"a{separator}\nb"', 9: '"cheap'})
    with pytest.raises(UsageError, match=r"row 11: .* never closed"):
        notes_in(path)


def test_a_stray_quote_in_a_title_hides_no_header(tmp_path, notes_in, separator):
    path, notes = with_notes(tmp_path, separator, 1, {})
    path.write_text(f'\ufeff"Survey\n{path.read_text()}')
    assert notes_in(path) == notes


@pytest.mark.parametrize("columns", [["kind", "note"], ["note", "kind"], ["note"]])
def test_quoted_cells_stay_whole(tmp_path, notes_in, separator, columns):
    texts = ['"cheap', 'a "b"', "a,b", "1 Main St\nParis, TX", "a\r\n\r\nb", "one\nwasp,two"]
    texts += ["one,wasp\ntwo", "Roses are red, you\n" * 9 + "too", "x\n" * 300 + "\ny"]
    notes = [text.replace(",", separator) for text in texts] * 4
    rows = [{"kind": ("ant", "bee")[row % 2], "note": note} for row, note in enumerate(notes)]
    table = [columns, *([row[name] for name in columns] for row in rows)]
    assert notes_in(save_table(tmp_path / "t.csv", table, separator)) == notes
