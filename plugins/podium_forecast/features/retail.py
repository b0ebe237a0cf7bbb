"""The feature families for demand: intermittency, promotions, groups of series and the previous year."""

import numpy as np

from podium.arrays import Array
from podium_forecast.data.config import PROFILE_CYCLES
from podium_forecast.data.nan_statistics import fill_nan, nanmean, nanmedian
from podium_forecast.features.history_window import HistoryWindow, NamedColumns
from podium_forecast.features.last_year import divide_means

MAX_PROMOTION_COVARIATES = 8
MAX_CONTEXT = 200
"""The number of latest steps that a series' demand and its response to covariates are estimated from."""
HALF_LIVES = (4, 14, 50)
RIDGE = 8.0
"""The penalty on a standardized covariate's coefficient, as a number of observations."""
PRIOR_COUNT = 3
MAX_Z_SCORE = 4.0


def compute_intermittency_features(window: HistoryWindow) -> NamedColumns:
    """Yield the frequency and size of non-zero demand, and the time since its first and last occurrence."""
    history = window.history[..., -MAX_CONTEXT:]
    zeros = np.array([box_cox.transform(np.zeros(1)) for box_cox in window.config.target_transforms])
    has_demand = (history != zeros[..., None]) + 0 * history
    ages = np.arange(history.shape[-1])[::-1]
    for half_life in HALF_LIVES:
        weight = 0.5 ** (ages / half_life) + 0 * history
        # Teunter, Syntetos and Babai's method smooths the probability and the size of demand separately.
        probability = divide_means(weight * has_demand, weight)
        size = divide_means(weight * has_demand * history, weight * has_demand)
        forecast = probability * fill_nan(size, 0) + (1 - probability) * zeros
        yield f"demand_probability_{half_life}", window.expand_to_rows(probability)
        yield f"demand_rate_{half_life}", window.normalize(window.expand_to_rows(forecast))
    yield "demand_size", window.normalize(window.expand_to_rows(size))
    zero_run = np.where(has_demand == 1, ages, len(ages)).min(axis=-1)
    yield "steps_since_demand", window.expand_to_rows(zero_run)
    yield "missed_demands", window.expand_to_rows(zero_run * nanmean(has_demand))
    yield "steps_since_launch", window.expand_to_rows(np.where(has_demand == 1, ages, -1).max(axis=-1))


def compute_promotion_features(window: HistoryWindow) -> NamedColumns:
    """Yield each covariate relative to its usual level, and each series' own response to the covariates."""
    names = window.config.sequence_covariates[:MAX_PROMOTION_COVARIATES]
    if not names:
        return
    past = window.read_covariate_history(MAX_CONTEXT)[: len(names)]
    current = window.row_covariates[: len(names)]
    history = window.history[..., -past.shape[-1] :]
    mean = nanmean(past)
    spread = np.sqrt(nanmean((past - mean[..., None]) ** 2))
    spread = np.where(spread > 1e-9 * abs(mean), spread, np.inf)
    past_scores = fill_nan((past - mean[..., None]) / spread[..., None], 0)
    scores = fill_nan((current - window.expand_to_rows(mean)) / window.expand_to_rows(spread), 0)
    scores = scores.clip(-MAX_Z_SCORE, MAX_Z_SCORE)
    references = {"usual": nanmedian(past), "highest": np.fmax.reduce(past, axis=-1)}
    for label, by_origin in references.items():
        reference = window.expand_to_rows(by_origin)
        # The symmetric form is defined where the usual level is 0, as for a promotion.
        relative = (current - reference) / (abs(current) + abs(reference) + 1e-300)
        yield from ((f"relative_to_{label}({x})", values) for x, values in zip(names, relative, strict=True))
    yield from ((f"standard_score({x})", values) for x, values in zip(names, scores, strict=True))

    level = nanmean(history)
    deviations = history - level[..., None]
    coefficients = _fit_ridge(past_scores, deviations)
    effect = np.einsum("trc,cr->tr", window.expand_to_rows(coefficients), scores)
    residuals = deviations - np.einsum("toc,cos->tos", coefficients, past_scores)
    yield "covariate_effect", effect / window.row_scale
    yield "covariate_regression", window.normalize(window.expand_to_rows(level) + effect)
    for steps in (7, PROFILE_CYCLES, 2 * PROFILE_CYCLES):
        adjusted = window.expand_to_rows(level + nanmean(residuals[..., -steps:]))
        yield f"covariate_regression_{steps}", window.normalize(adjusted + effect)
    for name, past_score, score in zip(names, past_scores, scores, strict=True):
        is_high = past_score > 0
        # Shrinking towards 0 keeps a single earlier promotion from setting the effect.
        low, high = (
            np.nansum(deviations * mask, axis=-1)
            / ((np.isfinite(deviations) & mask).sum(axis=-1) + PRIOR_COUNT)
            for mask in (~is_high, is_high)
        )
        similar = np.where(score > 0, window.expand_to_rows(high), window.expand_to_rows(low))
        yield f"effect_of_similar({name})", similar / window.row_scale


def _fit_ridge(scores: Array, deviations: Array) -> Array:
    """Regress [targets, origins, steps] `deviations` on [covariates, origins, steps] `scores` by origin.

    Returns:
        [targets, origins, covariates] Coefficients.
    """
    terms = scores.swapaxes(0, 1) * np.isfinite(deviations)[:, :, None]
    gram = terms @ terms.swapaxes(-1, -2) + RIDGE * np.eye(len(scores))
    return np.linalg.solve(gram, terms @ fill_nan(deviations, 0)[..., None])[..., 0]


def compute_group_features(window: HistoryWindow) -> NamedColumns:
    """Yield the series' level times the recent trend, and the seasonal index, of each of its groups."""
    season = window.config.season
    length = min(PROFILE_CYCLES * season, MAX_CONTEXT // season * season) or season
    for name in window.config.groups:
        history = window.read_history(*window.select_group(name), length)
        mean = nanmean(history)[..., None]
        relative = history / np.where(mean > 0, mean, np.nan)
        yield f"group_trend({name})", window.expand_to_rows(nanmean(relative[..., -14:]))
        if history.shape[-1] >= 4 * season > 4:
            index = window.select_row_phase(nanmean(window.reshape_by_phase(relative)))
            yield f"group_season({name})", window.normalize(window.expand_to_rows(window.level) * index)


def compute_last_year_features(window: HistoryWindow) -> NamedColumns:
    """Yield the comparable step of the previous year, for the series and for its groups."""
    if not window.config.steps_per_year:
        return
    own = window.own_year
    yield "last_year", window.normalize(own.year_ago)
    yield "yearly_growth", window.expand_to_rows(own.growth)
    yield "last_year_with_growth", window.normalize(own.year_ago * window.expand_to_rows(own.growth))
    for name in window.config.groups:
        yield f"last_year({name})", window.normalize(window.forecast_from_group(name))
