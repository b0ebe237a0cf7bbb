"""Scores sets of features with small LightGBM models on samples of the run's folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from podium.arrays import Array
from podium.correlation import find_correlated_groups
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Evaluator
from podium.features import Feature, encode_features
from podium_table.screening_model import train_screening_model

if TYPE_CHECKING:
    from lightgbm import Booster

MAX_TRAIN_ROWS = 30_000
MAX_VALID_ROWS = 20_000
MAX_FOLDS = 4
SUFFICIENT_VALID_ROWS = 4000
"""No further fold is used once the folds so far have this many validation rows."""
MAX_PERMUTED_ROWS = 4000

type FoldMatrices = list[tuple[Array, Array]]
"""For each fold, the float32 features [rows, F] of its sampled training rows and validation rows."""


class _SampledFold(NamedTuple):
    train: Array
    sample_indices: Array
    """Indices into `train`."""
    valid: Array


@dataclass(frozen=True)
class ScreeningResult:
    """The outcome of screening one set of features.

    Attributes:
        boosters: One model for each fold.
        losses: [validation rows] the weighted loss of each row, over all folds.
        gain: [F] each feature's fraction of the total split gain.
    """

    boosters: list[Booster]
    losses: Array
    gain: Array

    def is_better_than(self, other: ScreeningResult, standard_errors: float) -> bool:
        """Return whether the mean loss is below that of `other` by over `standard_errors`, paired by row."""
        differences = other.losses - self.losses
        return bool(differences.mean() > standard_errors * differences.std() / np.sqrt(len(differences)))


class FeatureScreener:
    """Compares sets of features on fixed row samples.

    Args:
        examples: Supplies the target and the weights.
        folds: Pairs of training and validation example indices. The last ones are used.
        effort: Supplies the thread count and the seed.
    """

    def __init__(self, examples: Examples, folds: Sequence[tuple[Array, Array]], effort: Effort) -> None:
        self._examples = examples
        self._effort = effort
        self._rng = np.random.default_rng(effort.seed)
        self._folds: list[_SampledFold] = []
        for train, valid in folds[::-1][:MAX_FOLDS]:
            valid_count = sum(len(fold.valid) for fold in self._folds)
            if valid_count < SUFFICIENT_VALID_ROWS and len(train) and len(valid):
                sample_indices = np.sort(self._rng.permutation(len(train))[:MAX_TRAIN_ROWS])
                valid_sample = np.sort(self._rng.permutation(valid)[:MAX_VALID_ROWS])
                self._folds.append(_SampledFold(train, sample_indices, valid_sample))
        self._target_offset = float(np.median(examples.target[self._folds[0].train])) if self._folds else 0.0

    def encode_features(
        self, features: Sequence[Feature], examples: Examples, evaluate: Evaluator
    ) -> FoldMatrices:
        """Return the matrices of `features`. Encoders are fitted on the whole fold, as for the final models.

        Args:
            features: F features.
            examples: The screener's examples, with any further prepared columns that `features` read.
            evaluate: An evaluator over `examples.columns`.
        """
        matrices = []
        for fold in self._folds:
            _, train_x, valid_x = encode_features(features, examples, fold.train, fold.valid, evaluate)
            matrices.append((train_x[fold.sample_indices], valid_x))
        return matrices

    def score_features(self, matrices: FoldMatrices) -> ScreeningResult:
        """Train one model for each fold of `matrices`, and return the validation losses and split gains."""
        boosters = []
        losses = []
        for fold, (train_x, valid_x) in zip(self._folds, matrices, strict=True):
            boosters.append(self._train_booster(fold, train_x, valid_x))
            losses.append(self._compute_losses(boosters[-1], valid_x, fold.valid))
        gain = np.sum([booster.feature_importance("gain") for booster in boosters], axis=0)
        return ScreeningResult(boosters, np.concatenate(losses), gain / max(gain.sum(), 1e-300))

    def compute_permutation_importance(
        self, result: ScreeningResult, matrices: FoldMatrices, columns: Array
    ) -> Array:
        """Return the increase in total validation loss from permuting each column, shape [C].

        Correlated columns are permuted together and get one value, because a model can replace any one of
        them with the others.

        Args:
            result: The result of `score_features(matrices)`.
            matrices: The features that were scored.
            columns: [C] column indices into `matrices`.
        """
        groups = find_correlated_groups(matrices[0][0][:MAX_PERMUTED_ROWS, columns])
        increases = np.zeros(groups.max() + 1)
        for fold, booster, (_, valid_x) in zip(self._folds, result.boosters, matrices, strict=True):
            sample = self._rng.permutation(len(fold.valid))[:MAX_PERMUTED_ROWS]
            x = np.ascontiguousarray(valid_x[sample])
            rows = fold.valid[sample]
            baseline = self._compute_losses(booster, x, rows).sum()
            for group in range(len(increases)):
                members = columns[groups == group]
                permuted = x.copy()
                permuted[:, members] = np.roll(x[:, members], 1, axis=0)
                increases[group] += self._compute_losses(booster, permuted, rows).sum() - baseline
        return increases[groups]

    def _train_booster(self, fold: _SampledFold, train_x: Array, valid_x: Array) -> Booster:
        width = self._examples.width
        return train_screening_model(
            self._examples,
            (train_x, fold.train[fold.sample_indices]),
            self._effort,
            valid=(valid_x, fold.valid),
            round_count=200 // width + 20,
            target_offset=self._target_offset,
            learning_rate=0.15,
            num_leaves=int(np.clip(len(train_x) // (400 * width), 6, 31)),
            min_data_in_leaf=int(np.clip(len(train_x) // 400, 3, 40)),
            feature_fraction=0.4,
            lambda_l2=5,
            max_bin=127,
            bin_construct_sample_cnt=5000,
            early_stopping_round=10,
        )

    def _compute_losses(self, booster: Booster, x: Array, rows: Array) -> Array:
        examples = self._examples
        target = examples.target[rows]
        predicted = np.asarray(booster.predict(x, num_threads=self._effort.threads))
        if examples.problem == "regression":
            errors = np.abs(target - self._target_offset - predicted)
            losses = errors if examples.metric.loss == "l1" else errors**2
        elif examples.problem == "binary":
            losses = -np.log(np.where(target, predicted, 1 - predicted) + 1e-15)
        else:
            losses = -np.log(predicted[np.arange(len(rows)), target.astype(int)] + 1e-15)
        return losses if examples.fit_weight is None else losses * examples.fit_weight[rows]


def concatenate_columns(first: FoldMatrices, second: FoldMatrices) -> FoldMatrices:
    """Return the columns of `first` followed by those of `second`, in every fold."""
    return [
        (np.hstack([first_train, second_train]), np.hstack([first_valid, second_valid]))
        for (first_train, first_valid), (second_train, second_valid) in zip(first, second, strict=True)
    ]


def select_columns(matrices: FoldMatrices, columns: Array) -> FoldMatrices:
    """Return the columns of `matrices` at the indices `columns`, in every fold."""
    return [(train_x[:, columns], valid_x[:, columns]) for train_x, valid_x in matrices]
