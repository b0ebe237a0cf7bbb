"""Quantities and compact dates are read as numbers and times, identically in any batch."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.errors import InputError
from podium.schema import ColumnType, infer_types, to_rows

NUMBERS = range(1, 31)
MONTHS = pd.date_range("1995-05-01", periods=30, freq="MS")


def infer_type(values):
    """Return the inferred type after a round trip through its stored form."""
    (column_type,) = infer_types(pd.DataFrame({"x": values}))
    return ColumnType.model_validate_json(column_type.model_dump_json())


def convert_values(column_type, values):
    return to_rows(pd.DataFrame({"x": values}), [column_type])["x"]


@pytest.mark.parametrize(
    ("templates", "unit", "expected"),
    [
        (["{}.5K", "{}.2M", "{}"], None, {"1.5K": 1500, "2.2M": 2.2e6, "7": 7, "$3 billion": 3e9}),
        (["{}.2 million", "{} thousand"], None, {"1-2 million": 1.5e6, "500-1K": 750, "-2k": -2000}),
        (["{} kg", "{}.5 kg", "{}0 g"], "kg", {"12.5 kg": 12.5, "500g": 0.5, "2 lbs": 0.90718474}),
        (["{} m", "{}.5 m", "{} km"], "m", {"3 m": 3, "2 km": 2000, "5 ft 10 in": 1.778, "5'10\"": 1.778}),
        (["{}-99 years", "{} years"], "year", {"1 year": 1, "2 to 4 years": 3, "1 year 6 months": 1.5}),
        (["{}-99", "{}"], None, {"10-20": 15, ">20": 20.02, "under 10": 9.99, "20+": 20, "(0, 5]": 2.5}),
        (["{}-99", "{}"], None, {"(-inf, 10]": 9.99, "[100,Inf)": 100.1}),
        (["{},5 kg", "{},25 kg", "{}0 g"], "kg", {"1,500 kg": 1.5, "1.500 g": 1.5}),
    ],
)
def test_quantities_convert_to_the_most_frequent_unit(templates, unit, expected):
    column_type = infer_type([template.format(number) for number in NUMBERS for template in templates])
    assert (column_type.role, column_type.unit) == ("number", unit)
    values = [*expected, "N/A"]
    np.testing.assert_allclose(convert_values(column_type, values), [*expected.values(), np.nan])
    for value, number in expected.items():
        assert convert_values(column_type, [value]) == pytest.approx([number])


def test_apostrophe_separates_feet_from_inches():
    column_type = infer_type([f"{feet}'{inches}" for feet in (5, 6) for inches in range(12)])
    heights = convert_values(column_type, ["5'9", "6'0", "5' 6''", "6'", "4\u20193\u201d"])
    np.testing.assert_allclose(heights, [5.75, 6, 5.5, 6, 4.25])


def test_apostrophe_separates_thousands():
    values = [f"{number}'250" for number in NUMBERS]
    assert convert_values(infer_type(values), values[:1]) == [1250]


def test_marker_does_not_make_codes_ranges():
    assert not infer_type(["TBD", *(f"{number}-500" for number in NUMBERS)]).is_numeric


@pytest.mark.parametrize("templates", [["{}.5 kg"], ["{}.5 kg", "{} kg", "{}0 g"]])
def test_text_that_training_lacks_is_missing_among_quantities(templates, caplog):
    column_type = infer_type([template.format(number) for number in NUMBERS for template in templates])
    np.testing.assert_array_equal(convert_values(column_type, ["2 kg", "?", None]), [2, np.nan, np.nan])
    assert not caplog.text
    np.testing.assert_array_equal(convert_values(column_type, ["2 kg", "unknown"]), [2, np.nan])
    assert np.isnan(convert_values(column_type, ["unknown"])).all()
    assert "column 'x' holds quantities" in caplog.text and "unknown" not in caplog.text
    with pytest.raises(InputError, match="column 'x': '3O"):
        convert_values(column_type, ["unknown", "3O kg"])


@pytest.mark.slow
def test_run_warns_once_about_text_among_quantities(tmp_path, caplog):
    train = pd.DataFrame({"x": [f"{number}.5 kg" for number in range(60)], "y": np.arange(60) / 7})
    task = podium.Task(
        train=train, test=pd.DataFrame({"x": ["2 kg", "unknown"]}), target="y", models="linear", trials=1
    )
    podium.run(task, budget=600, out=tmp_path, cores=1, quiet=True)
    assert caplog.text.count("holds quantities") == 1
    convert_values(infer_type(train.x), ["unknown"])
    assert caplog.text.count("holds quantities") == 2


def test_quantity_of_another_dimension_is_refused():
    column_type = infer_type([f"{number} {unit}" for number in NUMBERS for unit in ("kg", "g")])
    with pytest.raises(InputError, match="column 'x': '3 km' is not a number in kg"):
        convert_values(column_type, ["3 km"])


@pytest.mark.parametrize(
    "templates",
    [
        ["{}A", "{}B"],
        ["{}B", "{}"],
        ["{}-500"],
        ["{} Main St", "{} High St"],
        ["{} kg", "{} km"],
        ["0{}_01"],
        ["{}D", "{}H", "{}S"],
    ],
)
def test_codes_are_not_quantities(templates):
    values = [template.format(number) for number in NUMBERS for template in templates]
    assert not infer_type(values).is_numeric


@pytest.mark.parametrize(
    "style", ["%Y/%m", "%m/%Y", "%YM%m", "%b-%y", "%d%b%Y", "%d%b%y", "%d%b%Y:%H:%M:%S", "%Y%m%dT%H%M%S"]
)
def test_compact_dates_are_times(style):
    values = list(MONTHS.strftime(style))
    column_type = infer_type(values)
    expected = MONTHS.as_unit("s").asi8
    np.testing.assert_array_equal(convert_values(column_type, values), expected)
    np.testing.assert_array_equal(convert_values(column_type, values[-1:]), expected[-1:])


@pytest.mark.parametrize(
    ("start", "count", "step"),
    [("2020-01-01", 20, "D"), ("2020-05-01", 60, "D"), ("2020-12-25", 9, "D"), ("2020-01-05", 52, "7D")],
)
def test_days_without_a_year_are_a_category_or_an_error(start, count, step, caplog):
    frame = pd.DataFrame({"x": pd.date_range(start, periods=count, freq=step).strftime("%b-%d")})
    assert infer_types(frame)[0].role == "category"
    assert "may be a day without a year" in caplog.text
    with pytest.raises(InputError, match=r"may be a day without a year.*date_formats"):
        infer_types(frame, ordered=["x"])


@pytest.mark.parametrize(("start", "count", "step"), [("2001-01", 240, "MS"), ("2019-03", 9, "3MS")])
def test_months_that_are_also_valid_days_are_times(start, count, step):
    months = pd.date_range(start, periods=count, freq=step)
    values = list(months.strftime("%b-%y"))
    np.testing.assert_array_equal(convert_values(infer_type(values), values), months.as_unit("s").asi8)


def test_declared_days_are_never_read_as_months():
    values = [f"Jan-{day:02}" for day in range(1, 21)]
    (column_type,) = infer_types(pd.DataFrame({"x": values}), date_formats={"x": "%b-%d"})
    assert set(np.diff(convert_values(column_type, values))) == {86_400}
    with pytest.raises(InputError, match="'Feb-29' is not a time"):
        convert_values(column_type, ["Feb-29"])


@pytest.mark.parametrize(("first_year", "last_year"), [(1963, 1975), (1935, 2004), (1995, 2030)])
def test_two_digit_years_stay_in_order(first_year, last_year):
    dates = pd.DatetimeIndex([f"{year}-03-25" for year in range(first_year - 1, last_year + 2)])
    values = list(dates.strftime("%d/%m/%y"))
    column_type = infer_type(values[1:-1])
    np.testing.assert_array_equal(convert_values(column_type, values), dates.as_unit("s").asi8)
    assert convert_values(column_type, values[:1]) == dates.as_unit("s").asi8[0]


def test_placeholder_date_does_not_move_recent_years():
    values = ["01/01/70", "25/03/21", "25/03/24"]
    seconds = convert_values(infer_type(values), values)
    assert pd.to_datetime(seconds, unit="s").year.tolist() == [1970, 2021, 2024]


def test_seasons_are_not_months():
    assert infer_type(["2009/10", "2010/11", "2011/12"]).role == "category"


def test_stored_two_digit_format_keeps_the_posix_rule():
    seconds = convert_values(ColumnType(name="x", role="time", style="%d/%m/%y"), ["25/03/63"])
    assert pd.Timestamp(seconds[0], unit="s").year == 2063
