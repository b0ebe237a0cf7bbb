"""k-nearest neighbors, with a learned distance metric."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Knob, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import PositiveFloat, PositiveInt, SettingTypes
from podium_models.calibration import AveragingModel
from podium_models.heuristics import TREE_FEATURE_TAGS, check_row_limit
from podium_models.kernels.center_table import CenterTable
from podium_models.kernels.lengthscales import KERNEL_SETTING_TYPES, fit_kernel
from podium_models.kernels.partition import emit_cell_loop
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_models.preprocessing.scaling import normalize_weights

PREDICTION_BATCH_SIZE = 32


@dataclass
class TrainedNeighbors(Trained):
    """Predicts the mean target of the nearest points, weighted by 1 / (distance + distance_offset).

    The weight of the farthest selected point is subtracted from all. Weights are then continuous as points
    change order, so tie-breaking cannot affect the result.

    Attributes:
        design: Builds the points.
        table: The M distinct training points, and one component that gives the distance metric.
        point_sums: Each point's weighted target sums, then its weight sum, [M, width + 1].
        prior_sums: A weak prior at the target's mean, [width + 1]. It decides when all distances tie.
        neighbor_count: The number of points selected, including the one with zero weight.
        distance_offset: Bounds the weight of an exact match.
    """

    design: DesignMatrix
    table: CenterTable
    point_sums: Array
    prior_sums: Array
    neighbor_count: int
    distance_offset: float

    @override
    def predict(self, data: Data) -> Array:
        (component,) = self.table.components
        queries = component.project_queries(self.design.transform(data.x))
        centers = component.project_centers(self.table.centers)
        batches = np.array_split(queries, len(queries) // PREDICTION_BATCH_SIZE + 1)
        sums = np.vstack([self._compute_sums(batch, centers) for batch in batches]) + self.prior_sums
        return sums[:, :-1] / sums[:, -1:]

    @override
    def export(self) -> TrainedNeighbors:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to mean targets, [N, width]."""
        (queries,) = self.table.emit_queries(graph, self.design.emit(graph, x))
        row_count = graph.op("Shape", queries, end=1)
        shape = graph.op("Concat", row_count, [len(self.prior_sums)], axis=0)
        initial_sums = graph.op("Expand", self.prior_sums, shape)
        cells = graph.op("Expand", 0, row_count)
        sums = emit_cell_loop(graph, cells, 1, [queries], initial_sums, self._emit_sums)
        target_sums = graph.op("Slice", sums, [0], [-1], [1])
        return graph.op("Div", target_sums, graph.op("Gather", sums, [-1], axis=1))

    def _compute_sums(self, queries: Array, centers: Array) -> Array:
        squared_distances = queries @ centers.T
        nearest = np.argpartition(squared_distances, self.neighbor_count - 1)[:, : self.neighbor_count]
        weights = 1 / (np.sqrt(np.take_along_axis(squared_distances, nearest, axis=1)) + self.distance_offset)
        weights -= weights.min(axis=1, keepdims=True)
        return (weights[:, None] @ self.point_sums[nearest])[:, 0]

    def _emit_sums(self, graph: Graph, cell: str, queries: list[str]) -> str:
        (squared_distances,) = self.table.emit_squared_distances(graph, queries)
        count = graph.constant([self.neighbor_count])
        smallest, nearest = graph.ops("TopK", squared_distances, count, outputs=2, largest=0)
        weights = graph.op("Reciprocal", graph.op("Add", graph.op("Sqrt", smallest), self.distance_offset))
        weights = graph.op("Unsqueeze", graph.op("Sub", weights, graph.op("ReduceMin", weights, [1])), [1])
        sums = graph.op("MatMul", weights, graph.op("Gather", self.point_sums, nearest))
        return graph.op("Squeeze", sums, [1])


class NearestNeighbors(AveragingModel):
    """The "knn" model. Its distance metric is that of a Gaussian process kernel fitted to the targets."""

    defaults: Settings = {
        "neighbours": 24,
        "reach": 0.01,
        "most_points": 16_000,
        "shape": "rough",
        "steps": 40,
        "mixing": 0.0,
        "rate": 0.25,
        "block_rows": 192,
    }
    setting_types: SettingTypes = {
        **KERNEL_SETTING_TYPES,
        "neighbours": PositiveInt,
        "reach": PositiveFloat,
        "most_points": PositiveInt,
    }
    knobs = (Knob("neighbours", (6, 12, 24, 48, 96)), Knob("steps", (0, 20, 40, 80)))

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 50_000)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({"without": TREE_FEATURE_TAGS}, 38 if len(examples) < 20_000 else 90, 0.1)]

    @override
    def fit_regressor(self, train: Data, targets: Array, settings: Settings, effort: Effort) -> Trained:
        design = DesignMatrix.fit(train)
        mean = np.average(targets, axis=0, weights=train.weight)
        rows = np.random.default_rng(effort.seed).permutation(len(targets))[: settings["most_points"]]
        matrix = design.transform(train.x[rows])
        component = fit_kernel(matrix, targets[rows] - mean, settings, effort.share(0.5)).components[-1]
        points, point_indices = np.unique(matrix, axis=0, return_inverse=True)
        weighted = np.column_stack([targets, np.ones(len(targets))]) * normalize_weights(train)[:, None]
        return TrainedNeighbors(
            design,
            CenterTable([component], points),
            point_sums=np.column_stack([np.bincount(point_indices, column) for column in weighted[rows].T]),
            prior_sums=1e-3 * np.append(mean, 1),
            neighbor_count=min(settings["neighbours"] + 1, len(points)),
            distance_offset=settings["reach"],
        )
