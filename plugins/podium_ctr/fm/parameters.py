"""A trained factorisation machine as plain arrays, with its NumPy and ONNX prediction."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from podium.arrays import Array
from podium.onnx_graph import Graph
from podium_ctr.fm.vocabulary import Vocabulary
from podium_ctr.sparse.hashed_rows import HashedRows

MAX_PAIRS = 45
CHUNK_CELLS = 1 << 19


@dataclass(frozen=True)
class FMParameters:
    """The weights of an FM or FFM with V feature ids and F fields.

    Attributes:
        vocabulary: The feature ids.
        vectors: [V, F, k] for FFM, with a vector for each other field; [V, 1, k] for FM.
        linear: Linear weights [V].
        intercept: The constant term of the score.
        scale: The factor of all other terms, which restores the target's scale.
    """

    vocabulary: Vocabulary
    vectors: Array
    linear: Array
    intercept: float
    scale: float = 1.0

    @cached_property
    def _readout(self) -> Array:
        """The matrix from the fields' [F * F] products to the score and the hidden factors.

        A factor is the interaction of a pair of fields or, above `MAX_PAIRS`, all interactions of one field.
        """
        fields = self.vocabulary.field_count
        first, second = np.indices((fields, fields)).reshape(2, -1)
        pairs = np.unique(
            np.minimum(first, second) * fields + np.maximum(first, second), return_inverse=True
        )[1]
        factor = pairs if pairs.max() < MAX_PAIRS else first
        return np.column_stack([np.full(len(factor), self.scale), np.eye(factor.max() + 1)[factor]]) / 2

    @cached_property
    def _unary_terms(self) -> Array:
        """[2, V]: each feature's linear weight and its self-interaction."""
        own_field = self.vocabulary.field_indices if self.vectors.shape[1] > 1 else 0
        return np.stack(
            [self.linear, np.square(self.vectors[np.arange(len(self.linear)), own_field]).sum(axis=1)]
        )

    def predict(self, entries: HashedRows) -> Array:
        """Return [N, 1 + H] for `entries`: the raw score, and then H hidden factors."""
        ids, values = self.vocabulary.encode_entries(entries)
        chunk_rows = CHUNK_CELLS // (ids.shape[1] * self.vectors[0].size) + 1
        starts = range(0, max(len(ids), 1), chunk_rows)
        return np.vstack(
            [
                self._predict_chunk(ids[start : start + chunk_rows], values[start : start + chunk_rows])
                for start in starts
            ]
        )

    def _predict_chunk(self, ids: Array, values: Array) -> Array:
        fields = self.vocabulary.field_count
        _, vector_count, size = self.vectors.shape
        field_values = (
            np.eye(fields, dtype=np.float32)[self.vocabulary.field_indices[ids]].transpose(0, 2, 1)
            * values[:, None]
        )
        pooled = (field_values @ self.vectors.reshape(-1, vector_count * size)[ids]).reshape(
            -1, fields, vector_count, size
        )
        products = np.einsum("nfgk,ngfk->nfg", pooled, pooled).reshape(-1, fields * fields)
        products[:, :: fields + 1] -= (field_values @ (values * self._unary_terms[1, ids])[..., None])[..., 0]
        outputs = products @ self._readout
        outputs[:, 0] += self.intercept + self.scale * (values * self._unary_terms[0, ids]).sum(axis=1)
        return outputs

    def emit(self, graph: Graph, keys: str, values: str) -> str:
        """Add `predict` to `graph` for int64 `keys` and float64 `values` [N, S], and return its output."""
        ids, values = self.vocabulary.emit(graph, keys, values)
        fields = graph.op("Gather", self.vocabulary.field_indices.astype(np.int32), ids)
        field_range = np.arange(self.vocabulary.field_count, dtype=np.int32)[:, None]
        is_in_field = graph.cast(
            graph.op("Equal", graph.op("Unsqueeze", fields, [1]), field_range), np.float32
        )
        field_values = graph.op("Mul", is_in_field, graph.op("Unsqueeze", values, [1]))
        linear, squares = (
            graph.op("Mul", values, graph.op("Gather", table, ids)) for table in self._unary_terms
        )
        squares = graph.op(
            "Squeeze", graph.op("MatMul", field_values, graph.op("Unsqueeze", squares, [2])), [2]
        )
        readout = self._readout.astype(np.float32)
        outputs = graph.op("MatMul", self._emit_products(graph, field_values, ids), readout)
        outputs = graph.op("Sub", outputs, graph.op("MatMul", squares, readout[:: len(field_range) + 1]))
        linear_score = graph.op("Mul", graph.cast(graph.op("ReduceSum", linear, [1]), np.float64), self.scale)
        is_score = np.eye(readout.shape[1])[0]
        return graph.op(
            "Add",
            graph.cast(outputs, np.float64),
            graph.op("Mul", graph.op("Add", linear_score, self.intercept), is_score),
        )

    def _emit_products(self, graph: Graph, field_values: str, ids: str) -> str:
        fields = self.vocabulary.field_count
        id_count, vector_count, size = self.vectors.shape
        pooled = graph.op("MatMul", field_values, graph.op("Gather", self.vectors.reshape(id_count, -1), ids))
        if vector_count == 1:
            products = graph.op("MatMul", pooled, graph.op("Transpose", pooled, perm=[0, 2, 1]))
        else:
            pooled = graph.op("Reshape", pooled, [-1, fields, fields, size])
            elementwise = graph.op("Mul", pooled, graph.op("Transpose", pooled, perm=[0, 2, 1, 3]))
            products = graph.op(
                "MatMul", graph.op("Reshape", elementwise, [-1, size]), np.ones((size, 1), np.float32)
            )
        return graph.op("Reshape", products, [-1, fields * fields])
