"""The contests' submission files."""

from types import SimpleNamespace

import pandas as pd
import pytest

from podium.registry import get_installed_registry
from podium_forecast.task import ForecastTask


def format_submission(name, rows, answers, **keys):
    task = ForecastTask(kind="forecast", train=rows, test=rows, time="time", target=list(answers), **keys)
    submission_format = get_installed_registry().get("formats", name)
    layout = submission_format.layout(SimpleNamespace(task=task), rows)
    return submission_format.shape(pd.DataFrame(answers), rows, layout).to_csv(index=False).splitlines()


@pytest.mark.parametrize("origin", ["origin", None])
def test_fresh_air_counts_hours_from_the_origin(origin):
    rows = pd.DataFrame(
        {"station": "dongsi_aq", "origin": "2018-05-01", "time": ["2018-05-01 00:00", "2018-05-02 23:00"]}
    )
    lines = format_submission(
        "fresh_air", rows, {"PM2.5": [1, 2], "PM10": [3, 4], "O3": [5, 6]}, series="station", origin=origin
    )
    assert lines == ["test_id,PM2.5,PM10,O3", "dongsi_aq#0,1,3,5", "dongsi_aq#47,2,4,6"]


def test_tollgate_writes_time_windows_for_volume_and_travel_time():
    rows = pd.DataFrame(
        {"intersection_id": ["A"], "tollgate_id": 2, "direction": 0, "time": "2016-10-18 08:40"}
    )
    window = '"[2016-10-18 08:40:00,2016-10-18 09:00:00)"'
    assert format_submission("tollgate", rows, {"volume": [57.5]}, series=["tollgate_id", "direction"]) == [
        "tollgate_id,time_window,direction,volume",
        f"2,{window},0,57.5",
    ]
    assert format_submission(
        "tollgate", rows, {"avg_travel_time": [68.5]}, series=["intersection_id", "tollgate_id"]
    ) == [
        "intersection_id,tollgate_id,time_window,avg_travel_time",
        f"A,2,{window},68.5",
    ]


def test_keyed_format_aligns_rows_with_duplicate_indices():
    rows = pd.concat([pd.DataFrame({"shop": shop, "time": [1, 2]}) for shop in "ab"])
    lines = format_submission("forecast", rows, {"sales": [10, 20, 30, 40]}, series="shop")
    assert lines == ["shop,time,sales", "a,1,10", "a,2,20", "b,1,30", "b,2,40"]
