"""Converts contribution tensors to the table that `podium explain` writes."""

import numpy as np
import pandas as pd

from podium.arrays import Rows
from podium.errors import InputError, suggest_name
from podium.manifest import Manifest
from podium.schema import find_column


def list_output_names(manifest: Manifest) -> list[str]:
    """Return the name of each column of the tensor `prediction` of `manifest`: a class or a target."""
    return manifest.classes if _is_multiclass(manifest) else manifest.answer.columns


def check_output_name(manifest: Manifest, output: str | None) -> None:
    """Raise InputError unless `output` is None or one of `list_output_names(manifest)`."""
    names = list_output_names(manifest)
    if output is not None and output not in names:
        kind = "class" if _is_multiclass(manifest) else "target"
        raise InputError(f"output={output!r} is not a {kind} of this model. {suggest_name(output, names)}")


def build_explanation_table(
    manifest: Manifest, frame: pd.DataFrame, tensors: Rows, output: str | None
) -> pd.DataFrame:
    """Return the table that `Bundle.explain` documents.

    Args:
        manifest: The bundle's manifest.
        frame: The N explained rows.
        tensors: The result of `Bundle.compute_contributions` for them.
        output: The class or target to explain, or None for the default.
    """
    names = list_output_names(manifest)
    base_values = tensors["base_value"].reshape(len(frame), len(names))
    contributions = tensors["contributions"].reshape(len(frame), len(manifest.inputs), len(names))
    rows = np.arange(len(frame))
    if output is not None:
        parts = np.full(len(frame), names.index(output))
    elif _is_multiclass(manifest):
        parts = (base_values + contributions.sum(axis=1)).argmax(axis=1)
    else:
        rows, parts = np.divmod(np.arange(len(frame) * len(names)), len(names))

    table = {}
    id_column = manifest.answer.id and find_column(frame, manifest.answer.id)
    if id_column:
        table[manifest.answer.id] = frame[id_column].array[rows]
    if output is None and len(names) > 1:
        table["output"] = np.array(names, object)[parts]
    table["base_value"] = base_values[rows, parts]
    input_indices = {find_column(frame, column.name): index for index, column in enumerate(manifest.inputs)}
    for name in frame.columns:
        index = input_indices.get(name)
        if index is not None or name != id_column:
            key = name
            while key in table:
                key += "_contribution"
            table[key] = np.zeros(len(rows)) if index is None else contributions[rows, index, parts]
    return pd.DataFrame(table, index=frame.index[rows])


def _is_multiclass(manifest: Manifest) -> bool:
    return len(manifest.classes) > 2
