"""Encodes the node table, or a request, as one feature matrix, and scales it."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from podium.arrays import Array, sample_by_stride
from podium.categories import restore_spelling
from podium.parsing import DECIMAL_COMMA, NUMBER_STYLE_KEY
from podium.precision import Shift, fit_shift
from podium.schema import infer_types, to_rows
from podium.state import stored_as
from podium_graph.data.adjacency import MAX_MAGNITUDE

MAX_LEVELS = 32
MIN_SPARSE_COLUMNS = 64
MAX_SPARSE_DENSITY = 0.25
MAX_SAMPLE_ROWS = 20_000
SOFT_CLIP_THRESHOLD = 2.0
"""Standard deviations, beyond which a scaled dense feature grows only logarithmically."""

type Matrix = Array | sparse.csr_array


@dataclass(frozen=True)
class NodeSchema:
    """The feature columns of the node table.

    Attributes:
        numeric_columns: The names of the numeric columns, in table order.
        category_levels: The levels to one-hot encode, by the name of each categorical column.
        shifts: The transform of each numeric column whose values float32 would merge.
        styles: The style of each categorical column that a request may spell differently, such as booleans.
    """

    numeric_columns: Annotated[list[str], stored_as("numbers")]
    category_levels: Annotated[dict[str, list[str]], stored_as("categories")]
    shifts: Annotated[dict[str, Shift], stored_as("shifts")] = field(default_factory=dict)
    styles: Annotated[dict[str, str], stored_as("styles")] = field(default_factory=dict)

    @property
    def feature_names(self) -> list[str]:
        """The names of the F encoded features: the numeric columns, then the one-hot indicators."""
        indicators = [f"{name}={level}" for name, levels in self.category_levels.items() for level in levels]
        return [*self.numeric_columns, *indicators]

    def encode_features(self, numbers: Array, categories: Array) -> Array:
        """Return the [N, F] float32 feature matrix.

        Args:
            numbers: [N, numeric columns] floats, with NaN for missing.
            categories: [N, categorical columns] strings.
        """
        indicators = []
        for values, (name, levels) in zip(categories.T, self.category_levels.items(), strict=True):
            normalized = restore_spelling(values, self.styles[name]) if name in self.styles else values
            indicators.append(normalized[:, None] == np.array(levels, object))
        numbers = np.clip(numbers, -MAX_MAGNITUDE, MAX_MAGNITUDE)
        for name, shift in self.shifts.items():
            index = self.numeric_columns.index(name)
            numbers[:, index] = shift.apply(numbers[:, index])
        return np.hstack([numbers, *indicators], dtype=np.float32)


def read_node_features(frame: pd.DataFrame, categorical: list[str]) -> tuple[NodeSchema, Array]:
    """Infer the schema of a node table and encode its features.

    Args:
        frame: The node table without its id column.
        categorical: The columns to read as categories even if they hold numbers.

    Returns:
        The schema and the [N, F] float32 feature matrix.
    """
    # Columns that cast to float skip type inference, since there may be thousands of them.
    floats = {name: None if name in categorical else _cast_to_float(column) for name, column in frame.items()}
    inferred = infer_types(frame[[name for name in floats if floats[name] is None]], categories=categorical)
    if DECIMAL_COMMA in {frame.attrs.get(NUMBER_STYLE_KEY), *(column.style for column in inferred)}:
        # In a file with decimal commas, the period in "1.222" is a thousands separator.
        all_types = infer_types(frame, categories=categorical)
        inferred += [column for column in all_types if column.style == DECIMAL_COMMA]
    columns = {
        name: values for name, values in (floats | to_rows(frame, inferred)).items() if values is not None
    }
    numbers = {name: values for name, values in columns.items() if values.dtype != object}
    categories = {name: values for name, values in columns.items() if values.dtype == object}
    shifts = {name: shift for name, values in numbers.items() if (shift := fit_shift(values))}
    styles = {column.name: column.style for column in inferred if column.name in categories and column.style}
    levels = {name: _find_frequent_levels(values) for name, values in categories.items()}
    schema = NodeSchema(list(numbers), levels, shifts, styles)
    blocks = (
        np.array([*block.values()]).reshape(len(block), len(frame)).T for block in (numbers, categories)
    )
    return schema, schema.encode_features(*blocks)


def _cast_to_float(column: pd.Series) -> Array | None:
    if types.is_string_dtype(column):
        try:
            column = column.astype("float64[pyarrow]")
        except ValueError:
            return None
    return column.to_numpy(np.float64, na_value=np.nan) if types.is_numeric_dtype(column) else None


def _find_frequent_levels(values: Array) -> list[str]:
    counts = pd.Series(values).value_counts()
    return list(counts.index[counts > 1][:MAX_LEVELS])


@dataclass(frozen=True)
class FeatureScaler:
    """Standardizes dense features, or applies IDF weights and L2 row normalization to sparse ones.

    Attributes:
        is_sparse: Whether `transform` returns a sparse matrix.
        mean: [F] value subtracted from each dense feature. Empty for sparse features.
        factor: [F] multiplier of each feature.
    """

    is_sparse: bool
    mean: Annotated[Array, stored_as("centre")]
    factor: Annotated[Array, stored_as("factor")]

    @classmethod
    def fit(cls, features: Array) -> FeatureScaler:
        """Return the scaler for [N, F] `features`, which is sparse if they are wide and mostly zero."""
        nonzero_counts = np.count_nonzero(np.abs(features) > 0, axis=0)
        node_count, feature_count = features.shape
        if feature_count > MIN_SPARSE_COLUMNS and nonzero_counts.mean() < MAX_SPARSE_DENSITY * node_count:
            idf = np.sqrt(np.log(1 + node_count / (1 + nonzero_counts)))
            max_abs = np.fmax.reduce(np.abs(features), axis=0, initial=0)
            return cls(True, np.zeros(0), np.divide(idf, max_abs, np.zeros_like(idf), where=max_abs > 0))
        sample = pd.DataFrame(sample_by_stride(features, MAX_SAMPLE_ROWS), dtype=np.float64)
        std = sample.std().to_numpy()
        factor = np.divide(1, std, np.zeros_like(std), where=std > 0)
        return cls(False, sample.mean().fillna(0).to_numpy(), factor)

    def transform(self, features: Array) -> Matrix:
        """Return [N, F] `features` scaled, as float32 with 0 for missing values."""
        if not self.is_sparse:
            z_scores = np.nan_to_num((features - self.mean) * self.factor, copy=False)
            return (SOFT_CLIP_THRESHOLD * np.arcsinh(z_scores / SOFT_CLIP_THRESHOLD)).astype(np.float32)
        matrix = sparse.csr_array(features)
        values = np.nan_to_num(matrix.data * self.factor[matrix.indices])
        row_indices = np.repeat(np.arange(len(features)), np.diff(matrix.indptr))
        row_norms = np.sqrt(np.bincount(row_indices, values**2, len(features)))
        matrix.data = (values / np.maximum(row_norms[row_indices], 1e-30)).astype(np.float32)
        return matrix
