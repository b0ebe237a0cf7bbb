"""Bottom-up and minimum trace (MinT) reconciliation, which make forecasts sum to their totals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from podium.arrays import Array
from podium_forecast.data.nan_statistics import fill_nan
from podium_forecast.data.series_store import IS_TOTAL, SeriesStore
from podium_forecast.data.totals import IS_REQUESTED

PRIOR_ERROR_COUNT = 10
"""The weight of the naive error in a series' variance, as a number of backtest errors."""
MAX_ERROR_STEPS = 64
MIN_SHRINKAGE = 0.1
MIN_RELATIVE_VARIANCE = 1e-12


@dataclass(frozen=True)
class Hierarchy:
    """The series that are reconciled. A node is an index in `series`.

    Attributes:
        series: [nodes] Series indices: the members, and then the totals.
        summation: [totals, members] A matrix of ones and zeros.
    """

    series: Array
    summation: sparse.csr_array

    @classmethod
    def from_store(cls, store: SeriesStore) -> Self:
        """Return the requested series of `store`, and its totals."""
        members, totals = (np.flatnonzero(store.attributes[name]) for name in (IS_REQUESTED, IS_TOTAL))
        rows = np.concatenate([parents[members] - totals[0] for parents in store.list_parents()])
        cells = rows, np.arange(len(rows)) % len(members)
        summation = sparse.csr_array((np.ones(len(rows)), cells), shape=(len(totals), len(members)))
        # A level that the task lists twice must not count twice.
        summation.data[:] = 1
        has_members = summation.sum(axis=1) > 0
        return cls(np.append(members, totals[has_members]), summation[has_members])

    @property
    def member_count(self) -> int:
        """The number of nodes that are not totals."""
        return int(self.summation.shape[1])


@dataclass(frozen=True)
class ErrorCovariance:
    """The covariance of the nodes' forecast errors for each target: diag(`variances`) + `factors` `factors`'.

    Attributes:
        variances: [targets, nodes] Positive values.
        factors: [targets, nodes, rank] The correlated part.
    """

    variances: Array
    factors: Array

    @classmethod
    def from_naive_errors(cls, errors: Array) -> Self:
        """Return a diagonal covariance from [targets, nodes] root mean squared `errors`, which may be NaN."""
        variances = fill_nan(errors**2, fill_nan(np.fmin.reduce(errors**2, axis=1, keepdims=True), 1))
        return cls(variances, np.zeros((*errors.shape, 0)))

    def fit_errors(self, targets: Array, nodes: Array, steps: Array, errors: Array) -> Self:
        """Estimate the covariance from backtests, with this one's `variances` as the prior.

        Args:
            targets: [N] Target indices.
            nodes: [N] Node indices.
            steps: [N] The forecast steps. Errors at one step give the correlations.
            errors: [N] Out-of-fold errors, in the targets' units.
        """
        variances = self.variances.copy()
        latest_steps = np.unique(steps)[-MAX_ERROR_STEPS:]
        factors = np.zeros((*variances.shape, len(latest_steps)))
        table = pd.DataFrame({"node": nodes, "step": steps, "error": errors})
        for target, rows in table.groupby(targets):
            prior = variances[target]
            squares = rows["error"].to_numpy() ** 2
            ratios = pd.Series(squares / prior[rows["node"]]).groupby(rows["node"].to_numpy()).mean()
            totals = (
                np.bincount(rows["node"], squares, len(prior)) + PRIOR_ERROR_COUNT * ratios.median() * prior
            )
            counts = np.bincount(rows["node"], minlength=len(prior)) + PRIOR_ERROR_COUNT
            variance = np.maximum(totals / counts, MIN_RELATIVE_VARIANCE * prior)
            by_step = rows.groupby(["node", "step"])["error"].mean().unstack()
            scores = fill_nan(by_step.reindex(index=range(len(prior)), columns=latest_steps).to_numpy(), 0)
            scores = scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-300)
            scores = scores * np.sqrt(1 - _estimate_shrinkage(scores))
            variances[target] = variance * (1 - (scores**2).sum(axis=1))
            factors[target] = scores * np.sqrt(variance)[:, None]
        return replace(self, variances=variances, factors=factors)


def _estimate_shrinkage(scores: Array) -> float:
    """Return Schäfer and Strimmer's weight of the diagonal, for [nodes, steps] `scores` with unit rows.

    It is the correlations' total sampling variance, divided by their sum of squares.
    """
    squares = scores**2
    correlation_squares = ((scores.T @ scores) ** 2).sum() - (squares.sum(axis=1) ** 2).sum()
    product_squares = (squares.sum(axis=0) ** 2).sum() - (squares**2).sum()
    if correlation_squares <= 0 or (step_count := scores.shape[1]) < 2:
        return 1.0
    sampling_variance = (step_count * product_squares - correlation_squares) / (step_count - 1)
    return float(np.clip(sampling_variance / correlation_squares, MIN_SHRINKAGE, 1))


@dataclass(frozen=True)
class Reconciler:
    """Projects base forecasts onto those that sum to their totals.

    Attributes:
        hierarchy: The nodes.
        covariance: The errors' covariance for MinT, or None for bottom-up.
        lower_bounds: [targets] The least valid forecast: 0 or minus infinity.
    """

    hierarchy: Hierarchy
    covariance: ErrorCovariance | None
    lower_bounds: Array

    def reconcile_forecasts(self, forecasts: Array) -> Array:
        """Return the coherent [targets, nodes, times] forecasts for base `forecasts` of that shape."""
        summation = self.hierarchy.summation
        parts = []
        for target, base in enumerate(forecasts):
            members, totals = np.split(base, [self.hierarchy.member_count])
            if self._adjusters:
                members = members + self._adjusters[target](totals - summation @ members)
            members = np.maximum(members, self.lower_bounds[target])
            parts.append(np.concatenate([members, summation @ members]))
        return np.array(parts)

    @cached_property
    def _adjusters(self) -> list[Callable[[Array], Array]]:
        if self.covariance is None:
            return []
        return list(
            map(self._build_adjuster, self.covariance.variances, self.covariance.factors, strict=True)
        )

    def _build_adjuster(self, variances: Array, factors: Array) -> Callable[[Array], Array]:
        """Return the map from the [totals, times] gaps to the members' [members, times] adjustments.

        With constraints C y = 0 and covariance W, MinT subtracts W C' (C W C')^-1 C y. The inverted matrix is
        sparse plus low-rank, so the Woodbury identity applies.
        """
        from scipy.sparse.linalg import splu

        summation = self.hierarchy.summation
        member_variances, total_variances = np.split(variances, [self.hierarchy.member_count])
        member_factors, total_factors = np.split(factors, [self.hierarchy.member_count])
        weighted = sparse.diags_array(member_variances) @ summation.T
        solve = splu((sparse.diags_array(total_variances) + summation @ weighted).tocsc()).solve
        gap_factors = total_factors - summation @ member_factors
        solved_factors = solve(gap_factors) if gap_factors.size else gap_factors
        correction = np.linalg.solve(
            np.eye(factors.shape[1]) + gap_factors.T @ solved_factors, solved_factors.T
        )

        def compute_adjustments(gaps: Array) -> Array:
            multipliers = solve(gaps) - solved_factors @ (correction @ gaps)
            return weighted @ multipliers - member_factors @ (gap_factors.T @ multipliers)

        return compute_adjustments
