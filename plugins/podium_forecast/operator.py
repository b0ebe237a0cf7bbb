"""The operator that exposes the step's columns as features."""

from collections.abc import Iterator
from typing import override

import numpy as np

from podium.examples import Examples
from podium.expressions import Column, Expr, Vocabulary, sin
from podium.features import Feature, FeatureSet, Operator, Proposal, Trying
from podium.formulas import DAY, extract_calendar_parts
from podium.settings import SettingTypes
from podium_forecast.data.series_store import SERIES
from podium_forecast.examples import ForecastExamples
from podium_forecast.features.columns import LEAD, TARGET, TIME, format_column_name

PHASE = format_column_name("calendar", "phase")
PLACE_AND_TIME = "place_and_time"
"""The tag of features that identify an example's series and time. Each family is also a tag."""


class ForecastFeatures(Operator):
    """Proposes the columns of `ForecastStep`, and calendar features that the graph computes."""

    setting_types: SettingTypes = {}

    @override
    def applies(self, examples: Examples) -> bool:
        return isinstance(examples, ForecastExamples)

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        assert isinstance(known.examples, ForecastExamples)
        return Proposal(list(iterate_features(known.examples)))


def iterate_features(examples: ForecastExamples) -> Iterator[Feature]:
    """Yield the features of `examples`: identifiers, calendar features and then each family's columns."""
    config = examples.config
    columns = examples.columns

    def encode_column(name: str) -> Expr:
        return Vocabulary(Column(name), columns[name])

    identifiers = {"lead": Column(LEAD), "series": encode_column(SERIES), "target": encode_column(TARGET)}
    for name, source in identifiers.items():
        if name == "lead" or len(np.unique(columns[f"${name}"])) > 1:
            yield Feature(name, source, frozenset({PLACE_AND_TIME, name}))
    if "calendar" in config.families:
        for name, source in _build_calendar_expressions(examples).items():
            yield Feature(name, source, frozenset({PLACE_AND_TIME, "calendar"}))
    unused = () if _has_repeated_phases(examples) else (PHASE,)
    for family in ("attributes", *config.families):
        prefix = format_column_name(family, "")
        tags = frozenset({family, PLACE_AND_TIME} if family in ("attributes", "calendar") else {family})
        for column in (column for column in columns if column.startswith(prefix) and column not in unused):
            source = encode_column(column) if column.startswith(f"{prefix}code(") else Column(column)
            yield Feature(column.removeprefix(prefix), source, tags)
    if "covariates" in config.families:
        for name in (covariate.name for covariate in config.covariates if not covariate.is_numeric):
            yield Feature(f"at_time({name})", encode_column(name), frozenset({"covariates"}))


def _build_calendar_expressions(examples: ForecastExamples) -> dict[str, Expr]:
    """Return only periods that repeat within training: trees would use any other to memorize dates."""
    config = examples.config
    parts = extract_calendar_parts(Column(TIME))
    day_count = np.ptp(examples.columns[TIME]) / DAY
    step_days = config.grid.size / DAY
    expressions: dict[str, Expr] = {}
    if config.season > 2 and _has_repeated_phases(examples):
        expressions |= _encode_cyclically("phase", Column(PHASE) / config.season)
    if config.grid.unit != "second":
        return expressions
    if step_days < 1 and config.long_season:
        expressions["weekday"] = parts["weekday"]
    if 1 <= step_days < 7 and day_count > 180:
        expressions["day_of_month"] = parts["day"]
    if day_count > 540:
        expressions |= _encode_cyclically("year", parts["day_of_year"] / 365.25)
    return expressions


def _has_repeated_phases(examples: ForecastExamples) -> bool:
    return bool(np.ptp(examples.step) >= examples.config.season)


def _encode_cyclically(name: str, cycle_fraction: Expr) -> dict[str, Expr]:
    """Return a rounded sine and cosine. Libraries disagree on a sine's sign near 0, where trees split."""
    offsets = {f"{name}_sine": 0, f"{name}_cosine": 0.25}
    return {
        wave: (sin((cycle_fraction + offset) * (2 * np.pi)) * 1000 + 0.3) // 1
        for wave, offset in offsets.items()
    }
