"""Fits exponential smoothing and the Theta method to many short histories, in numba.

statsforecast takes tens of milliseconds for each fit, and a run needs one for every training origin.
`bench/speed/forecast_smoothing.py` compares the two.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numba import njit

from podium.arrays import Array

DAMPING_FACTORS = (0.85, 0.98, 1.0)
"""A state has one trend for each factor, so that the mean of several states is a state."""
LEVEL = 0
FIRST_TREND = 1
FIRST_PHASE = FIRST_TREND + len(DAMPING_FACTORS)
SEASONALITY_Z_SCORE = 1.645
INITIAL_STEP_COUNT = 10

_TRENDS = ((0.0, 2, 0), (0.1, 0, 0), (0.3, 0, 0), (0.01, 1, 0), (0.06, 1, 0), (0.2, 1, 0))
"""The trend's rate as a fraction of the level's, the index of its damping factor, and its drift. At rate 0,
the trend stays at the drift times the slope of the whole history."""
_DRIFTS = ((0.0, 2, 0.5), (0.0, 2, 1))
_SEASON_RATES = (0.0, 0.15, 0.4)
"""Fractions of the error that the level leaves."""
ERROR_SCALE_RATE = 0.1
MIN_SEASON_FACTOR = 0.1


class EtsOptions(NamedTuple):
    """The candidate models of exponential smoothing, and the way to fit and weight them.

    Attributes:
        grid: [6, candidates] alpha, beta, gamma, phi, the index of phi in `DAMPING_FACTORS`, and the drift.
        is_robust: Whether the likelihood is Laplace's rather than the normal one, and the states are updated
            with errors that are clipped at `max_error`.
        max_error: A multiple of the recent mean absolute error.
        discount: The factor by which an error's weight in the likelihood falls with each later step.
        temperature: Divides the information criteria. Above 1, the weights are more even than Akaike's.
        season_shrinkage: The multiple of its sampling variance by which the initial season is shrunk.
        phase_cost: The number of parameters that each phase of the season counts as.
    """

    grid: Array
    is_robust: bool = False
    max_error: float = 0.0
    discount: float = 1.0
    temperature: float = 1.0
    season_shrinkage: float = 0.0
    phase_cost: float = 1.0


def _build_grid(level_rates: Sequence[float], trends: Sequence[tuple[float, int, float]]) -> Array:
    candidates = [
        (alpha, alpha * beta, (1 - alpha) * gamma, DAMPING_FACTORS[index], index, drift)
        for gamma, (beta, index, drift), alpha in product(_SEASON_RATES, trends, level_rates)
    ]
    return np.array(candidates).T.copy()


ETS_OPTIONS = {
    "least_squares": EtsOptions(_build_grid((0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95), _TRENDS)),
    "robust": EtsOptions(
        _build_grid((0.02, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9), _TRENDS + _DRIFTS),
        is_robust=True,
        max_error=2.5,
        discount=0.99,
        temperature=2.0,
        season_shrinkage=1.5,
        phase_cost=0.5,
    ),
}
"""By `ForecastConfig.ets_fit`."""
THETA_RATES = np.linspace(0.1, 1, 19)


@njit(cache=True, nogil=True)
def fit_states(histories: Array, season: int, ets_options: EtsOptions, theta_rates: Array) -> Array:
    """Fit both methods to each history.

    Args:
        histories: [N, steps] Values, with NaN for gaps.
        season: The season's length in steps.
        ets_options: A value of `ETS_OPTIONS`.
        theta_rates: `THETA_RATES`.

    Returns:
        [2, N, FIRST_PHASE + season] The states of exponential smoothing and of Theta after the last step.
        Phase 0 is the next step's. A history without observations has a NaN level.
    """
    states = np.zeros((2, len(histories), FIRST_PHASE + season))
    for index in range(len(histories)):
        values = _fill_gaps(histories[index], season)
        if len(values) < 3:
            states[0, index, LEVEL] = states[1, index, LEVEL] = values[-1] if len(values) else np.nan
            continue
        profile = _decompose(values, season)
        _fit_ets(values, profile, ets_options, states[0, index])
        _fit_theta(values, profile * _is_seasonal(values, season), theta_rates, states[1, index])
    return states


@njit(cache=True)
def _fill_gaps(history: Array, season: int) -> Array:
    """Return `history` from its first observation on. A gap repeats the previous cycle, or else step."""
    first = 0
    while first < len(history) and np.isnan(history[first]):
        first += 1
    values = history[first:].copy()
    for step in range(len(values)):
        if np.isnan(values[step]):
            values[step] = values[step - season if step >= season else step - 1]
    return values


@njit(cache=True)
def _decompose(values: Array, season: int) -> Array:
    """Return the [season] mean differences from a centered moving average, or zeros for under two cycles."""
    profile = np.zeros(season)
    if season == 1 or len(values) < 2 * season:
        return profile
    counts = np.zeros(season)
    radius = season // 2
    total = values[: 2 * radius].sum()
    for step in range(radius, len(values) - radius):
        total += values[step + radius]
        edges = (values[step - radius] + values[step + radius]) / 2 if season % 2 == 0 else 0.0
        profile[step % season] += values[step] - (total - edges) / season
        counts[step % season] += 1
        total -= values[step - radius]
    profile /= counts
    return profile - profile.sum() / season


@njit(cache=True)
def _is_seasonal(values: Array, season: int) -> bool:
    """Return whether the autocorrelation at lag `season` is significant, by Bartlett's formula."""
    centered = values - values.sum() / len(values)
    covariances = np.zeros(season + 1)
    for lag in range(season + 1):
        for step in range(lag, len(values)):
            covariances[lag] += centered[step] * centered[step - lag]
    variance = covariances[0] ** 2
    for lag in range(1, season):
        variance += 2 * covariances[lag] ** 2
    return covariances[season] ** 2 * len(values) > SEASONALITY_Z_SCORE**2 * variance


@njit(cache=True)
def _fit_line(values: Array, profile: Array, count: int) -> tuple[float, float]:
    """Return the mean and the slope of the first `count` of `values`, without the seasonal `profile`."""
    mean = covariance = 0.0
    for step in range(count):
        value = values[step] - profile[step % len(profile)]
        mean += value / count
        covariance += value * (step - (count - 1) / 2)
    return mean, 12 * covariance / (count * (count * count - 1.0))


@njit(cache=True)
def _fit_theta(values: Array, profile: Array, rates: Array, state: Array) -> None:
    """Write to `state` simple exponential smoothing with a drift of half the regression slope."""
    count, season = len(values), len(profile)
    # Errors are linear in the initial level, whose effect decays, so least squares gives it directly.
    level = np.full(len(rates), values[0] - profile[0])
    decay = np.ones(len(rates))
    squares, products, norms = np.zeros(len(rates)), np.zeros(len(rates)), np.zeros(len(rates))
    for step in range(count):
        value = values[step] - profile[step % season]
        for index in range(len(rates)):
            error = value - level[index]
            squares[index] += error * error
            products[index] += error * decay[index]
            norms[index] += decay[index] * decay[index]
            level[index] += rates[index] * error
            decay[index] *= 1 - rates[index]
    best = (squares - products * products / norms).argmin()
    drift = _fit_line(values, profile, count)[1] / 2
    level_lag = (1 - decay[best]) / rates[best] - 1
    state[LEVEL] = level[best] + decay[best] * products[best] / norms[best] + drift * level_lag
    state[FIRST_PHASE - 1] = drift
    for phase in range(season):
        state[FIRST_PHASE + phase] = profile[(count + phase) % season]


@njit(cache=True)
def _measure_steps(values: Array, profile: Array) -> tuple[float, float]:
    """Return the mean absolute value and the variance of the differences of `values` without `profile`."""
    count = len(values) - 1
    mean = magnitude = square = 0.0
    for step in range(count):
        change = values[step + 1] - values[step]
        change -= profile[(step + 1) % len(profile)] - profile[step % len(profile)]
        mean += change / count
        magnitude += abs(change) / count
        square += change * change / count
    return magnitude, square - mean * mean


@njit(cache=True)
def _shrink_profile(values: Array, profile: Array, shrinkage: float) -> Array:
    """Return `profile` times a James-Stein factor, which is near 1 if the season is large for its noise."""
    variance = (profile * profile).sum() / len(profile)
    if not (variance and shrinkage):
        return profile
    sampling_variance = _measure_steps(values, profile)[1] / 2 / (len(values) / len(profile) - 1)
    return profile * max(1 - shrinkage * sampling_variance / variance, MIN_SEASON_FACTOR)


@njit(cache=True)
def _fit_ets(values: Array, profile: Array, options: EtsOptions, state: Array) -> None:
    """Write to `state` the mean of the additive Holt-Winters models in `options`, with Akaike weights."""
    count, season = len(values), len(profile)
    grid, is_robust, discount = options.grid, options.is_robust, options.discount
    alpha, beta, gamma, phi, drift = grid[0], grid[1], grid[2], grid[3], grid[5]
    profile = _shrink_profile(values, profile, options.season_shrinkage)
    overall_slope = _fit_line(values, profile, count)[1]
    initial_limit = options.max_error * _measure_steps(values, profile)[0] if is_robust else np.inf
    limit_rate = ERROR_SCALE_RATE * options.max_error
    effective_count = count if discount == 1 else (1 - discount**count) / (1 - discount)
    seasonal_count = len(alpha) if profile.any() else 0
    # The candidates without a season come last, and use the rates whose gamma is 0.
    plain_count = len(alpha) // len(_SEASON_RATES)
    level, trend = np.zeros(seasonal_count + plain_count), np.zeros(seasonal_count + plain_count)
    phases = np.zeros((season, len(level)))
    criteria, limits = np.zeros(len(level)), np.zeros(len(level))
    initial_count = min(max(INITIAL_STEP_COUNT, season), count)
    for offset, size, initial in ((0, seasonal_count, profile), (seasonal_count, plain_count, profile * 0)):
        mean, slope = _fit_line(values, initial, initial_count)
        levels, trends, losses = level[offset:], trend[offset:], criteria[offset:]
        for index in range(size):
            trends[index] = slope if beta[index] else drift[index] * overall_slope
            levels[index] = mean - trends[index] * (initial_count + 1) / 2
            limits[index] = initial_limit
            for phase in range(season):
                phases[phase, offset + index] = initial[phase]
        for step in range(count):
            value, seasonal = values[step], phases[step % season, offset:]
            for index in range(size):
                damped = phi[index] * trends[index]
                error = value - levels[index] - damped - seasonal[index]
                losses[index] = discount * losses[index] + (abs(error) if is_robust else error * error)
                limit = limits[index]
                limits[index] = (1 - ERROR_SCALE_RATE) * limit + limit_rate * abs(error)
                error = min(max(error, -limit), limit)
                levels[index] += damped + alpha[index] * error
                trends[index] = damped + beta[index] * error
                seasonal[index] += gamma[index] * error
        season_cost = options.phase_cost * season if offset < seasonal_count else 0.0
        for index in range(size):
            parameter_count = 3 * (beta[index] > 0) + (drift[index] > 0) + season_cost
            deviance = (2 if is_robust else 1) * effective_count * np.log(losses[index] + 1e-300)
            losses[index] = deviance + 2 * parameter_count
    weights = np.exp((criteria.min() - criteria) / (2 * options.temperature))
    weights /= weights.sum()
    for index in range(len(weights)):
        grid_index = index if index < seasonal_count else index - seasonal_count
        state[LEVEL] += weights[index] * level[index]
        state[FIRST_TREND + int(grid[4, grid_index])] += weights[index] * trend[index]
        for phase in range(season):
            state[FIRST_PHASE + phase] += weights[index] * phases[(count + phase) % season, index]


def forecast_states(states: Array, indices: Array, leads: Array) -> Array:
    """Return [2, rows] forecasts from `states`, for [rows] history `indices` and `leads` from 0."""
    forecasts = (
        states[:, indices, LEVEL] + states[:, indices, FIRST_PHASE + leads % (states.shape[-1] - FIRST_PHASE)]
    )
    for index, phi in enumerate(DAMPING_FACTORS):
        step_count = leads + 1 if phi == 1 else phi * (1 - phi ** (leads + 1)) / (1 - phi)
        forecasts += states[:, indices, FIRST_TREND + index] * step_count
    return forecasts
