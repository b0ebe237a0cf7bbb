"""The report sections of a forecast."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.examples import Examples
from podium.results import Section
from podium_forecast.data.config import ForecastConfig
from podium_forecast.data.series_store import SEPARATOR, SERIES
from podium_forecast.features.columns import LEAD, TARGET, TIME

MAX_POINTS = 400
MAX_PLOTS = 4


def build_config_section(config: ForecastConfig, has_partial_updates: bool) -> Section:
    """Tabulate the inferred `config`. `has_partial_updates` says that training masks what the test lacks."""
    zone = config.grid.clock.zone
    seasons = [str(length) for length in (config.season, config.long_season) if length > 1]
    lookback_note = ", with the test's gaps" if has_partial_updates else ""
    covariates = [column.name for column in config.covariates]
    covariates += [name for table in config.known_tables for name in table.covariate_names]
    findings = {
        "Step": f"{config.grid} in {zone}" if zone else config.grid,
        "Seasons, in steps": ", ".join(seasons) or "none",
        "Horizon, in steps": config.horizon,
        "Lookback, in steps": f"{config.lookback}{lookback_note}",
        "Box-Cox power": ", ".join(f"{box_cox.power:g}" for box_cox in config.target_transforms),
        "Baseline forecast": config.baseline.replace("_", " "),
        "Covariates known in advance": ", ".join(covariates) or "none",
    }
    table = pd.DataFrame({"Finding": list(findings), "Value": map(str, findings.values())})
    return Section("The series", table=table)


def build_error_sections(
    examples: Examples, config: ForecastConfig, rows: Array, prediction: Array, starts: Array, steps: Array
) -> list[Section]:
    """Chart the metric by horizon and by origin.

    Args:
        examples: The forecast's examples.
        config: Their configuration.
        rows: [N] The indices of the validated examples.
        prediction: [N, 1] Their scaled predictions.
        starts: [N] The first steps of their horizons.
        steps: [N] The steps that they forecast.
    """

    def compute_group_scores(keys: Array, key_name: str) -> pd.DataFrame:
        distinct, ranks = np.unique(keys, return_inverse=True)
        bin_width = len(distinct) // MAX_POINTS + 1
        bins = distinct[ranks // bin_width * bin_width]
        groups = pd.Series(bins).groupby(bins).indices
        scores = [examples.judge(rows[indices])(prediction[indices]) for indices in groups.values()]
        return pd.DataFrame({key_name: list(groups), examples.metric.name: scores})

    by_lead = compute_group_scores(steps - starts + 1, "steps ahead")
    by_origin = compute_group_scores(config.grid.to_times(starts), "origin")
    by_origin["origin"] = config.to_dates(by_origin["origin"])
    scores = by_origin[examples.metric.name]
    worst = scores.min() if examples.metric.greater_is_better else scores.max()
    summary = f"Mean {scores.mean():.4g}, standard deviation {scores.std(ddof=0):.2g}, worst {worst:.4g}."
    return [
        Section("Error by horizon", table=by_lead, chart="line"),
        Section("Error by origin", summary, by_origin, "line"),
    ]


def build_backtest_sections(
    examples: Examples, config: ForecastConfig, rows: Array, prediction: Array, series_names: Array
) -> list[Section]:
    """Plot each target of the series with the most validated examples, each step at its shortest lead.

    Args:
        examples: The forecast's examples.
        config: Their configuration.
        rows: [N] The indices of the validated examples.
        prediction: [N, 1] Their scaled predictions.
        series_names: [series] The names of all series.
    """
    table = pd.DataFrame({name: examples.columns[name][rows] for name in (SERIES, TARGET, TIME, LEAD)})
    table = table.assign(actual=examples.truth[rows], forecast=examples.restored(rows, prediction[:, 0]))
    series = int(table[SERIES].mode().iloc[-1])
    table = table[table[SERIES] == series].sort_values([TIME, LEAD]).drop_duplicates([TARGET, TIME])
    series_name = series_names[series].replace(SEPARATOR, " ").strip()
    suffix = f" for {series_name}" if series_name else ""
    sections = []
    for target_index, group in list(table.groupby(TARGET))[:MAX_PLOTS]:
        points = group.assign(time=config.to_dates(group[TIME]))[["time", "actual", "forecast"]]
        title = f"Backtest of {config.targets[int(target_index)].name}{suffix}"
        sections.append(Section(title, table=points.tail(MAX_POINTS).reset_index(drop=True), chart="line"))
    return sections
