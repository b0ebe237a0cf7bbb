"""The task keys of `kind = "forecast"`."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from podium.task import DomainTask, Names, Source

DECILES = [level / 10 for level in range(1, 10)]
"""The `quantiles` of a task that has the metric "wql" and names none."""

Family = Literal[
    "lags",
    "windows",
    "profiles",
    "long_season",
    "analogues",
    "calendar",
    "others",
    "space",
    "covariates",
    "intermittency",
    "promotions",
    "groups",
    "last_year",
    "smoothing",
]

SMOOTHING_METHODS = ("ets", "theta")
"""The models whose forecasts the family "smoothing" computes."""


class ForecastTask(DomainTask):
    """A forecasting task. docs/forecast.md describes each key in full.

    Attributes:
        time: The column of dates or numbers.
        series: The key columns of a series; empty for a single series.
        origin: The column of `test` with each row's forecast origin.
        updates: Later observations, shaped like `train`. No model is fitted on them.
        horizon: The number of steps to forecast, in place of `test`.
        frequency: The step length, such as "20min" or "month". None infers it.
        season: The season length in steps. None infers it.
        holidays: A country or subdivision code, such as "CN" or "US-CA".
        coordinates: The attributes that hold longitude and latitude.
        wind: The covariates that hold wind direction and speed.
        known_in_advance: The dated side tables that are read at each forecast's time, and the columns of
            `test` that are, even if they look like measurements. None infers the tables.
        totals: For each level of a hierarchy, the keys and attributes that its totals are grouped by.
        reconciliation: The method that makes the forecasts sum to their totals.
        features: The feature families to compute. None computes those that suit the data.
        lags: The offsets before the origin, in steps, that become features.
        lookback: The number of steps of history that features read.
        power: The targets' Box-Cox power. None selects it from the metric.
        denoise: Whether to down-weight anomalous cycles. None decides by a backtest.
        max_examples: The approximate maximum number of training examples.
        max_observations: The approximate maximum number of rows of `train` to use. The oldest are left out.
    """

    time: str
    series: Names = []
    origin: str | None = None
    updates: Source | None = None
    horizon: PositiveInt | None = None

    frequency: str | float | None = None
    season: PositiveInt | None = None
    holidays: str | None = None
    coordinates: tuple[str, str] | None = None
    wind: tuple[str, str] | None = None
    known_in_advance: Names | None = None
    totals: list[Names] = []
    reconciliation: Literal["mint", "bottom_up"] = "mint"

    features: list[Family] | None = None
    lags: list[PositiveInt] = [1, 2, 3]
    lookback: PositiveInt | None = None
    power: float | None = Field(None, ge=0, le=1)
    denoise: bool | None = None
    max_examples: int = Field(200_000, ge=100)
    max_observations: int = Field(20_000_000, ge=100)

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if not self.target:
            raise ValueError(f"`target` is {self.target!r}. Name the columns to forecast")
        if (self.test is None) == (self.horizon is None):
            raise ValueError(
                f"`test` is {'unset' if self.test is None else 'set'} and `horizon` is {self.horizon}. "
                "Give either `test`, the rows to forecast, or `horizon`, the number of steps"
            )
        if isinstance(self.metric, str) and self.metric.lower() == "wql" and not self.quantiles:
            self.quantiles = list(DECILES)
        for key in ("time_per", "group", "query", "text_pairs", "positive_label"):
            if (value := getattr(self, key)) not in (None, []):
                raise ValueError(f'`{key}` is {value!r}, but does not apply to kind = "forecast". Remove it')
        return self
