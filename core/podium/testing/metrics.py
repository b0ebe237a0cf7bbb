"""The conformance checks of a metric."""

import numpy as np

from podium.arrays import Array
from podium.metrics import find_metric
from podium.testing.fixture import TaskFixture, require_condition


class MetricUnderTest:
    """A metric on four synthetic queries of six rows. Each `check_` method raises on a violation.

    Args:
        name: The metric's registered name. "@k" is tested as "@5".
        fixture: Provides the registry. Its task is not used.
    """

    def __init__(self, name: str, fixture: TaskFixture) -> None:
        self.name = name
        self.metric = find_metric(name.replace("@k", "@5"), fixture.registry)
        self.query = np.arange(24) // 6
        self.truth = np.arange(24) + 1.0 if self.metric.takes == "value" else 1 * (np.arange(24) % 3 == 0)
        is_exact = self.metric.takes in ("value", "label")
        self.good_prediction = self.truth if is_exact else 0.05 + 0.9 * self.truth + np.arange(24) / 1000

    def is_applicable(self) -> bool:
        """Return True: the checks use their own data."""
        return True

    def check_direction(self) -> None:
        """Check that correct predictions score better than wrong ones."""
        good_error, bad_error = (
            self.metric.compute_error(self._compute_score(prediction))
            for prediction in (self.good_prediction, np.roll(self.good_prediction, 1))
        )
        require_condition(
            good_error < bad_error,
            f"{self.name} has error {good_error:g} for correct predictions and {bad_error:g} for wrong ones. "
            "Set `greater_is_better`.",
        )

    def check_row_order(self) -> None:
        """Check that the score does not depend on the order of the rows within a query."""
        partly_wrong = np.where(np.arange(24) < 10, np.roll(self.good_prediction, 1), self.good_prediction)
        order = np.lexsort((np.random.default_rng(0).random(24), self.query))
        require_condition(
            np.isclose(self._compute_score(partly_wrong), self._compute_score(partly_wrong, order)),
            f"{self.name} changes with the order of the rows, which Podium samples and shuffles.",
        )

    def _compute_score(self, prediction: Array, rows: Array | slice = slice(None)) -> float:
        return self.metric.bind(weight=None, group=self.query, query=self.query)(
            self.truth[rows], prediction[rows]
        )
