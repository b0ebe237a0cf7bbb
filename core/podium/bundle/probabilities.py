"""Class probabilities as a table, whatever the submission of the task's metric holds."""

from typing import Protocol

import numpy as np
import pandas as pd

from podium.arrays import Rows
from podium.bundle.submission import build_request
from podium.errors import InputError
from podium.manifest import Manifest
from podium.schema import find_column


class Predictor(Protocol):
    """A bundle, or a client of a served bundle."""

    @property
    def manifest(self) -> Manifest:
        """The description of the inputs and outputs."""

    def score(self, rows: Rows, /) -> Rows:
        """Return the output tensors for the request `rows`."""


def predict_probabilities(predictor: Predictor, frame: pd.DataFrame) -> pd.DataFrame:
    """Predict class probabilities, before any threshold or cut point.

    Args:
        predictor: Scores the rows.
        frame: N rows with the columns of the task's test file.

    Returns:
        N rows: the id, and a column for each class, named by its label. With several targets, each target
        has one column, which holds the probability of the positive class.

    Raises:
        InputError: The task is not a classification.
    """
    manifest = predictor.manifest
    answer = manifest.answer
    if not manifest.classes or answer.output == "items":
        raise InputError(
            f"Class probabilities need a classification, but the model has kind={manifest.kind!r} and "
            f"metric={manifest.metric!r}. Predict without probabilities."
        )
    probabilities = predictor.score(build_request(manifest, frame))["prediction"]
    is_multi_target = probabilities.ndim == 2 and len(manifest.classes) == 2
    if probabilities.ndim == 1:
        probabilities = np.column_stack([1 - probabilities, probabilities])
    table = pd.DataFrame(probabilities, frame.index, answer.columns if is_multi_target else manifest.classes)
    if answer.id and (id_column := find_column(frame, answer.id)):
        table.insert(0, answer.id, frame[id_column], allow_duplicates=True)
    return table
