"""A model whose predictions come from Python code, rather than from ONNX nodes."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, override

import numpy as np

from podium.adapters.frames import find_batch_dependence
from podium.arrays import Array, Rows
from podium.effort import Effort
from podium.errors import ExportError
from podium.models import Data, Model, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium.python_calls import NOT_INSTALLED, CodeReference, PythonCall
from podium.registry import Registry

MIN_PROBABILITY = 1e-6
BATCH_CHECK_ROWS = 48
CLASS_COUNT_KEY = "class_count"
STATE_PREFIX = "state/"


class PythonModel(Model):
    """A model with no ONNX form. Implement `fit_state` and `predict`, and register it with `podium_models`.

    To be served, it must come from an installed plugin, and implement `save_state` and `load_state`.
    """

    @abstractmethod
    def fit_state(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Any:
        """Train on one fold, and return any picklable object. The arguments are those of `Model.fit`."""

    @abstractmethod
    def predict(self, state: Any, x: Array) -> Array:
        """Score rows. It must be thread-safe, and a row's result must not depend on the other rows.

        Args:
            state: The result of `fit_state` or of `load_state`.
            x: [N, F] float32 features, which may be NaN.

        Returns:
            [N] values for regression, or [N, classes] probabilities. For two classes, it may return the [N]
            probabilities of the positive class.
        """

    def save_state(self, state: Any) -> Rows:
        """Return the result of `fit_state`, `state`, as numeric or Unicode arrays of any shape, by name."""
        raise NotImplementedError

    def load_state(self, arrays: Rows) -> Any:
        """Return the state for `predict` from the `arrays` of `save_state`. By default, those arrays."""
        return arrays

    @override
    def find_serving_obstacle(self, name: str, registry: Registry) -> str | None:
        if registry.get_package("models", name) is None:
            return NOT_INSTALLED
        return (
            "it does not implement `save_state`" if type(self).save_state is PythonModel.save_state else None
        )

    def load_function(self, arrays: Rows) -> Callable[[Array], Array]:
        """Return the function from features to raw scores whose state a bundle stores as `arrays`."""
        saved = {
            key.removeprefix(STATE_PREFIX): array for key, array in arrays.items() if key != CLASS_COUNT_KEY
        }
        return partial(self._compute_scores, self.load_state(saved), int(arrays[CLASS_COUNT_KEY]))

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        state = self.fit_state(train, valid, settings, effort)
        class_count = len(train.examples.classes)
        function = partial(self._compute_scores, state, class_count)
        _check_batch_independence(function, (valid or train).x[:BATCH_CHECK_ROWS])
        name = effort.registry.find_name("models", self)
        if self.find_serving_obstacle(name, effort.registry):
            return _TrainedFunction(PythonCall(function))
        arrays = {STATE_PREFIX + key: np.asarray(array) for key, array in self.save_state(state).items()}
        if keys := [key.removeprefix(STATE_PREFIX) for key, array in arrays.items() if array.dtype == object]:
            raise ExportError(
                f"`save_state` returned objects for {keys}, expected numeric or Unicode arrays."
            )
        reference = CodeReference.from_registry("models", name, effort.registry)
        return _TrainedFunction(
            PythonCall(function, reference, arrays | {CLASS_COUNT_KEY: np.array(class_count)})
        )

    def _compute_scores(self, state: Any, class_count: int, x: Array) -> Array:
        """Return [N, width] logits of `class_count` classes, or values if it is 0."""
        if not len(x):
            return np.empty((0, class_count if class_count > 2 else 1))
        # The matrix is shared with other models, and `predict` may fill its missing values in place.
        output = np.asarray(self.predict(state, x.copy()), np.float64)
        values = output[:, None] if output.ndim == 1 else output
        if class_count == 2 and values.shape[1:] == (1,):
            values = np.hstack([1 - values, values])
        if values.shape != (expected_shape := (len(x), class_count or 1)):
            raise ValueError(f"`predict` returned shape {output.shape}, expected {expected_shape}.")
        if not class_count:
            return values
        if values.min() < -MIN_PROBABILITY or values.max() > 1 + MIN_PROBABILITY:
            raise ValueError(
                f"`predict` returned {output.min():g} to {output.max():g}, expected probabilities."
            )
        logits = np.log(np.maximum(values, MIN_PROBABILITY))
        return logits[:, 1:] - logits[:, :1] if class_count == 2 else logits


@dataclass(frozen=True)
class _CallScorer:
    call: PythonCall

    def emit(self, graph: Graph, x: str) -> str:
        return self.call.emit(graph, x)


@dataclass
class _TrainedFunction(Trained):
    call: PythonCall
    tolerance = 1e-4

    @override
    def predict(self, data: Data) -> Array:
        return self.call.function(data.x)

    @override
    def export(self) -> Scorer:
        return _CallScorer(self.call)


def _check_batch_independence(function: Callable[[Array], Array], x: Array) -> None:
    def compute_scores(rows: Rows) -> Rows:
        return {f"score {index}": column for index, column in enumerate(function(rows["x"]).T)}

    if difference := find_batch_dependence(compute_scores, {"x": x}, compute_scores({"x": x}), 1e-3):
        raise ExportError(
            f"`predict` depends on the other rows of its batch: {difference}. "
            "Learn every statistic in `fit_state`, and draw no random numbers in `predict`."
        )
