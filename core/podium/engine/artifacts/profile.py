"""Stores the training profile of a run's bundle."""

import numpy as np

from podium.arrays import Array
from podium.bundle import Bundle
from podium.bundle.profile import PROFILE_FILENAME, build_profile
from podium.engine.artifacts.writers import write_json
from podium.engine.ensemble.fitting import FittedBlend
from podium.examples import Examples
from podium.manifest import Input


def write_profile(bundle: Bundle, fitted: FittedBlend, rows: Array, validation_score: float) -> None:
    """Write profile.json into the directory of `bundle`.

    Args:
        bundle: The exported ensemble.
        fitted: Supplies the training rows and their out-of-fold predictions.
        rows: The indices of the examples that have such predictions.
        validation_score: The reported score.
    """
    manifest = bundle.manifest
    examples = fitted.examples
    # In the other domains, an example is not a request's row, and its columns are features.
    has_request_rows = bundle.registry.get("domains", manifest.kind).is_explainable
    input_rows = examples.select_representative_rows(np.arange(len(examples) - examples.extra_row_count))
    rows = examples.select_representative_rows(rows)
    inputs = [column for column in manifest.inputs if has_request_rows and _is_unchanged(column, examples)]
    profile = build_profile(
        inputs,
        {column.name: examples.columns[column.name][input_rows] for column in inputs},
        [] if manifest.output_spec.kind == "items" else _list_prediction_columns(fitted, rows),
        examples.task.time,
    )
    profile.validation_score = validation_score
    write_json(profile, bundle.folder / PROFILE_FILENAME, indent=None)


def _is_unchanged(column: Input, examples: Examples) -> bool:
    """Return whether `examples` holds the input `column` in its request's type. A step may replace it."""
    values = examples.columns.get(column.name)
    return (
        values is not None and values.ndim == 1 and values.dtype.kind == ("f" if column.is_numeric else "O")
    )


def _list_prediction_columns(fitted: FittedBlend, rows: Array) -> list[Array]:
    """Return the out-of-fold values of `rows` for each target in turn, and within it for each class."""
    examples = fitted.examples
    predictions = fitted.predictions[rows]
    if examples.problem == "regression":
        predictions = examples.restored(rows, predictions[:, 0])[:, None]
    if examples.part is None:
        return list(predictions.T)
    parts = examples.part[rows]
    return [column for part in range(examples.part.max() + 1) for column in predictions[parts == part].T]
