"""Target encodings of texts: weighted sums over a row's terms, in NumPy and in the ONNX graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import override

import numpy as np
from scipy.sparse import csr_array

from podium.arrays import Array, Rows
from podium.examples import Examples
from podium.expressions import Evaluator, Expr
from podium.features import Feature, Fitted
from podium.inner_folds import InnerFolds
from podium.onnx_graph import Graph
from podium_text.text_columns import NEIGHBOR_COLUMNS, TERM_SCORE_TAG, TEXT_ID_COLUMNS, TextColumns

INNER_FOLD_COUNT = 5
RIDGE_PENALTY = 2.0
RIDGE_ITERATIONS = 8
TEXT_SMOOTHING = 1.0
NEIGHBOR_SMOOTHING = 0.1
MAX_ENCODED_CLASSES = 12
MAX_NONZEROS = 6_000_000
"""If the training rows have more terms than this, an encoder is fitted on a strided sample of them."""


@dataclass(frozen=True)
class TermColumns:
    """A sparse matrix that is stored in two padded columns of shape [N, width].

    Attributes:
        names: The name of the column of ids, in which 0 is padding, and of the column of weights.
        id_count: The number of ids, including 0.
    """

    names: tuple[str, ...]
    id_count: int

    def build_matrix(self, columns: Rows, rows: Array | slice = slice(None)) -> csr_array:
        """Return the `rows` of the prepared `columns` as a matrix [rows, id_count]."""
        ids, weights = (columns[name][rows] for name in self.names)
        is_term = ids > 0
        offsets = np.append(0, np.cumsum(np.count_nonzero(is_term, axis=1))).astype(np.int32)
        return csr_array((weights[is_term], ids[is_term], offsets), (len(ids), self.id_count))

    def multiply_table(self, table: Array, columns: Rows, rows: Array | slice = slice(None)) -> Array:
        """Return `build_matrix(columns, rows)` times `table` [id_count, K], as float64 [rows, K]."""
        return self.build_matrix(columns, rows) @ table.astype(np.float64)

    def emit_product(self, graph: Graph, table: Array) -> str:
        """Add the product with `table` [id_count, K] to `graph`, and return the float64 tensor [N, K]."""
        ids, weights = map(graph.input, self.names)
        effects = graph.cast(graph.op("Gather", table, ids), np.float64)
        weighted = graph.op("Mul", effects, graph.op("Unsqueeze", graph.cast(weights, np.float64), [2]))
        return graph.op("ReduceSum", weighted, [1], keepdims=0)


class TermSum(Expr):
    """The weighted sum of a table's entries over each row's terms.

    Args:
        terms: The ids and weights.
        table: [id_count] the value of each id.
    """

    def __init__(self, terms: TermColumns, table: Array) -> None:
        self.terms = terms
        self.table = table[:, None]
        super().__init__((), terms, self.table)

    @override
    def columns(self) -> set[str]:
        return set(self.terms.names)

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.terms.multiply_table(self.table, rows)[:, 0]

    @override
    def emit(self, graph: Graph) -> str:
        return graph.op("Reshape", self.terms.emit_product(graph, self.table), [-1])


@dataclass(frozen=True)
class _CrossFittedEncoder(ABC):
    """A `Learner` whose training values come from other inner folds, or from earlier rows.

    Attributes:
        terms: The sparse input.
        label: A class index, to encode that class's indicator. None encodes the target itself.
    """

    terms: TermColumns
    label: int | None = None

    @abstractmethod
    def fit_expression(self, matrix: csr_array, rows: Array, residual: Array, weight: Array) -> Expr:
        """Return the encoding fitted on M rows.

        Args:
            matrix: [M, id_count] their terms.
            rows: [M] their example indices.
            residual: [M] their targets minus the mean.
            weight: [M] their weights.
        """

    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        """Fit on the `rows` of `examples`, as `Learner.fit` specifies."""
        matrix = self.terms.build_matrix(examples.columns, rows)
        target = examples.target[rows] if self.label is None else examples.target[rows] == self.label
        weight = np.ones(len(rows)) if examples.fit_weight is None else examples.fit_weight[rows]
        weight = weight / (weight.mean() or 1)

        def fit_subset(indices: Array) -> Expr:
            indices = indices[:: matrix.nnz // MAX_NONZEROS + 1]
            mean = weight[indices] @ target[indices] / (weight[indices].sum() or 1)
            return self.fit_expression(
                matrix[indices], rows[indices], target[indices] - mean, weight[indices]
            )

        folds = InnerFolds.from_examples(examples).merge_folds(rows, INNER_FOLD_COUNT)
        all_indices = np.arange(len(rows))
        out_of_fold = np.zeros(len(rows))
        for first_index in np.unique(folds.fold_ids, return_index=True)[1]:
            is_in_fold = folds.fold_ids == folds.fold_ids[first_index]
            if len(visible := all_indices[folds.can_see(first_index, all_indices)]):
                columns = {name: examples.columns[name][rows[is_in_fold]] for name in self.terms.names}
                out_of_fold[is_in_fold] = Evaluator(columns)(fit_subset(visible))
        return Fitted(fit_subset(all_indices), out_of_fold)

    def build_features(self, name: str, examples: Examples, tag: str) -> list[Feature]:
        """Return the feature `name` with `tag`, or one for each frequent class of multiclass `examples`."""
        if examples.width == 1:
            return [Feature(name, self, frozenset([tag]))]
        labels = np.argsort(-np.bincount(examples.target.astype(int)), kind="stable")[:MAX_ENCODED_CLASSES]
        return [
            Feature(f"{name} for {examples.classes[label]}", replace(self, label=label), frozenset([tag]))
            for label in labels.tolist()
        ]


@dataclass(frozen=True)
class TermRidge(_CrossFittedEncoder):
    """A ridge regression on terms, solved approximately by conjugate gradients.

    Attributes:
        first_id: The first term id to use.
        id_stride: The step between used ids. In a pair, odd ids are shared terms and even ids unshared.
    """

    first_id: int = 1
    id_stride: int = 1

    @override
    def fit_expression(self, matrix: csr_array, rows: Array, residual: Array, weight: Array) -> Expr:
        from scipy.sparse.linalg import LinearOperator, cg

        table = np.zeros(self.terms.id_count, np.float32)
        ids = slice(self.first_id, None, self.id_stride)
        x = matrix[:, ids]
        if x.nnz:
            scale = np.abs(residual).max() or 1
            weight = weight.astype(np.float32)
            shape = (x.shape[1], x.shape[1])
            gram = LinearOperator(
                shape, lambda v: (weight * (x @ v)) @ x + RIDGE_PENALTY * v, dtype=np.float32
            )
            right_hand_side = (weight * residual / scale).astype(np.float32) @ x
            table[ids] = scale * cg(gram, right_hand_side, maxiter=RIDGE_ITERATIONS)[0]
        return TermSum(self.terms, table)


@dataclass(frozen=True)
class TextTargetMean(_CrossFittedEncoder):
    """The smoothed mean target of the training rows that contain either text of a pair."""

    @override
    def fit_expression(self, matrix: csr_array, rows: Array, residual: Array, weight: Array) -> Expr:
        residual_sum, weight_sum = (
            TermSum(self.terms, values @ matrix) for values in (weight * residual, weight)
        )
        return residual_sum / (weight_sum + TEXT_SMOOTHING)


@dataclass(frozen=True)
class NeighborTargetMean(_CrossFittedEncoder):
    """The smoothed mean target of the training rows with the nearest texts. An id is an example index + 1."""

    @override
    def fit_expression(self, matrix: csr_array, rows: Array, residual: Array, weight: Array) -> Expr:
        tables = (
            np.bincount(rows + 1, values, self.terms.id_count) for values in (weight * residual, weight)
        )
        residual_sum, weight_sum = (TermSum(self.terms, table) for table in tables)
        return residual_sum / (weight_sum + NEIGHBOR_SMOOTHING)


def build_term_score_features(
    text_columns: TextColumns, terms: TermColumns, examples: Examples
) -> list[Feature]:
    """Return `TermRidge` features on all terms, and for a pair with one output on shared and unshared terms.

    Args:
        text_columns: Names the features.
        terms: The prepared term ids and TF-IDF weights.
        examples: Supplies the classes.
    """
    encoders = {"term_score": TermRidge(terms)}
    if text_columns.is_pair and examples.width == 1:
        encoders["shared_term_score"] = TermRidge(terms, first_id=1, id_stride=2)
        encoders["unshared_term_score"] = TermRidge(terms, first_id=2, id_stride=2)
    return [
        feature
        for name, encoder in encoders.items()
        for feature in encoder.build_features(text_columns.format_name(name), examples, TERM_SCORE_TAG)
    ]


def build_target_mean_features(pair: TextColumns, text_count: int, examples: Examples) -> list[Feature]:
    """Return the mean targets of the training rows with equal texts, and with the nearest texts.

    Args:
        pair: The two text columns.
        text_count: The number of distinct texts in the training rows.
        examples: Supplies the classes and the row count.
    """
    by_text = TextTargetMean(TermColumns(pair.format_names(TEXT_ID_COLUMNS), text_count + 1))
    by_neighbor = NeighborTargetMean(TermColumns(pair.format_names(NEIGHBOR_COLUMNS), len(examples) + 1))
    return [
        *by_text.build_features(pair.format_name("text_target_mean"), examples, "target_mean"),
        *by_neighbor.build_features(pair.format_name("lookalike_target_mean"), examples, "target_mean"),
    ]
