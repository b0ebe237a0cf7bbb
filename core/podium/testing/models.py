"""The conformance checks of a model."""

import pickle
from functools import cached_property

import cloudpickle
import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.engine.training.parity import create_fold_runtime
from podium.engine.training.transforms import choose_features
from podium.examples import Examples
from podium.features import FeatureSet, encode_features
from podium.models import Data, Scorer, Settings, Trained
from podium.testing.fixture import (
    TaskFixture,
    are_close,
    create_replay_effort,
    require_condition,
    require_deadline,
)


class ModelUnderTest:
    """A model on one task. Each `check_` method raises `ConformanceError` on a violation.

    Args:
        name: The model's registered name.
        fixture: The task.
    """

    def __init__(self, name: str, fixture: TaskFixture) -> None:
        self.name = name
        self.fixture = fixture
        self.model = fixture.registry.get("models", name)

    def is_applicable(self) -> bool:
        """Return whether the model accepts the task."""
        return self.model.unsuitable(self._feature_set.examples) is None

    def check_batch_and_row_order(self) -> None:
        """Check that a row's score does not depend on the order or size of its batch."""
        rows = self.fixture.held_out_rows
        examples = self._feature_set.examples
        query = rows if examples.query is None else examples.query[rows]
        for indices in (np.argsort(-query, kind="stable"), np.flatnonzero(query == query[0])):
            require_condition(
                are_close(
                    self._trained.predict(self._build_data(examples, rows[indices])),
                    self._scores[indices],
                    self._trained.tolerance,
                ),
                f"{self.name} scores a row differently in another batch, so a server would disagree with the "
                "submission. Store statistics in `fit`, and compute none from the rows being scored.",
            )

    def check_held_out_targets(self) -> None:
        """Check that scores are reproducible, and independent of the held-out targets."""
        corrupted = self.fixture.corrupt_held_out_targets(self._feature_set.examples)
        scores = self._fit_model(corrupted, create_replay_effort(self._first_run[1])).predict(
            self._build_data(corrupted, self.fixture.held_out_rows)
        )
        require_condition(
            are_close(scores, self._scores, self._trained.tolerance),
            f"{self.name}'s scores change with the held-out targets, or between runs. Learn only from "
            "`train.y` and `valid.y`, never read `data.y` in `predict`, and seed with `effort.seed`.",
        )

    def check_export(self) -> None:
        """Check that scores are finite, have the right shape, and match the ONNX export."""
        row_count = len(self.fixture.held_out_rows)
        width = self._feature_set.examples.width
        require_condition(
            self._scores.ndim == 2 and len(self._scores) == row_count and self._scores.shape[1] >= width,
            f"{self.name} `predict` returned shape {self._scores.shape}, expected ({row_count}, {width}).",
        )
        require_condition(
            np.isfinite(self._scores).all(),
            f"{self.name} predicts NaN or infinity, expected finite scores. Handle NaN in `data.x`.",
        )
        require_condition(
            are_close(self._score_export(self._trained.export()), self._scores, self._trained.tolerance),
            f"{self.name}'s export differs from `predict`. Make `emit` match it in float64, or set "
            "`tolerance = 1e-4` for a model that computes in float32.",
        )

    def check_save_and_load(self) -> None:
        """Check that the exported scorer survives pickling."""
        scorer = self._trained.export()
        require_condition(
            are_close(
                self._score_export(pickle.loads(cloudpickle.dumps(scorer))), self._score_export(scorer)
            ),
            f"{self.name}'s scorer scores differently after pickling. Return plain data from `export`.",
        )

    def check_deadline(self) -> None:
        """Check that `fit` returns soon after its deadline."""
        examples = self._feature_set.examples
        _ = self._first_run  # The first fit includes imports and JIT compilation.
        require_deadline(self.name, lambda effort: self._fit_model(examples, effort), self.fixture)

    @cached_property
    def _feature_set(self) -> FeatureSet:
        known = self.fixture.prepared_features
        needs = self.model.needs
        operator = needs and self.fixture.registry.get("operators", needs)
        is_missing_operator = operator and operator.stage > 1 and operator.applies(known.examples)
        return self.fixture.apply_operator(known, needs) if is_missing_operator else known

    @cached_property
    def _settings(self) -> Settings:
        examples = self._feature_set.examples
        recipes = [recipe.settings for recipe in self.model.portfolio(examples)]
        return {**self.model.defaults, **next(iter(recipes), {}), **examples.task.settings.get(self.name, {})}

    @cached_property
    def _matrix(self) -> tuple[FeatureSet, Array]:
        """The F features that the model accepts, and their [N, F] values."""
        known = self._feature_set
        train = self.fixture.train_rows
        features = tuple(
            known.features[index] for index in choose_features(known.features, self.model, self._settings, 0)
        )
        _, train_matrix, x = encode_features(features, known.examples, train, np.arange(len(known.examples)))
        x[train] = train_matrix
        return FeatureSet(known.examples, features), x

    @cached_property
    def _first_run(self) -> tuple[Trained, Effort]:
        examples = self._matrix[0].examples
        effort = self.fixture.create_effort(0.3)
        return self._fit_model(examples, effort), effort

    @property
    def _trained(self) -> Trained:
        return self._first_run[0]

    @cached_property
    def _scores(self) -> Array:
        return self._trained.predict(self._build_data(self._feature_set.examples, self.fixture.held_out_rows))

    def _build_data(self, examples: Examples, rows: Array) -> Data:
        feature_set, x = self._matrix
        return Data.from_examples(examples, feature_set.features, x[rows], rows)

    def _fit_model(self, examples: Examples, effort: Effort) -> Trained:
        split = self.fixture.split
        valid = self._build_data(examples, split.exclude_audit_rows(split.folds[-1].valid))
        return self.model.fit(
            self._build_data(examples, self.fixture.train_rows), valid, self._settings, effort
        )

    def _score_export(self, scorer: Scorer) -> Array:
        rows = self.fixture.held_out_rows
        feed = self._feature_set.examples.feed(rows) | {"$x": np.ascontiguousarray(self._matrix[1][rows])}
        return create_fold_runtime(scorer, feed, np.empty(self._scores.shape))(feed)["scores"]
