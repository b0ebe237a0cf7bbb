"""Maps hashed keys to the rows of a factorisation machine's weight tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.onnx_graph import Graph
from podium_ctr.sparse.hashed_rows import FIELD_SIZE, HashedRows


def count_keys(entries: HashedRows) -> pd.Series:
    """Return how often each key occurs in `entries`, indexed by key."""
    return pd.Series(entries.keys[entries.values != 0]).value_counts(sort=False)


@dataclass(frozen=True)
class Vocabulary:
    """Feature ids: first one for each field, which its rare and unknown keys share, then one for each key.

    Attributes:
        field_count: The number of fields.
        keys: The hashed keys that have their own id.
    """

    field_count: int
    keys: Array

    @classmethod
    def from_counts(cls, counts: pd.Series, min_count: int, max_size: int) -> Vocabulary:
        """Return the vocabulary of the most frequent keys.

        Args:
            counts: A result of `count_keys`.
            min_count: The fewest occurrences of a kept key.
            max_size: The most keys to keep.
        """
        kept_counts = (
            counts[counts >= min_count].sort_index().sort_values(ascending=False, kind="stable")[:max_size]
        )
        return cls(count_fields(counts), kept_counts.index.to_numpy(np.int32))

    @cached_property
    def field_indices(self) -> Array:
        """The field of each feature id."""
        return np.concatenate([np.arange(self.field_count), self.keys // FIELD_SIZE]).astype(np.int16)

    def encode_entries(self, entries: HashedRows) -> tuple[Array, Array]:
        """Return feature ids and L2-normalised values, each [N, S]. Unknown fields of `entries` get 0."""
        fields = entries.keys // FIELD_SIZE
        indices = pd.Index(self.keys).get_indexer(entries.keys.ravel()).reshape(fields.shape)
        ids = np.where(indices < 0, np.minimum(fields, self.field_count - 1), indices + self.field_count)
        values = entries.values * (fields < self.field_count)
        norms = np.sqrt(np.square(values, dtype=np.float64).sum(axis=1, keepdims=True))
        return ids.astype(np.int32, order="C"), (values / (norms + 1e-30)).astype(np.float32, order="C")

    def emit(self, graph: Graph, keys: str, values: str) -> tuple[str, str]:
        """Add `encode_entries` to `graph` for int64 `keys` and float64 `values`, and return both outputs."""
        fields = graph.op("Div", keys, FIELD_SIZE)
        known = np.append(self.keys.astype(np.int64), -1)  # ONNX refuses an empty table.
        row_ids = np.arange(len(known)) + self.field_count
        indices = graph.op(
            "LabelEncoder", keys, keys_tensor=known, values_tensor=row_ids, default_tensor=np.array([0])
        )
        ids = graph.op(
            "Where", graph.op("Equal", indices, 0), graph.op("Min", fields, self.field_count - 1), indices
        )
        values = graph.op("Mul", values, graph.cast(graph.op("Less", fields, self.field_count), np.float64))
        norms = graph.op("Sqrt", graph.op("ReduceSumSquare", values, [1]))
        return ids, graph.cast(graph.op("Div", values, graph.op("Add", norms, 1e-30)), np.float32)


def count_fields(counts: pd.Series) -> int:
    """Return the number of fields among the keys of `counts`, a result of `count_keys`."""
    return int(counts.index.to_numpy(np.int64).max(initial=0)) // FIELD_SIZE + 1
