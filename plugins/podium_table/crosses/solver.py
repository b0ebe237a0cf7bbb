"""Logistic, softmax and linear regression over fields, with an L2 penalty learned for each field."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium_table.crosses.kernels import update_table

PRIOR_PARAMETER_COUNT = 2.0
"""The weight of the initial penalty in the evidence update, in effective parameters."""
MAX_LOGIT = 30.0
SHRINKAGE_PATH = (1.1, 0.85, 0.65, 0.5, 0.4, 0.32)
"""Factors on the learned penalties, which are too high for sparse or overlapping fields."""
SWEEP_COUNT = 5


@dataclass(frozen=True)
class Targets:
    """Targets in the layout of the kernels.

    Attributes:
        y: [outputs, N] class indicators, or the standardized values of a regression.
        weight: [N] row weights with mean 1.
        is_logistic: Whether the problem is a classification.
        center: The mean that was subtracted from a regression's values.
        scale: The standard deviation by which they were divided.
    """

    y: Array
    weight: Array
    is_logistic: bool
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def from_values(cls, examples: Examples, y: Array, weight: Array | None) -> Targets:
        """Convert targets `y` [N] with row `weight` [N], for the problem of `examples`."""
        weight = np.ones(len(y)) if weight is None else weight.astype(np.float64) / (weight.mean() or 1)
        if examples.problem == "regression":
            center = float(y.mean())
            scale = float(y.std()) or 1.0
            return cls((y[None].astype(np.float64) - center) / scale, weight, False, center, scale)
        classes = np.arange(examples.width) if examples.width > 1 else np.ones(1)
        return cls((y == classes[:, None]).astype(np.float64), weight, True)

    def transform(self, examples: Examples, y: Array, weight: Array | None) -> Targets:
        """Return `from_values(examples, y, weight)`, but with this object's `center` and `scale`."""
        other = Targets.from_values(examples, y, weight)
        rescaled = (other.y * other.scale + other.center - self.center) / self.scale
        return replace(self, y=rescaled, weight=other.weight)

    @property
    def initial_penalty(self) -> float:
        """The L2 penalty of a new field."""
        return 3.0 if self.is_logistic else 15.0

    def take_rows(self, rows: Array | slice) -> Targets:
        """Return the targets at the indices `rows`."""
        return replace(self, y=np.ascontiguousarray(self.y[:, rows]), weight=self.weight[rows])

    def compute_intercept(self) -> Array:
        """Return the constant scores [outputs] that minimize the loss."""
        total = self.weight.sum()
        sums = self.y @ self.weight
        if not self.is_logistic:
            return sums / (total or 1)
        return np.log((sums + 0.5) / (total - (sums if len(sums) == 1 else 0) + 0.5))

    def compute_margin(self, scores: Array, output: int) -> Array:
        """Return the one-vs-rest log-odds [N] of class `output` from `scores` [outputs, N].

        In this margin, softmax regression is a logistic one. A regression's margin is its score.
        """
        if not self.is_logistic:
            return scores[output]
        others = np.delete(scores, output, axis=0)
        return np.clip(scores[output] - (_log_sum_exp(others) if len(others) else 0), -MAX_LOGIT, MAX_LOGIT)

    def compute_losses(self, scores: Array) -> Array:
        """Return each row's weighted log loss, or half its squared error, from `scores` [outputs, N]."""
        if not self.is_logistic:
            return self.weight * (scores[0] - self.y[0]) ** 2 / 2
        normalizer = _log_sum_exp(scores) if len(scores) > 1 else np.logaddexp(0, scores[0])
        return self.weight * (normalizer - (self.y * scores).sum(axis=0))


def _log_sum_exp(scores: Array) -> Array:
    maximum = scores.max(axis=0)
    return maximum + np.log(np.exp(scores - maximum).sum(axis=0))


@dataclass
class Term:
    """One field's contribution to the scores, `table[:, codes]`.

    Attributes:
        codes: [N] the field's value in each training row.
        table: [outputs, levels] weights.
        penalty: The L2 penalty on `table`.
    """

    codes: Array
    table: Array
    penalty: float


@dataclass
class FieldRegression:
    """A linear model fitted by block coordinate descent over fields, so that adding a field warm-starts.

    Attributes:
        targets: The training targets.
        scores: [outputs, N] the current scores of the training rows.
        shrinkage: The factor on the penalties from MacKay's evidence updates.
        terms: One for each field.
    """

    targets: Targets
    scores: Array
    shrinkage: float
    terms: list[Term] = field(default_factory=list)

    @classmethod
    def from_targets(cls, targets: Targets) -> FieldRegression:
        """Return the intercept-only model of `targets`."""
        scores = np.repeat(targets.compute_intercept()[:, None], len(targets.weight), axis=1)
        return cls(targets, scores, SHRINKAGE_PATH[0])

    def copy(self) -> FieldRegression:
        """Return a copy with its own scores and tables."""
        terms = [replace(term, table=term.table.copy()) for term in self.terms]
        return replace(self, scores=self.scores.copy(), terms=terms)

    def add_field(self, codes: Array, levels: int) -> None:
        """Add a field with zero weights, whose `codes` [N] are in [0, `levels`)."""
        self.terms.append(Term(codes, np.zeros((len(self.scores), levels)), self.targets.initial_penalty))

    def fit(self, effort: Effort) -> None:
        """Sweep over all fields `SWEEP_COUNT` times, or until the deadline of `effort` but at least once."""
        for sweep in range(SWEEP_COUNT):
            parameter_counts = sum(self._update_output(output) for output in range(len(self.scores)))
            if effort.should_stop("crosses_sweep"):
                break
            if 0 < sweep < SWEEP_COUNT - 1:
                self._update_penalties(np.asarray(parameter_counts))

    def fit_path(self, effort: Effort) -> Iterator[FieldRegression]:
        """Yield a copy fitted within `effort` at each value of `SHRINKAGE_PATH`, with warm starts."""
        model = self
        for shrinkage in SHRINKAGE_PATH:
            model = replace(model.copy(), shrinkage=shrinkage)
            model.fit(effort)
            yield model

    def predict(self, codes: Array) -> Array:
        """Return the scores [outputs, M] for `codes` [fields, M]. Surplus fields are ignored."""
        effects = (term.table[:, values] for term, values in zip(self.terms, codes, strict=False))
        return sum(effects, np.repeat(self.targets.compute_intercept()[:, None], codes.shape[1], axis=1))

    def _update_output(self, output: int) -> Array:
        """Update every field's weights for `output`, and return their effective parameter counts."""
        targets = self.targets
        margin = targets.compute_margin(self.scores, output)
        state = np.exp(margin) if targets.is_logistic else margin.copy()
        parameter_counts = np.zeros(len(self.terms))
        # Small tables go first, which converges faster where large fields are nested in them.
        for index, term in sorted(enumerate(self.terms), key=lambda pair: pair[1].table.size):
            parameter_counts[index] = update_table(
                term.codes,
                term.table[output],
                state,
                targets.y[output],
                targets.weight,
                term.penalty,
                targets.is_logistic,
            )
        self.scores[output] += (np.log(state) if targets.is_logistic else state) - margin
        return parameter_counts

    def _update_penalties(self, parameter_counts: Array) -> None:
        noise_variance = 1.0
        if not self.targets.is_logistic:
            row_count = len(self.targets.weight)
            degrees_of_freedom = max(row_count - parameter_counts.sum(), row_count / 2)
            noise_variance = max(
                2 * self.targets.compute_losses(self.scores).sum() / degrees_of_freedom, 1e-6
            )
        prior_square_sum = PRIOR_PARAMETER_COUNT / self.targets.initial_penalty
        for term, parameter_count in zip(self.terms, parameter_counts, strict=True):
            square_sum = np.square(term.table).sum() / noise_variance + prior_square_sum
            term.penalty = float((self.shrinkage * parameter_count + PRIOR_PARAMETER_COUNT) / square_sum)


def select_best_on_path[T](
    path: Iterable[T], compute_loss: Callable[[T], float], effort: Effort
) -> tuple[T, int]:
    """Follow a regularization path until the loss rises or the deadline passes.

    Args:
        path: At least one model. It is consumed lazily.
        compute_loss: Returns a model's validation loss.
        effort: Supplies the deadline.

    Returns:
        The last model that did not raise the loss, and its position on the path, from 1.
    """
    models = iter(path)
    best = next(models)
    best_loss = compute_loss(best)
    step_count = 1
    while (
        not effort.should_stop("crosses_path")
        and (model := next(models, None)) is not None
        and (loss := compute_loss(model)) <= best_loss
    ):
        best = model
        best_loss = loss
        step_count += 1
    return best, step_count
