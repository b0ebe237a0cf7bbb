"""Ranks candidate crosses by field-wise regression on cached scores, with successive halving."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium_table.crosses.kernels import score_candidates
from podium_table.crosses.solver import FieldRegression, Targets, select_best_on_path

MAX_TRAIN_ROWS = 150_000
"""Summed over the folds in use: small data uses several folds, and large data part of one."""
MIN_STAGE_ROWS = 8_000
"""With fewer rows, a cross of high-cardinality fields would rarely see a value twice."""
SHRINKAGE_FACTOR = 0.8
"""Multiplies the best shrinkage. An underfitted regression would favor crosses that only repeat a field."""
CANDIDATES_PER_TASK = 50
NO_FIELD = -1
"""Pads a candidate to three field indices. It indexes the last row of `FoldState.codes`, which stays 0."""

type EncodedField = tuple[Array, int]
"""A field's code for every example, shape [N], and its number of levels."""


@dataclass
class FoldState:
    """One fold, with its regression on the fields accepted so far.

    Attributes:
        rows: [M] example indices: shuffled training rows, then validation rows.
        train_count: The number of training rows in `rows`.
        targets: The targets of `rows`.
        codes: [capacity + 1, M] int32 field values.
        model: The regression on the training rows.
    """

    rows: Array
    train_count: int
    targets: Targets
    codes: Array
    model: FieldRegression

    @classmethod
    def from_rows(cls, examples: Examples, train: Array, valid: Array, capacity: int) -> FoldState:
        """Return an empty state for `train` and `valid` example indices, with space for `capacity` fields."""
        rows = np.concatenate([train, valid])
        weight = None if examples.fit_weight is None else examples.fit_weight[rows]
        targets = Targets.from_values(examples, examples.target[rows], weight)
        model = FieldRegression.from_targets(targets.take_rows(slice(len(train))))
        return cls(rows, len(train), targets, np.zeros((capacity + 1, len(rows)), np.int32), model)

    def compute_losses(self, model: FieldRegression) -> Array:
        """Return the loss of `model` on each validation row."""
        valid = slice(self.train_count, None)
        return self.targets.take_rows(valid).compute_losses(model.predict(self.codes[:, valid]))

    def compute_row_statistics(self) -> list[Array]:
        """Return for each output the float32 `statistics` [5, M] that `score_candidates` reads."""
        scores = np.hstack([self.model.scores, self.model.predict(self.codes[:, self.train_count :])])
        weight = self.targets.weight
        statistics = []
        for output, y in enumerate(self.targets.y):
            margin = self.targets.compute_margin(scores, output)
            mean = 1 / (1 + np.exp(-margin)) if self.targets.is_logistic else margin
            hessian = weight * (mean * (1 - mean) if self.targets.is_logistic else 1)
            statistics.append(np.array([margin, y, weight, weight * (y - mean), hessian], np.float32))
        return statistics


class CrossEvaluator:
    """Estimates how much new fields lower the validation loss of a regression on the accepted fields.

    Args:
        examples: Supplies the target and the weights.
        folds: Pairs of training and validation example indices.
        capacity: The maximum number of fields.
        effort: The deadline, thread count and seed.

    Attributes:
        folds: The state of each fold in use.
    """

    def __init__(
        self, examples: Examples, folds: Sequence[tuple[Array, Array]], capacity: int, effort: Effort
    ) -> None:
        self._effort = effort
        self._field_count = 0
        self.folds: list[FoldState] = []
        rng = np.random.default_rng(effort.seed)
        # The last forward fold has the most training rows.
        for train, valid in reversed(folds):
            if (
                len(train)
                and len(valid)
                and (not self.folds or self._train_count + len(train) <= MAX_TRAIN_ROWS)
            ):
                train_sample = rng.permutation(train)[:MAX_TRAIN_ROWS]
                valid_sample = rng.permutation(valid)[: MAX_TRAIN_ROWS // 3]
                self.folds.append(FoldState.from_rows(examples, train_sample, valid_sample, capacity))

    def estimate_field_gains(self, codes: Sequence[Array]) -> Array:
        """Return the loss reduction from each field alone. Each of `codes` has one value per example."""
        for fold in self.folds:
            for index, values in enumerate(codes, self._field_count):
                fold.codes[index] = values[fold.rows]
        candidates = np.full((len(codes), 3), NO_FIELD)
        candidates[:, 0] = self._field_count + np.arange(len(codes))
        statistics = [fold.compute_row_statistics() for fold in self.folds]
        return self._estimate_gains(candidates, 4 * MIN_STAGE_ROWS, statistics)

    def rank_candidates(self, candidates: Array) -> Array:
        """Rank crosses by successive halving: each stage keeps the better half, and doubles the rows.

        Args:
            candidates: [C, 3] field indices, padded with `NO_FIELD`.

        Returns:
            [C] indices into `candidates`, best first.
        """
        statistics = [fold.compute_row_statistics() for fold in self.folds]
        order = np.arange(len(candidates))
        active_count = len(candidates)
        row_count = max(MIN_STAGE_ROWS, self._train_count // len(candidates))
        while True:
            active = order[:active_count]
            gains = self._estimate_gains(candidates[active], row_count, statistics)
            order[:active_count] = active[np.argsort(-gains, kind="stable")]
            if row_count >= self._train_count or self._effort.should_stop("autocross_halving"):
                return order
            active_count = (active_count + 1) // 2
            row_count *= 2

    def fit_base_fields(self, fields: Sequence[EncodedField]) -> None:
        """Fit the regressions on the base `fields`, and select their shrinkage by validation loss."""
        path = zip(*(model.fit_path(self._effort) for model in self._extend_models(fields)), strict=True)
        models, _ = select_best_on_path(path, lambda models: self._compute_losses(models).sum(), self._effort)
        self.accept_models([replace(model, shrinkage=SHRINKAGE_FACTOR * model.shrinkage) for model in models])

    def refit_with(self, fields: Sequence[EncodedField]) -> tuple[list[FieldRegression], Array]:
        """Return copies of the regressions refitted with further `fields`, and each validation row's loss."""
        models = self._extend_models(fields)
        for model in models:
            model.fit(self._effort)
        return models, self._compute_losses(models)

    def accept_models(self, models: Sequence[FieldRegression]) -> None:
        """Make `models`, the latest result of `refit_with`, the current regressions."""
        for fold, model in zip(self.folds, models, strict=True):
            fold.model = model
            self._field_count = len(model.terms)

    @property
    def _train_count(self) -> int:
        return sum(fold.train_count for fold in self.folds)

    def _extend_models(self, fields: Sequence[EncodedField]) -> list[FieldRegression]:
        models = [fold.model.copy() for fold in self.folds]
        for fold, model in zip(self.folds, models, strict=True):
            for index, (values, levels) in enumerate(fields, self._field_count):
                fold.codes[index] = values[fold.rows]
                model.add_field(fold.codes[index, : fold.train_count], levels)
        return models

    def _compute_losses(self, models: Sequence[FieldRegression]) -> Array:
        return np.concatenate(
            [fold.compute_losses(model) for fold, model in zip(self.folds, models, strict=True)]
        )

    def _estimate_gains(self, candidates: Array, row_count: int, statistics: Sequence[list[Array]]) -> Array:
        """Return each candidate's loss reduction at the best scale of its table, or 0 past the deadline."""
        derivatives = np.zeros((len(candidates), 2))

        def accumulate_derivatives(indices: Array) -> None:
            remaining_rows = row_count
            for fold, outputs in zip(self.folds, statistics, strict=True):
                train_count = min(remaining_rows, fold.train_count)
                valid_count = min(len(fold.rows) - fold.train_count, train_count)
                remaining_rows -= train_count
                for output in outputs if train_count else []:
                    derivatives[indices] += score_candidates(
                        fold.codes,
                        candidates[indices],
                        output,
                        train_count,
                        valid_count,
                        fold.targets.initial_penalty,
                        fold.targets.is_logistic,
                    )

        threads = self._effort.threads
        tasks = np.array_split(
            np.arange(len(candidates)), max(threads, len(candidates) // CANDIDATES_PER_TASK)
        )
        with ThreadPoolExecutor(threads) as pool:
            for batch in batched(tasks, threads, strict=False):
                # Only this thread checks the deadline, so that the recorded decisions have a fixed order.
                if self._effort.should_stop("autocross_scoring"):
                    break
                list(pool.map(accumulate_derivatives, batch))
        gradient, hessian = derivatives.T
        return gradient * abs(gradient) / (2 * hessian + 1e-12)
