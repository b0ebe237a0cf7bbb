"""Columns are read as what they hold, and later rows get the same values in any data type."""

import datetime

import numpy as np
import pandas as pd
import pytest

from podium import InputError
from podium.reading import read_table
from podium.schema import ColumnType, infer_types, read_finite_numbers, to_rows

DECIMALS = [f"{n}.25" for n in range(1, 60)]


def infer_and_convert(values, name="x"):
    frame = pd.DataFrame({name: values})
    (column,) = infer_types(frame)
    return column, to_rows(frame, [column])[name]


def test_bounds_are_numbers_in_order():
    column, values = infer_and_convert(["<1", *map(str, range(1, 21)), ">20"])
    assert column.role == "number"
    assert (np.diff(values) > 0).all()
    np.testing.assert_allclose(values, [1, *range(1, 21), 20], rtol=0.01)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["<0.5"], [0.5]),
        (["05"], [5]),
        (["n.d."], [np.nan]),
        (["n.d.", "<0.5", "05", "trace", "<LOD"], [np.nan, 0.5, 5, np.nan, np.nan]),
        (["1-2", "3 or 4", "5?"], [np.nan] * 3),
    ],
)
def test_annotated_decimals_are_numbers(cells, expected):
    column, values = infer_and_convert([*cells, *DECIMALS])
    assert column.role == "number"
    np.testing.assert_allclose(values, [*expected, *map(float, DECIMALS)], rtol=0.002)


def test_shared_unit_is_removed():
    column, values = infer_and_convert([f"{value} kg" for value in DECIMALS])
    assert values.tolist() == list(map(float, DECIMALS))
    assert column.convert(pd.Series(["2.5", "3kg"])).tolist() == [2.5, 3]


def test_leading_zero_marks_code_only_at_fixed_width():
    assert infer_and_convert(["05", *map(str, range(18, 90))])[0].role == "number"
    assert infer_and_convert(["01067", *map(str, range(10115, 10190))] * 2)[0].role == "category"


@pytest.mark.parametrize("codes", [["E0", "E1", "E2"], ["-E1", "e5"], ["Fall 2020", "Spring 2021"]])
def test_codes_that_resemble_exponents_or_months_are_categories(codes):
    column, values = infer_and_convert(codes)
    assert (column.role, values.tolist()) == ("category", codes)


def test_mixed_date_formats_are_not_dropped_as_an_id():
    days = pd.date_range("2024-01-13", periods=40)
    with pytest.raises(InputError, match="column 'x'"):
        infer_and_convert([*days[:30].strftime("%Y-%m-%d"), *days[30:].strftime("%d/%m/%Y")])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x;y\n87,3;1.222\n5,25;980\n", [1222, 980]),
        ("x;y\n87,3;31,711\n5,25;2,125\n", [31.711, 2.125]),
        ('x,y\n87.3,"31,711"\n5.25,980\n', [31711, 980]),
        ("x;y\n87.3;1.222\n5.25;980\n", [1.222, 980]),
    ],
)
def test_file_number_style_applies_to_a_column_read_alone(tmp_path, text, expected):
    (tmp_path / "table.csv").write_text(text)
    assert read_finite_numbers(read_table(tmp_path / "table.csv"), "y").tolist() == expected


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        (["00:30", "13:45:10"], [1800, 49510]),
        (["12:30 AM", "1:45 pm"], [1800, 49500]),
        ([datetime.time(0, 30), datetime.time(13, 45)], [1800, 49500]),
        (["59:30", "1:02:03"], [3570, 3723]),
        (["0 days 00:30:00", "2 days, 1:00:00"], [1800, 176400]),
        (["1h 30m", "45 mins", "PT2H"], [5400, 2700, 7200]),
    ],
)
def test_times_of_day_and_durations_are_seconds(values, seconds):
    assert infer_and_convert(values)[1].tolist() == seconds


@pytest.mark.parametrize(
    "values",
    [
        ["2024Q1", "2024-Q2"],
        ["Q1 2024", "Q2 2024"],
        ["2024-W01", "2024-W14"],
        ["2024 Jan", "2024 Apr"],
        ["Jan-2024", "Apr-2024"],
        ["January 2024", "April 2024"],
        pd.period_range("2024Q1", periods=2, freq="Q"),
    ],
)
def test_periods_are_their_first_days(tmp_path, values):
    pd.DataFrame({"x": values}).to_parquet(tmp_path / "table.parquet")
    column, seconds = infer_and_convert(read_table(tmp_path / "table.parquet")["x"])
    assert (column.role, seconds.tolist()) == ("time", [1704067200, 1711929600])


def test_date_serials_are_times():
    expected = [1706659200, 1706788800]
    column, values = infer_and_convert([45322, 45323.5], "order_date")
    assert (column.role, values.tolist()) == ("time", expected)
    assert column.convert(pd.Series(["2024-01-31", "2024-02-01 12:00"])).tolist() == expected
    from_dates, _ = infer_and_convert(["2024-01-31", "2024-02-01"])
    assert from_dates.convert(pd.Series(["45322", "45323.5"])).tolist() == expected
    assert infer_and_convert([45322, 45323.5], "update_count")[0].role == "number"


@pytest.mark.parametrize("trained", [[True, False], ["TRUE", "FALSE"], ["yes", "no"], [1, 0]])
@pytest.mark.parametrize("sent", [[1, 0], [1.0, 0.0], ["1", "0"], [True, False], ["true", "false"]])
def test_booleans_match_in_any_type(trained, sent):
    column, values = infer_and_convert(trained)
    assert column.convert(pd.Series(sent)).tolist() == values.tolist()


def test_codes_regain_their_leading_zeros():
    column, _ = infer_and_convert(["01067", "10115", None])
    assert column.convert(pd.Series([1067, 10115, None])).tolist() == ["01067", "10115", ""]


def test_category_without_a_stored_style_is_unchanged():
    assert ColumnType(name="x", role="category").convert(pd.Series([1067, 1])).tolist() == ["1067", "1"]


def test_list_cells_are_text():
    cells = [np.array(["a", "b"]), np.array(["c"]), np.array([]), None]
    assert infer_and_convert(cells)[1].tolist() == ["a b", "c", "", ""]


@pytest.mark.parametrize("dtype", ["str", "string", object, "category"])
def test_a_category_converts_alike_in_short_and_long_tables(dtype):
    cells = [" a ", "a", None, "", "7.0", "-7.00", "7.05", "1.0.0", "é\t", "NA"]
    expected = ["a", "a", "", "", "7", "-7", "7.05", "1.0.0", "é", "NA"]
    frame = pd.DataFrame({"x": pd.Series(cells * 200, dtype=dtype)})
    columns = [ColumnType(name="x", role="category")]
    for row_count in (0, 1, 10, 2000):
        assert to_rows(frame[:row_count], columns)["x"].tolist() == (expected * 200)[:row_count]
