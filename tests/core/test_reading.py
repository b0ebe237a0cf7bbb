"""Variants of a text file give the clean file's values, or an error that names the cause."""

import gzip

import numpy as np
import pandas as pd
import pytest

from podium import InputError
from podium.reading import read_batches, read_table
from podium.schema import ColumnType, infer_types, to_rows

CLEAN = "code,price,day,note\n007,1200.5,2024-01-31,a b\n012,,2024-02-01,\n100,3,2024-02-13,c\n"
EXPECTED = {
    "code": ["007", "012", "100"],
    "price": [1200.5, np.nan, 3],
    "day": [1706659200, 1706745600, 1707782400],
    "note": ["a b", "", "c"],
}


def parse_file(tmp_path, text, name="t.csv", **options):
    path = tmp_path / name
    path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    frame = read_table(path)
    return to_rows(frame, infer_types(frame, **options))


def replace_dates(*days):
    return CLEAN.replace("2024-01-31", days[0]).replace("2024-02-01", days[1]).replace("2024-02-13", days[2])


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "decimal comma": CLEAN.replace(",", ";").replace("1200.5", "1.200,5"),
    "thousands and currency": CLEAN.replace("1200.5", '"$1,200.50"'),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "empty rows": CLEAN.replace("\n012", "\n\n,,,\n012") + "\n\n",
    "a line of spaces": CLEAN.replace("\n012", "\n   \n012"),
    "spreadsheet error": CLEAN.replace("012,,", "012,#DIV/0!,"),
    "title": "Sales of 2024\n\n" + CLEAN,
    "padded title": "Sales of 2024,,,\n,,,\n" + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "padding": CLEAN.replace(",", " , "),
    "spelt missing": CLEAN.replace("012,,", "012,N/A,"),
    "day first": replace_dates("31/01/2024", "01/02/2024", "13/02/2024"),
    "month first": replace_dates("1/31/24", "2/1/24", "2/13/24"),
    "month names": replace_dates("31 Jan 2024", "1 Feb 2024", "13 Feb 2024"),
    "zones": replace_dates("2024-01-31T01:00+01:00", "2024-01-31T19:00-05:00", "2024-02-13T00:00Z"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_equals_clean_file(tmp_path, variant):
    np.testing.assert_equal(
        {k: v.tolist() for k, v in parse_file(tmp_path, VARIANTS[variant]).items()}, EXPECTED
    )


def test_points_separate_thousands_beside_decimal_commas(tmp_path):
    rows = parse_file(tmp_path, "price;count\n1,5;1.500\n2,25-;12\n")
    assert (rows["price"].tolist(), rows["count"].tolist()) == ([1.5, -2.25], [1500, 12])


def test_cells_keep_commas_and_line_breaks(tmp_path):
    rows = parse_file(tmp_path, 'n\tnote\n1\ta, b, c, d\n2\t"e\nf"\n3\tg, h\n')
    assert rows["note"].tolist() == ["a, b, c, d", "e\nf", "g, h"]


def test_gzip_file_with_glob_characters_is_read(tmp_path):
    assert parse_file(tmp_path, CLEAN, "t[1].csv.gz")["code"].tolist() == EXPECTED["code"]


def test_concatenated_batches_equal_table(tmp_path):
    (path := tmp_path / "t.csv").write_text("Title,\na,b\n" + "".join(f"{n},x{n}\n" for n in range(5000)))
    batches = list(read_batches(path, 2048))
    assert len(batches) > 1
    pd.testing.assert_frame_equal(pd.concat(batches, ignore_index=True), read_table(path))


def test_ambiguous_date_requires_format(tmp_path):
    text = replace_dates("01/02/2024", "02/02/2024", "03/02/2024")
    with pytest.raises(InputError, match=r"t.csv, column 'day': '01/02/2024' reads both.*date_formats"):
        parse_file(tmp_path, text)
    assert parse_file(tmp_path, text, date_formats={"day": "%d/%m/%Y"})["day"][0] == 1706745600


def test_new_rows_use_training_date_format():
    (column,) = infer_types(pd.DataFrame({"day": ["31/01/2024", "01/02/2024"]}))
    assert to_rows(pd.DataFrame({"day": ["01/02/2024"]}), [column])["day"][0] == 1706745600


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a;b\n1,200;x\n3,450;y\n", "column 'a': '1,200' reads both"),
        ("a,b\n" + "".join(f"{n},x\n" for n in range(30)) + "3O,y\n", "column 'a': '3O'.*categorical"),
        ("a,b\n1,2\n3\n5,6\n", r"the row \['3'\] does not have the header's 2 cells"),
        ("a,b\n1,2\n3,4,5\n5,6\n", r"the row \['3', '4', '5'\]"),
        ("a,b\nx,2\ny,3\nTotal,5\n", "ends with a row 'Total'"),
        ("", "t.csv"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_file(tmp_path, text)


def test_roles_are_inferred():
    count = 50
    frame = pd.DataFrame(
        {
            "number": [f"{n / 2}" for n in range(count)],
            "category": ["a", "b"] * 25,
            "time": pd.date_range("2024-01-01", periods=count).astype(str),
            "text": [f"the order number {n} came late" for n in range(count)],
            "id": [f"u{n}" for n in range(count)],
            "constant": "x",
        }
    )
    assert [column.role for column in infer_types(frame)] == list(frame)


def test_keys_keep_every_digit_and_match_across_types(tmp_path):
    pd.DataFrame({"key": pd.array([2**53 + 1, None, 7], "Int64")}).to_parquet(tmp_path / "t.parquet")
    key = [ColumnType(name="key", role="category")]
    assert to_rows(read_table(tmp_path / "t.parquet"), key)["key"].tolist() == ["9007199254740993", "", "7"]
    for spelling in ([7.0], ["7.0"], [" 7"], pd.Categorical([7])):
        assert to_rows(pd.DataFrame({"KEY": spelling}), key)["key"].tolist() == ["7"]


def test_times_agree_across_zones_and_units():
    utc = pd.Series(pd.to_datetime(["2024-03-31 00:30", "2024-03-31 01:30"], utc=True))
    representations = [
        utc,
        utc.dt.tz_convert("Europe/Berlin"),
        utc.dt.tz_localize(None).dt.as_unit("ms"),
        utc.astype(str),
    ]
    for representation in representations:
        assert ColumnType(name="t", role="time").convert(representation).tolist() == [1711845000, 1711848600]


def test_quoted_separators_in_every_row_stay_in_their_cell(tmp_path):
    path = tmp_path / "lists.csv"
    path.write_text('user,items\n1,"a,b,c"\n2,"d,e,f"\n3,"g,h,i"\n')
    assert read_table(path).to_dict("list") == {"user": ["1", "2", "3"], "items": ["a,b,c", "d,e,f", "g,h,i"]}
