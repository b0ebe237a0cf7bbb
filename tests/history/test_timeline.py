"""`Timeline` aggregates, checked against SQL."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podium_table.history.timeline import Timeline

SQL = {
    "events": "count(position)",
    "count": "count(value)",
    "sum": "coalesce(sum(value), 0)",
    "mean": "avg(value)",
    "deviation": "stddev_samp(value)",
    "min": "min(value)",
    "max": "max(value)",
    "trend": "regr_slope(value, time)",
    "first": "first(value order by recency desc)",
    "last": "first(value order by recency)",
    "since_first": "any_value(cutoff) - min(time)",
    "since_last": "any_value(cutoff) - max(time)",
    "distinct": "count(distinct value)",
    "mode": "first(value order by value is null, copies desc, value)",
    "median": "median(value)",
    "q10": "quantile_cont(value, 0.1)",
    "q75": "quantile_cont(value, 0.75)",
}
DATABASE = duckdb.connect(config={"threads": 1})


def aggregate_with_sql(events, rows, within, last):
    DATABASE.register("e", events.reset_index(names="position"))
    DATABASE.register("r", rows.reset_index(names="id"))
    query = f"""
        with pairs as (
            select id, cutoff, position, time, value,
                row_number() over (partition by id order by time desc, position desc) as recency
            from r left join e on r.key = e.key and e.key >= 0 and time < cutoff and time >= cutoff - {within}
            qualify recency <= {last}
        ), counted as (select *, count(*) over (partition by id, value) as copies from pairs)
        select {", ".join(SQL.values())} from counted group by id order by id"""
    return DATABASE.sql(query).df().to_numpy(float, na_value=np.nan)


def aggregate_with_timeline(events, rows, within=np.inf, last=10**9):
    timeline, order = Timeline.of(events.key.to_numpy(), events.time.to_numpy())
    spans = timeline.before(rows.key.to_numpy(), rows.cutoff.to_numpy(), within, last)
    return spans.aggregate(events.value.to_numpy()[order], *SQL)


def generate_events(seed, size, keys):
    """Return events and rows with tied times, missing values, and one key that has half of the events."""
    rng = np.random.default_rng(seed)

    def add_missing(values):
        return np.where(rng.random(len(values)) < 0.1, np.nan, values)

    events = pd.DataFrame(
        {
            "key": rng.integers(-1, keys, size) * rng.integers(0, 2, size),
            "time": add_missing(rng.integers(0, 60, size)),
            "value": add_missing(rng.choice(rng.normal(size=3 + size // 3), size)),
        }
    )
    return events, pd.DataFrame(
        {"key": rng.integers(-1, keys + 2, 60), "cutoff": add_missing(rng.integers(-2, 65, 60))}
    )


CASES = {
    "seed": st.integers(0, 10**6),
    "size": st.sampled_from([1, 5, 40, 300, 1500]),
    "keys": st.integers(1, 6),
    "within": st.sampled_from([1, 7, 30, 1000]),
    "last": st.sampled_from([1, 3, 20, 10**9]),
}
hypothesis_settings = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@pytest.mark.slow
@hypothesis_settings
@given(**CASES)
def test_every_aggregate_equals_sql(seed, size, keys, within, last):
    events, rows = generate_events(seed, size, keys)
    expected = aggregate_with_sql(events, rows, within, last)
    np.testing.assert_allclose(
        aggregate_with_timeline(events, rows, within, last), expected, rtol=1e-9, atol=1e-9
    )


@pytest.mark.slow
@hypothesis_settings
@given(**CASES, now=st.integers(0, 60))
def test_results_are_bitwise_independent_of_later_events_and_other_rows(seed, size, keys, within, last, now):
    events, rows = generate_events(seed, size, keys)
    is_past = events.time < now
    is_early = (rows.cutoff <= now).to_numpy()
    expected = aggregate_with_timeline(events, rows, within, last)[is_early]
    changed = events.assign(value=events.value.where(is_past, 1e30), key=events.key.where(is_past, 0))
    for other in (events[is_past], changed):
        np.testing.assert_array_equal(aggregate_with_timeline(other, rows[is_early], within, last), expected)
    for row, expected_row in enumerate(expected[:3]):
        np.testing.assert_array_equal(
            aggregate_with_timeline(events, rows[is_early][row : row + 1], within, last)[0], expected_row
        )


def test_span_includes_only_strictly_earlier_events():
    timeline, order = Timeline.of(np.zeros(3, int), np.array([6.0, 4.0, 5.0]))
    spans = timeline.before(np.zeros(2, int), np.array([5.0, np.nan]))
    assert spans.aggregate(np.array([100.0, 1.0, 10.0])[order], "sum").tolist() == [[1], [0]]
    assert spans.positions(2).tolist() == [[0, -1], [-1, -1]]


def test_earlier_outlier_and_large_offset_preserve_precision():
    values = np.array([1e39, np.inf, 1e12 + 1, 1e12 + 2, 1e12 + 3])
    timeline, _ = Timeline.of(np.zeros(5, int), 1.7e9 + np.arange(5.0))
    spans = timeline.before(np.zeros(1, int), np.array([2e9]), last=4)
    np.testing.assert_allclose(spans.aggregate(values, "count", "deviation", "trend"), [[3, 1, 1]])


def test_unknown_aggregate_raises_value_error():
    timeline, _ = Timeline.of(np.zeros(1, int), np.zeros(1))
    with pytest.raises(ValueError, match="average"):
        timeline.before(np.zeros(1, int), np.ones(1)).aggregate(np.ones(1), "average")
