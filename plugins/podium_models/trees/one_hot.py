"""Trains trees on indicators of small categories, whose ordinal codes need two splits to isolate a value."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.examples import Examples
from podium.expressions import Column
from podium.features import Feature
from podium.models import Data, Scorer, Trained
from podium.onnx_graph import Graph

VALUE_COUNTS = range(3, 11)
"""A category is expanded if its number of values is in this range."""
MAX_INDICATORS = 400
MIN_COLUMN_FRACTION = 0.3
SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class OneHotEncoding:
    """Replaces some columns of a matrix by indicators, which follow the other columns.

    Attributes:
        kept_columns: The indexes of the other columns, [K].
        columns: The index of the column that each indicator tests, [H].
        values: The float32 value that each tests for, [H].
    """

    kept_columns: Array
    columns: Array
    values: Array

    @classmethod
    def fit(cls, train: Data) -> OneHotEncoding:
        """Return the encoding of the small categories among the features of `train`."""
        columns: list[int] = []
        values: list[float] = []
        for index in (index for index, feature in enumerate(train.features) if feature.levels):
            distinct = np.unique(train.x[:, index])
            if len(distinct) in VALUE_COUNTS and len(values) + len(distinct) <= MAX_INDICATORS:
                columns += [index] * len(distinct)
                values += distinct.tolist()
        kept_columns = np.setdiff1d(np.arange(train.x.shape[1]), columns)
        return cls(kept_columns, np.array(columns, np.int64), np.array(values, np.float32))

    def transform(self, data: Data) -> Data:
        """Return `data` with the matrix [N, K + H], and with its features."""
        x = np.hstack([data.x[:, self.kept_columns], data.x[:, self.columns] == self.values])
        names = (
            f"{data.features[index].name} = {value:g}"
            for index, value in zip(self.columns, self.values, strict=True)
        )
        features = [data.features[index] for index in self.kept_columns]
        return replace(data, x=x, features=features + [Feature(name, Column(name)) for name in names])


@dataclass(frozen=True)
class OneHotScorer:
    """Applies `scorer` to the matrix that `encoding` gives."""

    encoding: OneHotEncoding
    scorer: Scorer

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to raw scores, [N, width]."""
        codes = graph.op("Gather", x, self.encoding.columns, axis=1)
        matrix = graph.cast(graph.op("Equal", codes, self.encoding.values), np.float32)
        if len(kept_columns := self.encoding.kept_columns):
            matrix = graph.op("Concat", graph.op("Gather", x, kept_columns, axis=1), matrix, axis=1)
        return self.scorer.emit(graph, matrix)


class TrainedOneHot(Trained):
    """Applies `trained` to the matrix that `encoding` gives."""

    def __init__(self, encoding: OneHotEncoding, trained: Trained) -> None:
        self.encoding = encoding
        self.trained = trained
        self.rounds = trained.rounds
        self.tolerance = trained.tolerance

    @override
    def predict(self, data: Data) -> Array:
        return self.trained.predict(self.encoding.transform(data))

    @override
    def export(self) -> Scorer:
        return OneHotScorer(self.encoding, self.trained.export())


def fit_on_indicators(
    fit: Callable[[Data, Data | None], Trained], train: Data, valid: Data | None
) -> Trained:
    """Call `fit` on `train` and `valid` with their small categories one-hot encoded."""
    encoding = OneHotEncoding.fit(train)
    if not len(encoding.columns):
        return fit(train, valid)
    return TrainedOneHot(encoding, fit(encoding.transform(train), valid and encoding.transform(valid)))


def has_many_small_categories(examples: Examples) -> bool:
    """Return whether at least `MIN_COLUMN_FRACTION` of the columns of `examples` would be expanded."""
    samples = (sample_by_stride(examples.columns[name], SAMPLE_ROWS) for name in examples.named("category"))
    count = sum(len(pd.unique(sample)) in VALUE_COUNTS for sample in samples)
    return count >= max(MIN_COLUMN_FRACTION * len(examples.roles), 1)
