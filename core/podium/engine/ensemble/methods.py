"""Blend methods. Each returns formulas over members' predictions, which the export uses unchanged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import batched
from operator import add

import numpy as np

from podium.arrays import Array, Rows, iterate_batches
from podium.blending import fit_plugin_weights
from podium.engine.ensemble.objective import make_objective, normalize_weights, uses_log_loss
from podium.engine.ensemble.weights import (
    fit_bagged_weights,
    fit_convex_weights,
    fit_greedy_weights,
    fit_log_pool_weights,
)
from podium.errors import InputError, suggest_name
from podium.examples import Examples, ScoreFunction
from podium.expressions import Column, Evaluator, Expr, Lookup, evaluate, exp, log, maximum
from podium.formulas import clip, interpolate, logit, sigmoid
from podium.registry import Registry, get_installed_registry

MIN_PROBABILITY = 1e-7
"""Probabilities are clipped to this before their logarithms are pooled."""
MIN_SEGMENT_ROWS = 200
BATCH_VALUES = 300_000
MAX_SUM_TERMS = 64
"""A longer sum is split into partial sums, since an expression is evaluated by recursion."""


@dataclass(frozen=True)
class Blend:
    """Formulas that combine members' predictions.

    Attributes:
        method: A key of `METHODS`, or the name of a plugin's method.
        weights: The non-zero weights, which sum to 1, by the name of the member's column.
        scores: One formula for each score of an example.
    """

    method: str
    weights: dict[str, float]
    scores: list[Expr]

    def predict(self, columns: Rows) -> Array:
        """Return the blend [N, width] of `columns`, which has each member's predictions [N, width]."""
        # The classes share their softmax total, whose operands are held for one batch at a time.
        batches = iterate_batches(columns, BATCH_VALUES // len(self.scores) + 1)
        return np.vstack(
            [np.column_stack(Evaluator(batch).evaluate_together(self.scores)) for batch in batches]
        )


@dataclass(frozen=True)
class BlendData:
    """The training data of a blend.

    Attributes:
        examples: Supplies the target and the metric.
        members: The out-of-fold predictions [examples, width + hidden factors] of each member, by name.
        rows: [N], the indexes of the examples to fit on.
        last_fold_rows: The validation indexes of the last fold.
    """

    examples: Examples
    members: Rows
    rows: Array
    last_fold_rows: Array

    @cached_property
    def predictions(self) -> Array:
        """[members, N, width]."""
        return np.stack(
            [scores[self.rows, : self.examples.width] for scores in self.members.values()]
        ).astype(float)

    @cached_property
    def loss(self) -> ScoreFunction:
        """The objective on `rows`."""
        return make_objective(self.examples, self.rows)

    @cached_property
    def greedy_weights(self) -> Array:
        """[members], from ensemble selection."""
        return fit_greedy_weights(self.predictions, self.loss)

    def select_columns(self, rows: Array) -> Rows:
        """Return the input of `Blend.predict` for the example indexes `rows`."""
        segments = self.examples.segments
        segment_columns = {
            name: self.examples.columns[name] for name in (segments.columns() if segments else ())
        }
        return {name: values[rows] for name, values in (self.members | segment_columns).items()}

    def build_weighted_sum(
        self, method: str, weights: Array, transform: Callable[[int, Expr], Expr] = lambda member, x: x
    ) -> Blend:
        """Return a weighted sum of the members.

        Args:
            method: The name of the blend method.
            weights: [members].
            transform: Returns the term to weight, given a member's index and its score.
        """
        names = list(self.members)
        members = np.flatnonzero(weights).tolist()
        scores = [
            reduce(
                add,
                (transform(index, Column(names[index], part)) * float(weights[index]) for index in members),
            )
            for part in range(self.examples.width)
        ]
        return Blend(
            method, {names[index]: float(weights[index] / weights.sum()) for index in members}, scores
        )


def _fit_best_member(data: BlendData) -> Blend:
    return data.build_weighted_sum("best", fit_greedy_weights(data.predictions, data.loss, steps=1))


def _fit_greedy_blend(data: BlendData) -> Blend:
    return data.build_weighted_sum("greedy", data.greedy_weights)


def _fit_bagged_blend(data: BlendData) -> Blend:
    return data.build_weighted_sum("bagged", fit_bagged_weights(data.predictions, data.loss))


def _fit_linear_blend(data: BlendData) -> Blend:
    return data.build_weighted_sum(
        "linear", fit_convex_weights(data.predictions, data.loss, data.greedy_weights)
    )


def _fit_holdout_blend(data: BlendData) -> Blend:
    """Fit a linear blend on the last fold alone, which is the newest if folds are forward."""
    rows = np.intersect1d(data.rows, data.last_fold_rows)
    return replace(_fit_linear_blend(replace(data, rows=rows) if len(rows) else data), method="holdout")


def _fit_segmented_blend(data: BlendData) -> Blend:
    """Fit a linear blend for each segment, with weights shrunk halfway to those of all rows."""
    segments = data.examples.segments
    if segments is None:
        return _fit_linear_blend(data)
    overall_weights = fit_convex_weights(data.predictions, data.loss, data.greedy_weights)
    codes = evaluate(segments, data.select_columns(data.rows))
    weights = np.tile(overall_weights, (segments.levels, 1))
    for segment in np.flatnonzero(np.bincount(codes) >= MIN_SEGMENT_ROWS):
        mask = codes == segment
        loss = make_objective(data.examples, data.rows[mask])
        weights[segment] = (
            overall_weights + fit_convex_weights(data.predictions[:, mask], loss, overall_weights)
        ) / 2
    mean_weights = weights[codes].mean(axis=0)
    return data.build_weighted_sum(
        "segmented",
        mean_weights,
        lambda member, x: x * Lookup(segments, weights[:, member] / mean_weights[member]),
    )


def _fit_logit_blend(data: BlendData) -> Blend:
    """Fit a calibrated weighted sum of logits."""
    examples = data.examples
    if not examples.classes:
        return _fit_linear_blend(data)
    probabilities = data.predictions
    if examples.width == 1:
        probabilities = np.concatenate([1 - probabilities, probabilities], axis=2)
    initial_weights = (data.greedy_weights + 1 / len(probabilities)) / 2
    weights = fit_log_pool_weights(
        np.log(np.maximum(probabilities, MIN_PROBABILITY)),
        examples.target[data.rows].astype(int),
        normalize_weights(examples, data.rows),
        initial_weights,
        penalty=10 / len(data.rows),
    )
    # If no member has any signal, tiny weights still preserve the ranking of the rows.
    weights = weights if weights.any() else initial_weights * MIN_PROBABILITY
    if examples.width == 1:
        blend = data.build_weighted_sum(
            "logit", weights, lambda member, x: logit(clip(x, MIN_PROBABILITY, 1 - MIN_PROBABILITY))
        )
        return replace(blend, scores=[sigmoid(blend.scores[0])])
    blend = data.build_weighted_sum("logit", weights, lambda member, x: log(maximum(x, MIN_PROBABILITY)))
    odds = [exp(score) for score in blend.scores]
    total = reduce(add, (reduce(add, terms) for terms in batched(odds, MAX_SUM_TERMS, strict=False)))
    return replace(blend, scores=[part / total for part in odds])


def _fit_rank_blend(data: BlendData) -> Blend:
    """Run ensemble selection on ranks. They come from stored quantiles, so a row needs no batch."""
    examples = data.examples
    if examples.problem != "binary":
        raise InputError(
            f'blend = "rank" is for two classes, but the problem is {examples.problem}. Choose another blend.'
        )
    knots = [np.unique(np.quantile(scores, np.linspace(0, 1, 257))) for scores in data.predictions]

    def build_rank(member: int, x: Expr) -> Expr:
        counts = np.searchsorted(np.sort(data.predictions[member, :, 0]), knots[member], side="right")
        return interpolate(x, knots[member], counts / (len(data.rows) + 1))

    ranks = np.stack(
        [
            evaluate(build_rank(member, Column("x")), {"x": x[:, 0]})
            for member, x in enumerate(data.predictions)
        ]
    )
    score = examples.judge(data.rows)
    weights = fit_greedy_weights(
        ranks[:, :, None], lambda blend: examples.metric.compute_error(score(blend)), steps=15
    )
    return data.build_weighted_sum("rank", weights, build_rank)


METHODS: dict[str, Callable[[BlendData], Blend]] = {
    "best": _fit_best_member,
    "greedy": _fit_greedy_blend,
    "bagged": _fit_bagged_blend,
    "linear": _fit_linear_blend,
    "holdout": _fit_holdout_blend,
    "segmented": _fit_segmented_blend,
    "logit": _fit_logit_blend,
    "rank": _fit_rank_blend,
}
"""By the value of the task key `blend`."""


def check_method(name: str | None, registry: Registry | None = None) -> None:
    """Raise InputError unless `name`, the task's `blend`, is None, a key of `METHODS` or in `registry`."""
    names = [*METHODS, *(registry or get_installed_registry()).get_names("blends")]
    if name is not None and name not in names:
        raise InputError(f"blend = {name!r} is unknown. {suggest_name(name, names)}")


def fit_method(name: str, data: BlendData, registry: Registry | None = None) -> Blend:
    """Fit the method `name` to `data`. A plugin's comes from `registry`, by default the installed one."""
    if name in METHODS:
        return METHODS[name](data)
    target = data.examples.target[data.rows]
    weights = fit_plugin_weights(
        name, registry or get_installed_registry(), data.predictions, target, data.loss
    )
    return data.build_weighted_sum(name, weights)


def choose_method(data: BlendData) -> str:
    """Return the method that the task names, or else the one that cross-validates best on `data`."""
    task = data.examples.task
    if task.blend or task.stack:
        return task.blend or ("best" if task.stack == 1 else "linear")
    if uses_log_loss(data.examples):
        return _select_by_cross_validation(["greedy", "logit"], data)
    return _select_by_cross_validation(["linear", "segmented"], data) if data.examples.segments else "greedy"


def _select_by_cross_validation(methods: Sequence[str], data: BlendData) -> str:
    # The halves are contiguous, since neighboring rows are often correlated.
    units = data.rows if data.examples.query is None else data.examples.query[data.rows]
    is_first_half = units <= np.median(units)
    if is_first_half.all() or len(data.rows) < MIN_SEGMENT_ROWS:
        return methods[0]
    losses = np.zeros(len(methods))
    for is_training in (is_first_half, ~is_first_half):
        train = replace(data, rows=data.rows[is_training])
        valid_rows = data.rows[~is_training]
        loss = make_objective(data.examples, valid_rows)
        columns = data.select_columns(valid_rows)
        losses += [loss(METHODS[method](train).predict(columns)) for method in methods]
    return methods[int(losses.argmin())]
