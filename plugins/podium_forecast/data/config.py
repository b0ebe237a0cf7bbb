"""The configuration that a run infers from a task's series before training. The bundle stores it as JSON."""

from typing import Annotated, Literal

import numpy as np
import pandas as pd

from podium.arrays import Array, RowsView
from podium.formulas import DAY
from podium.schema import ColumnType
from podium.state import StoredModel, stored_as
from podium_forecast.data.box_cox import BoxCox
from podium_forecast.data.holidays import YEAR_LAG, WorkCalendar
from podium_forecast.data.keys import KeyMatching
from podium_forecast.data.known_tables import KnownTable
from podium_forecast.data.nan_statistics import replace_infinities
from podium_forecast.data.time_grid import TimeGrid
from podium_forecast.task import Family

Baseline = Literal[
    "level", "profile", "profile_half_way", "profile_at_level", "profile_at_latest", "last_year", "smoothing"
]

PROFILE_CYCLES = 28
"""The number of seasonal cycles in a profile."""
RECENT_CYCLES = 7
"""The number of seasonal cycles in a recent profile."""
_COMPASS_POINTS = "N NNE NE ENE E ESE SE SSE S SSW SW WSW W WNW NW NNW"
COMPASS_DEGREES = {name: 22.5 * index for index, name in enumerate(_COMPASS_POINTS.split())}
WIND_COMPONENTS = ["wind_from_east", "wind_from_north"]


class ForecastConfig(StoredModel):
    """Column roles, the time grid and feature settings. Lengths are in steps.

    Attributes:
        keys: The columns that identify a series.
        key_matching: The differences in spelling that keys ignore.
        time: The time column.
        origin: The request's column of forecast origins, if it has one.
        targets: The columns to forecast.
        past_covariates: Numeric columns that are observed with the targets, and not known in advance.
        covariates: Columns that are known in advance.
        wind: The covariates that hold wind direction and speed.
        covariate_offsets: Subtracted from `numeric_covariates`, so that float32 keeps their variation.
        known_tables: The dated side tables that supply further covariates.
        grid: The mapping from times to steps.
        season: The length of a cycle; 1 for none.
        long_season: A multiple of `season`, such as a week of hours; 0 for none.
        lookback: The length of the history that features read, a multiple of `season`.
        context_length: The part of `lookback` that the context has; 0 if no model reads it.
        horizon: The largest lead, counting from 1.
        workdays: The holidays and weekends.
        transforms: One for each target, then one for each past covariate.
        default_levels: Each target's transformed level for a series without observations.
        baseline: The simple forecast that models predict the difference from.
        families: The feature families to compute.
        lags: The offsets before the origin that become features.
        anomalous_cycles: The cycles (`step // season`) that are masked in later origins' history.
        min_flat_run: The number of nearly equal latest observations that masks earlier ones; 0 for never.
        min_launch_run: The number of initial zeros that count as the time before a launch; 0 for never.
        groups: The categorical attributes whose series are pooled. The baseline "last_year" uses the first.
        min_relative_scale: A series whose spread is below this fraction of its level counts as constant.
        ets_fit: The way to fit exponential smoothing. A run uses "robust".
    """

    keys: Annotated[list[ColumnType], stored_as("keys")]
    key_matching: Annotated[KeyMatching, stored_as("key_matching")] = "exact"
    time: Annotated[ColumnType, stored_as("time")]
    origin: Annotated[ColumnType | None, stored_as("origin")]
    targets: Annotated[list[ColumnType], stored_as("targets")]
    past_covariates: Annotated[list[ColumnType], stored_as("others")]
    covariates: Annotated[list[ColumnType], stored_as("covariates")]
    wind: Annotated[tuple[str, str | None] | None, stored_as("wind")]
    covariate_offsets: Annotated[list[float], stored_as("driver_offsets")] = []
    known_tables: Annotated[list[KnownTable], stored_as("known_tables")] = []

    grid: Annotated[TimeGrid, stored_as("grid")]
    season: Annotated[int, stored_as("season")] = 1
    long_season: Annotated[int, stored_as("long_season")] = 0
    lookback: Annotated[int, stored_as("lookback")] = 1
    context_length: Annotated[int, stored_as("context_length")] = 0
    horizon: Annotated[int, stored_as("horizon")] = 1
    workdays: Annotated[WorkCalendar, stored_as("workdays")] = WorkCalendar()

    transforms: Annotated[list[BoxCox], stored_as("transforms")]
    default_levels: Annotated[list[float], stored_as("typical")]
    baseline: Annotated[Baseline, stored_as("centre")] = "level"
    families: Annotated[list[Family], stored_as("families")]
    lags: Annotated[list[int], stored_as("lags")]
    anomalous_cycles: Annotated[list[int], stored_as("abnormal")] = []
    min_flat_run: Annotated[int, stored_as("min_flat_run")] = 0
    min_launch_run: Annotated[int, stored_as("min_launch_run")] = 0
    groups: Annotated[list[str], stored_as("groups")] = []
    min_relative_scale: Annotated[float, stored_as("min_relative_scale")] = 1e-9
    ets_fit: Annotated[Literal["least_squares", "robust"], stored_as("ets_fit")] = "least_squares"

    @property
    def request_columns(self) -> list[ColumnType]:
        """The columns of a request."""
        return [*self.keys, *filter(None, [self.origin]), self.time, *self.covariates]

    @property
    def observation_columns(self) -> list[ColumnType]:
        """The columns of `train` and `updates`."""
        return [*self.keys, self.time, *self.targets, *self.past_covariates, *self.covariates]

    @property
    def target_transforms(self) -> list[BoxCox]:
        """The transform of each target."""
        return self.transforms[: len(self.targets)]

    @property
    def has_dates(self) -> bool:
        """Whether the times are dates rather than numbers."""
        return self.grid.unit != "number"

    @property
    def numeric_covariates(self) -> list[str]:
        """The names of the numeric covariates, with the wind's components in place of its direction."""
        direction = self.wind and self.wind[0]
        names = [column.name for column in self.covariates if column.is_numeric and column.name != direction]
        return [*names, *WIND_COMPONENTS] if self.wind else names

    @property
    def sequence_covariates(self) -> list[str]:
        """The names of the covariates of `known_tables`, followed by `numeric_covariates`."""
        return [
            name for table in self.known_tables for name in table.covariate_names
        ] + self.numeric_covariates

    @property
    def steps_per_year(self) -> int:
        """The steps in 52 weeks for a daily or weekly grid, and otherwise 0."""
        is_supported = self.grid.unit == "second" and self.grid.size in (DAY, 7 * DAY)
        return int(YEAR_LAG * DAY // self.grid.size) if is_supported else 0

    def compute_covariate_values(self, rows: RowsView) -> Array:
        """Return the `numeric_covariates` of N `rows` as [covariates, N], minus their offsets."""
        if self.wind:
            direction_name, speed_name = self.wind
            direction = rows[direction_name]
            speed = rows[speed_name] if speed_name else 1.0
            if direction.dtype == object:
                direction = np.array([COMPASS_DEGREES.get(point.upper(), np.nan) for point in direction])
            # Instruments write a sentinel such as 999 for a wind with no direction.
            angle = np.radians(np.where(abs(direction) <= 360, direction, np.nan))
            components = speed * np.sin(angle), speed * np.cos(angle)
            rows = dict(rows) | dict(zip(WIND_COMPONENTS, components, strict=True))
        names = self.numeric_covariates
        values = np.array([rows[name] for name in names], np.float64)
        values = replace_infinities(values.reshape(len(names), len(rows[self.time.name])))
        return values - np.array(self.covariate_offsets)[:, None] if self.covariate_offsets else values

    def to_dates(self, times: Array) -> Array:
        """Convert [N] local `times` to `datetime64`, or return them unchanged on a grid without dates."""
        times = np.asarray(times)
        return pd.to_datetime(times, unit="s").to_numpy() if self.has_dates else times
