"""Kernel ridge regression: exact on small tables, and Nystrom followed by local solves on large ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.models import Data, Knob, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import NonNegativeInt, PositiveFloat, PositiveInt, SettingTypes
from podium_models.calibration import AveragingModel
from podium_models.heuristics import (
    COLUMN_SHARE_KNOB,
    MAX_SMALL_ROWS,
    MIN_MEDIUM_ROWS,
    POWER_KNOB,
    TREE_FEATURE_TAGS,
    check_row_limit,
    has_few_rows,
    has_many_columns,
    has_skewed_target,
    is_plain_table,
    suits_kernel,
)
from podium_models.kernels.lengthscales import KERNEL_SETTING_TYPES, fit_kernel
from podium_models.kernels.solver import KernelExpansion, KernelSolver, emit_expansions
from podium_models.kernels.warp import Warp
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_models.preprocessing.scaling import normalize_weights

MIN_CENTERS = 128
ROWS_PER_WARP_STEP = 55
MIN_WARP_STEPS = 80
MAX_WARP_STEPS = 500


@dataclass
class TrainedKernelRidge(Trained):
    """A trained kernel ridge regression, which is also its own `Scorer`.

    Attributes:
        design: Builds the kernels' input.
        mean: The mean target, [width].
        expansions: The terms that are added to the mean.
        warp: Transforms the result of `design`.
    """

    design: DesignMatrix
    mean: Array
    expansions: list[KernelExpansion]
    warp: Warp | None = None

    @override
    def predict(self, data: Data) -> Array:
        matrix = self.design.transform(data.x)
        matrix = self.warp.transform(matrix) if self.warp else matrix
        return self.mean + sum(expansion.predict(matrix) for expansion in self.expansions)

    @override
    def export(self) -> TrainedKernelRidge:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to predicted targets, [N, width]."""
        matrix = self.design.emit(graph, x)
        matrix = self.warp.emit(graph, matrix) if self.warp else matrix
        shape = graph.op("Concat", graph.op("Shape", matrix, end=1), [len(self.mean)], axis=0)
        return emit_expansions(graph, self.expansions, matrix, graph.op("Expand", self.mean, shape))


class KernelRidge(AveragingModel):
    """The "kernel" model: a Gaussian process's posterior mean, with fitted lengthscales and noise."""

    defaults: Settings = {
        "shape": "both",
        "steps": 120,
        "warp_steps": 0,
        "mixing": 0.3,
        "ramps": 0,
        "ridge": 1.0,
        "rate": 0.25,
        "block_rows": 256,
        "exact_rows": 4500,
        "centres": 600,
        "cell_rows": 800,
        "local_rows": 40_000,
    }
    setting_types: SettingTypes = {
        **KERNEL_SETTING_TYPES,
        "warp_steps": NonNegativeInt,
        "ramps": NonNegativeInt,
        "ridge": PositiveFloat,
        "exact_rows": NonNegativeInt,
        "centres": PositiveInt,
        "cell_rows": PositiveInt,
        "local_rows": NonNegativeInt,
    }
    averages_refits = True
    scale_factors: Mapping[str, float] = {
        "block_rows": 1.4,
        "steps": 1.7,
        "warp_steps": 2.5,
        "cell_rows": 1.6,
    }
    knobs = (
        Knob("ridge", (0.25, 0.5, 1.0, 2.0, 4.0)),
        Knob("steps", (40, 80, 120, 200, 320, 480)),
        Knob("warp_steps", (0, 80, 200, 500, 1000)),
        Knob("mixing", (0.0, 0.15, 0.3, 0.6)),
        Knob("ramps", (0, 4, 8)),
        Knob("block_rows", (128, 256, 384, 576)),
        Knob("shape", ("smooth", "both", "rough")),
        Knob("cell_rows", (800, 1280, 2000)),
        POWER_KNOB,
        COLUMN_SHARE_KNOB,
    )

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 200_000)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        rank = 3 if suits_kernel(examples) else 5 if len(examples) < 5000 else 56
        if is_plain_table(examples):
            return _build_table_recipes(examples, rank)
        if examples.time is not None:  # A kernel does not extrapolate in time.
            rank += 28
        small = {"shape": "rough", "steps": 60, "block_rows": 160} if has_few_rows(examples) else {}
        alternative = {"shape": "smooth" if small else "rough", "steps": 200, "seed": 2}
        return [
            Recipe({"without": TREE_FEATURE_TAGS, **small}, rank, 0.35),
            Recipe({"seed": 1}, rank + 18, 0.3),
            Recipe({"without": TREE_FEATURE_TAGS, **alternative}, rank + 30),
        ]

    @override
    def fit_regressor(self, train: Data, targets: Array, settings: Settings, effort: Effort) -> Trained:
        design = DesignMatrix.fit(train, settings["ramps"])
        mean = np.average(targets, axis=0, weights=train.weight)
        order = np.random.default_rng(effort.seed).permutation(len(targets))
        matrix = design.transform(train.x[order])
        centered_targets = targets[order] - mean
        kernel = fit_kernel(matrix, centered_targets, settings, effort.share(0.5))
        matrix = kernel.warp.transform(matrix) if kernel.warp else matrix
        weights = np.maximum(normalize_weights(train)[order], 1e-9)
        noise_variances = settings["ridge"] * kernel.noise_variance / weights
        solver = KernelSolver(kernel.components, matrix, noise_variances.astype(np.float64))
        expansions = _fit_expansions(solver, centered_targets, settings, effort)
        return TrainedKernelRidge(design, mean, expansions, kernel.warp)


def _build_table_recipes(examples: Examples, rank: float) -> list[Recipe]:
    """Return recipes from `rank` on. Their lengthscales differ, so their blend beats each one."""
    plain = {"without": TREE_FEATURE_TAGS}
    quick = plain | {"shape": "rough", "steps": 60, "block_rows": 160}
    unmixed = plain | {"ramps": 8, "mixing": 0.0, "steps": 90, "block_rows": 200, "seed": 1}
    warp_step_count = int(np.clip(len(examples) // ROWS_PER_WARP_STEP, MIN_WARP_STEPS, MAX_WARP_STEPS))
    warped = {"steps": 90, "block_rows": 160, "warp_steps": warp_step_count}
    if len(examples) < MAX_SMALL_ROWS or has_few_rows(examples):
        recipes = [
            Recipe(quick, rank, 0.35),
            Recipe(unmixed, rank + 10),
            Recipe(plain | {"seed": 2}, rank + 14, 0.3),
            Recipe(quick | {"ramps": 4, "mixing": 0.0, "seed": 3}, rank + 20),
        ]
    elif len(examples) < MIN_MEDIUM_ROWS:
        recipes = [
            Recipe(plain, rank, 0.45),
            Recipe(plain | warped | {"seed": 3}, rank + 7, 0.35),
            Recipe(unmixed, rank + 15, 0.35),
            Recipe(plain | {"shape": "rough", "seed": 2}, rank + 22, 0.35),
        ]
    else:
        # With many rows, the solve costs more than the lengthscales, so a longer fit of those is cheap.
        thorough = {"steps": 240, "block_rows": 320}
        recipes = [
            Recipe(plain | warped | ({"power": 0.3} if has_skewed_target(examples) else {}), rank, 0.5),
            Recipe(plain | thorough | {"seed": 3}, rank + 12, 0.45),
            Recipe(unmixed | thorough, rank + 22, 0.35),
        ]
    recipes.append(Recipe({"seed": 4}, rank + 24, 0.3))
    if not has_few_rows(examples):
        recipes.append(
            Recipe(warped | {"seed": 7}, rank + (8 if len(examples) < MAX_SMALL_ROWS else 20), 0.4)
        )
    if has_skewed_target(examples) and "power" not in recipes[0].settings:
        recipes.append(Recipe({**recipes[0].settings, "power": 0.2, "seed": 5}, rank + 13, 0.45))
    if has_many_columns(examples):
        recipes.append(Recipe(quick | {"column_share": 0.6, "seed": 6}, rank + 55))
    return recipes


def _fit_expansions(
    solver: KernelSolver, targets: Array, settings: Settings, effort: Effort
) -> list[KernelExpansion]:
    """Return the most accurate solution that the settings and the deadline allow."""
    row_count = len(targets)
    center_count = effort.decide("center_count", lambda: _select_center_count(row_count, settings, effort))
    if center_count is None:
        return [solver.solve_exact(targets)]
    nystrom = solver.solve_nystrom(targets, center_count, effort.share(0.6))
    if row_count > settings["local_rows"] or effort.should_stop("kernel_expansion"):
        return [nystrom]
    residuals = targets - nystrom.predict(solver.matrix, np.float32)
    return [nystrom, solver.solve_local(residuals, min(settings["cell_rows"], row_count), effort)]


def _select_center_count(row_count: int, settings: Settings, effort: Effort) -> int | None:
    """Return the Nystrom center count that fits in the remaining time, or None if an exact solve fits."""
    product_count = max(effort.remaining, 0) * _measure_products_per_second(effort)
    if row_count <= max(min(settings["exact_rows"], (4 * product_count) ** (1 / 3)), MIN_CENTERS):
        return None
    return int(min(settings["centres"], max((product_count / row_count / 4) ** 0.5, MIN_CENTERS)))


def _measure_products_per_second(effort: Effort) -> float:
    matrix = np.ones((400, 400))
    start_time = effort.now()
    matrix @ matrix
    return 400**3 / max(effort.now() - start_time, 1e-5)
