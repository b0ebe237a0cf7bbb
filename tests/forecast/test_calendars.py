"""Forecast times on each series' own calendar, and in the data's own time zone."""

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

import podium
from podium.schema import to_rows
from podium_forecast.domain import ForecastDomain


def build_frame(times, series="a", values=1.0):
    return pd.DataFrame({"s": series, "t": times, "y": values})


def build_future_rows(train, horizon, **keys):
    domain = ForecastDomain()
    keys = {"series": "s", "time": "t", "target": "y", "horizon": horizon} | keys
    return domain.test_rows(domain.task_type(kind="forecast", train=train, **keys))


@pytest.mark.parametrize(
    "frequencies",
    [
        *(["SMS"], ["SME"], ["SMS-16"], ["BMS"], ["BME"], ["BQE"], ["BYS"], ["WOM-3FRI"], ["LWOM-THU"]),
        *(["bh"], ["2W"], ["15D"], ["30D"], ["W-MON", "W-FRI", "W-THU"], ["4W-MON", "4W-SAT"], ["B", "D"]),
        *(["MS", "ME", "BME"], ["SMS", "SME"], ["QS-JAN", "QE-FEB"]),
        [pd.offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"), "B"],
    ],
    ids=str,
)
def test_each_series_continues_its_own_offset(frequencies):
    expected = [pd.date_range("1990-01-01 09:00", periods=160, freq=frequency) for frequency in frequencies]
    train = pd.concat(build_frame(times[:140].delete(120), str(i)) for i, times in enumerate(expected))
    assert build_future_rows(train, 20).t.tolist() == [time for times in expected for time in times[140:]]


def test_horizon_skips_holidays_for_series_without_holiday_observations():
    offset = pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar())
    office = pd.date_range("2023-01-03", "2023-12-22", freq=offset)
    shop = pd.bdate_range("2023", "2023-12-22")
    rows = build_future_rows(pd.concat([build_frame(office), build_frame(shop, "b")]), 2, holidays="US")
    assert rows.t.dt.day.tolist() == [26, 27, 25, 26]


@pytest.mark.parametrize("cell_type", [int, float, str])
@pytest.mark.parametrize(
    ("frequency", "date_format", "expected"),
    [
        ("MS", "%Y%m", [202101, 202102]),
        ("D", "%Y%m%d", [20210101, 20210102]),
        ("W", "%G%V", [202053, 202101]),
    ],
)
def test_integer_dates_continue_into_the_next_year(frequency, date_format, expected, cell_type):
    times = pd.date_range(end="2020-12-31", periods=70, freq=frequency).strftime(date_format)
    assert build_future_rows(build_frame(times.astype(cell_type)), 2).t.tolist() == expected


def test_integer_quarters_are_dates_and_counters_are_not():
    quarters = [10 * year + quarter for year in range(2015, 2021) for quarter in (1, 2, 3, 4)]
    assert build_future_rows(build_frame(quarters), 2).t.tolist() == [20211, 20212]
    assert build_future_rows(build_frame(np.arange(201_901, 202_013)), 2).t.tolist() == [202_013, 202_014]


@pytest.mark.parametrize("storage", ["frame", "csv", "parquet"])
@pytest.mark.parametrize(
    ("frequency", "end", "zone"),
    [
        ("h", "2024-03-31 06:00", "Europe/Berlin"),
        ("30min", "2024-11-03 03:00", "America/Chicago"),
        ("D", "2024-04-10", "Australia/Sydney"),
        ("MS", "2024-06-01", "Europe/Berlin"),
        ("D", "2024-06-01", "Asia/Kolkata"),
    ],
)
@pytest.mark.slow
def test_forecast_times_are_in_the_zone_of_the_data(tmp_path, storage, frequency, end, zone):
    times = pd.date_range(
        end=end, periods=12_000 if frequency in ("h", "30min") else 300, freq=frequency, tz=zone
    )
    train = build_frame(times[:-10])
    if storage != "frame":
        getattr(train, f"to_{storage}")(train := tmp_path / f"train.{storage}", index=False)
    assert build_future_rows(train, 10).t.astype(str).tolist() == times[-10:].astype(str).tolist()


@pytest.mark.slow
def test_daily_profile_keeps_its_local_hour_after_a_dst_transition(load_examples, tmp_path):
    times = pd.date_range("2024-10-01", "2024-10-27 23:00", freq="h", tz="Europe/Lisbon")
    panel = build_frame(times, values=times.hour.astype(float))
    examples = load_examples(train=panel[:-25], test=panel[-25:].drop(columns="y"), max_examples=500)
    examples.steps[0].save(tmp_path)
    step = type(examples.steps[0]).load(tmp_path, 1)
    # gRPC requests hold UTC seconds, so the zone must come from the saved step.
    columns = step.prepare(to_rows(panel[-25:].assign(t=times[-25:].tz_convert("UTC")), examples.inputs))
    previous_day = columns["$lags/season_lag_1"] * columns["$scale"] + columns["$centre"]
    np.testing.assert_allclose(previous_day, panel.y[-25:], atol=1e-4)


def test_side_tables_are_read_before_the_forecast_time_of_each_series(load_examples):
    mondays, saturdays = (pd.date_range("2022-01-01", periods=60, freq=day) for day in ("W-MON", "W-SAT"))
    frames = [
        build_frame(times, name) for name, times in zip("abc", [mondays, mondays, saturdays], strict=True)
    ]
    train = pd.concat(frames).assign(y=lambda frame: (frame.t - pd.Timestamp(0)).dt.total_seconds())
    examples = load_examples(train=train, horizon=1)
    assert (examples.time <= examples.truth).all()


@pytest.mark.parametrize(
    ("times", "mistyped"),
    [
        (pd.date_range("2023-01-01", periods=90).strftime("%Y-%m-%d"), "2032-02-10"),
        (pd.date_range("2023-01-01", periods=90).strftime("%Y-%m-%d"), "2024-02-10"),
        (pd.date_range("2023-01-01", periods=90).strftime("%Y-%m-%d"), "2013-02-10"),
        (np.arange(1970, 2024), 2032),
        ([100 * year + month for year in range(2019, 2024) for month in range(1, 13)], 202213),
    ],
)
def test_mistyped_time_is_reported_with_its_row(times, mistyped):
    train = build_frame([*times[:40], mistyped, *times[41:]])
    with pytest.raises(podium.InputError, match=f"'t' holds {mistyped} in row 41"):
        build_future_rows(train, 1)


def test_long_gap_between_two_periods_of_observations_is_accepted():
    times = pd.date_range("2019-01-01", periods=60).append(pd.date_range("2023-01-01", periods=10))
    assert build_future_rows(build_frame(times), 1).t.tolist() == [pd.Timestamp("2023-01-11")]
