"""Submission formats: the default for a task without ids, and those of two KDD Cup contests."""

from typing import Any, override

import numpy as np
import pandas as pd

from podium.domains import Format
from podium.errors import InputError
from podium.examples import Examples
from podium.formulas import DAY
from podium.output_spec import QuantileOutput
from podium.parsing import to_seconds, to_text
from podium.schema import require_columns
from podium_forecast.task import ForecastTask

HOUR = 3600
TOLLGATE_WINDOW_SECONDS = 1200


class KeyedFormat(Format):
    """Writes each row's series keys, origin and time, followed by its forecasts."""

    @override
    def layout(self, examples: Examples, test: pd.DataFrame | None) -> dict[str, Any]:
        task = examples.task
        if not isinstance(task, ForecastTask):
            raise InputError(
                f'format {task.format!r} requires kind = "forecast", got {task.kind!r}. Remove it.'
            )
        origin = task.origin if task.test is not None else None
        date_format = task.date_formats.get(task.time)
        columns = list(task.target)
        if task.quantiles:
            columns += QuantileOutput(columns=task.target, levels=task.quantiles).quantile_columns
        return {
            "series": task.series,
            "origin": origin,
            "time": task.time,
            "style": date_format,
            "targets": columns,
        }

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        names = [*layout["series"], *filter(None, [layout["origin"]]), layout["time"]]
        forecasts = {name: answers[name].to_numpy() for name in layout["targets"]}
        return require_columns(rows, names)[names].assign(**forecasts)


class FreshAirFormat(KeyedFormat):
    """KDD Cup 2018: ids such as `dongsi_aq#0`, which count the hours from the origin."""

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        table = super().shape(answers, rows, layout)
        times = to_seconds(table[layout["time"]], layout["style"])
        # The contest's origins are midnights, so a task without `origin` uses the first day's.
        if layout["origin"]:
            origins = to_seconds(table[layout["origin"]], layout["style"])
        else:
            origins = times.min(initial=np.inf) // DAY * DAY
        station = to_text(table[layout["series"][-1]]) if layout["series"] else ""
        ids = station + np.array([f"#{hour:.0f}" for hour in (times - origins) // HOUR], object)
        return table[layout["targets"]].assign(test_id=ids)[["test_id", *layout["targets"]]]


class TollgateFormat(KeyedFormat):
    """KDD Cup 2017, for volume or travel time: half-open windows of 20 minutes."""

    @override
    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        table = super().shape(answers, rows, layout)
        seconds = to_seconds(table[layout["time"]], layout["style"])
        start, end = (
            pd.to_datetime(seconds + offset, unit="s").strftime("%Y-%m-%d %H:%M:%S")
            for offset in (0, TOLLGATE_WINDOW_SECONDS)
        )
        keys = sorted(layout["series"], key=lambda name: name == "direction") + layout["targets"]
        table = table[keys]
        window_index = len([name for name in layout["series"] if name != "direction"])
        table.insert(window_index, "time_window", "[" + start + "," + end + ")")
        return table
