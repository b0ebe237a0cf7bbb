import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle.runtime import create_runtime
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Column, Vocabulary
from podium.features import Feature
from podium.models import Data
from podium.onnx_graph import Graph
from podium.registry import get_installed_registry

METRICS = {"regression": "rmse", "binary": "logloss", "multiclass": "logloss"}


class ModelHarness:
    """Trains and exports models as the engine does, on a plain matrix."""

    def split_data(self, x, y, problem="regression", levels=(), weight=None, columns=None):
        """Return training and validation data. The last columns of `x` are codes, with `levels` levels."""
        x = np.asarray(x, np.float32)
        sources = [Column(f"x{index}") for index in range(x.shape[1] - len(levels))]
        sources += [Vocabulary(Column("code"), np.arange(count - 2.0)) for count in levels]
        features = [Feature(f"x{index}", source) for index, source in enumerate(sources)]
        examples = Examples(
            task=podium.Task(train=pd.DataFrame()),
            columns=columns or {},
            roles={},
            problem=problem,
            metric=get_installed_registry().get("metrics", METRICS[problem]),
            target=y,
            truth=y,
            inputs=[],
            answer=None,
            classes=[] if problem == "regression" else [str(label) for label in range(int(y.max()) + 1)],
        )
        return [
            Data(x[rows], features, y[rows], None if weight is None else weight[rows], rows, examples)
            for rows in np.split(np.arange(len(y)), [len(y) * 3 // 4])
        ]

    def fit(self, model, train, valid, effort=None, **settings):
        model = get_installed_registry().get("models", model) if isinstance(model, str) else model
        return model.fit(train, valid, {**model.defaults, **settings}, effort or Effort())

    def predict_with_onnx(self, trained, data):
        feed = data.examples.feed(data.rows) | {"$x": np.ascontiguousarray(data.x)}
        graph = Graph(feed)
        scorer = pickle.loads(pickle.dumps(trained.export()))
        model = graph.finish({"scores": (scorer.emit(graph, graph.input("$x")), trained.predict(data))})
        return create_runtime(model.SerializeToString())(feed)["scores"]

    def check_export(self, trained, data):
        """Assert parity on `data`, and on NaN, extreme values and the missing and unseen codes."""
        edge_cases = np.repeat(data.x[:1], 3, axis=0)
        for index, feature in enumerate(data.features):
            max_code = feature.levels - 1
            edge_cases[:, index] = [0, max_code - 1, max_code] if feature.levels else [np.nan, 3e38, -3e38]
        for batch in (data, replace(data, x=edge_cases, y=data.y[:3], rows=data.rows[:3])):
            expected = trained.predict(batch)
            assert np.isfinite(expected).all()
            tolerance = trained.tolerance
            np.testing.assert_allclose(self.predict_with_onnx(trained, batch), expected, tolerance, tolerance)


@pytest.fixture
def harness():
    return ModelHarness()


@pytest.fixture
def rng():
    return np.random.default_rng(0)
