"""Extends a student's training rows with synthetic rows that an ensemble labels.

The teachers of a fold are their models of the same fold, so no validation row reaches the student.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from podium.arrays import Array, Rows, iterate_batches, take_rows
from podium.bundle.runtime import create_runtime
from podium.engine.context.run_context import RunContext
from podium.engine.training.trial import Trial
from podium.expressions import Expr
from podium.features import evaluate_matrix
from podium.models import Data
from podium.onnx_graph import Graph

SYNTHETIC_ROWS_PER_ROW = 4
MAX_SYNTHETIC_ROWS = 30_000
SWAP_PROBABILITY = 0.25
"""The probability that a synthetic row takes a column from another row than its source."""
MAX_REFIT_TEACHER_FOLDS = 3
BATCH_ROWS = 4096


def add_synthetic_rows(
    context: RunContext, student: Trial, fold: int, train: Data, formulas: Sequence[Expr]
) -> Data:
    """Return the training rows of a student's fold, followed by synthetic rows.

    Args:
        context: Its store has the teachers' fold models.
        student: A trial that has teachers.
        fold: The fold's index. A refit, which has no validation rows, divides its rows among several folds.
        train: The fold's training rows.
        formulas: The fitted expression of each column of `train.x`.
    """
    rng = np.random.default_rng([context.seed, fold])
    columns = dict(train.examples.columns)
    for teacher, _ in student.list_teachers():
        columns = context.get_stage(teacher.stage_key).known.examples.columns | columns
    row_count = min(SYNTHETIC_ROWS_PER_ROW * len(train.y), MAX_SYNTHETIC_ROWS)
    sources, donors = rng.integers(len(train.y), size=(2, row_count))
    rows = {
        name: values[train.rows[np.where(rng.random(row_count) < SWAP_PROBABILITY, donors, sources)]]
        for name, values in columns.items()
    }
    folds = [fold]
    if fold == context.split.refit_fold:
        folds = list(range(len(context.split.folds)))[-MAX_REFIT_TEACHER_FOLDS:]
    parts = np.array_split(np.arange(row_count), len(folds))
    predictions = np.vstack(
        [
            _predict_teachers(context, student, teacher_fold, take_rows(rows, part))
            for teacher_fold, part in zip(folds, parts, strict=True)
        ]
    )[:, : train.examples.width]
    indexes, targets, weights = _encode_predictions(predictions, train.examples.problem, rng)
    positions = np.concatenate([np.arange(len(train.y)), sources[indexes]])
    row_weights = 1 if train.weight is None else train.weight[positions]
    return replace(
        train,
        x=np.vstack([train.x, evaluate_matrix(formulas, rows)[indexes]]),
        y=np.concatenate([train.y, targets.astype(train.y.dtype)]),
        weight=row_weights * np.concatenate([np.ones(len(train.y)), weights]),
        rows=train.rows[positions],
    )


def _predict_teachers(context: RunContext, student: Trial, fold: int, rows: Rows) -> Array:
    """Return the weighted mean, [N, width], of the teachers' models of `fold` on the input columns `rows`."""
    graph = Graph(rows)
    width = context.get_stage(student.stage_key).known.examples.width
    terms = []
    for teacher, weight in student.list_teachers():
        model = context.store.get(teacher.get_model_key(fold))
        scores = model.emit_from_columns(graph, context.store.get(model.formulas_key))
        terms.append(graph.op("Mul", graph.op("Slice", scores, [0], [width], [1]), weight))
    outputs = {"scores": (reduce(partial(graph.op, "Add"), terms), np.zeros((1, width)))}
    runtime = create_runtime(graph.finish(outputs).SerializeToString())
    scores = np.vstack([runtime(batch)["scores"] for batch in iterate_batches(rows, BATCH_ROWS)])
    # The runtimes differ in the last digits, which must not change a replay.
    return scores.astype(np.float32).astype(np.float64)


def _encode_predictions(
    predictions: Array, problem: str, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Express `predictions`, [N, width], as the row indexes, targets and weights that any model accepts.

    A row of probabilities becomes its most probable class and a random other one. Each class's expected
    weight is its probability.
    """
    indexes = np.arange(len(predictions))
    if problem == "regression":
        return indexes, predictions[:, 0], np.ones(len(indexes))
    probabilities = np.hstack([1 - predictions, predictions]) if problem == "binary" else predictions.copy()
    first_classes, first_weights = probabilities.argmax(axis=1), probabilities.max(axis=1).clip(max=1)
    # The largest sum of a log-probability and Gumbel noise is a sample of the distribution.
    noisy = np.log(np.maximum(probabilities, 1e-300)) + rng.gumbel(size=probabilities.shape)
    noisy[indexes, first_classes] = -np.inf
    classes = np.concatenate([first_classes, noisy.argmax(axis=1)])
    return np.tile(indexes, 2), classes, np.concatenate([first_weights, 1 - first_weights])
