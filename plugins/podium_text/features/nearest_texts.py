"""Nearest training texts by TF-IDF cosine: an occurrence count that tolerates rewording."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from scipy.sparse import csr_array

from podium.arrays import Array, Rows, concatenate_rows, find_sorted
from podium.inner_folds import InnerFolds
from podium.state import stored_as
from podium_text.features.similarities import symmetrize_features
from podium_text.text_columns import NEIGHBOR_COLUMNS
from podium_text.tokenization.batch import TextBatch, split_sides
from podium_text.tokenization.document_frequency import Corpus
from podium_text.tokenization.term_arrays import TermArray, divide_safely, take_or_default

MAX_POSTINGS = 600
"""Words in more texts than this are not indexed: they are the slowest and the least informative."""
MIN_COSINE = 0.25
NEIGHBOR_COUNT = 16
QUERY_BATCH_SIZE = 1024

type TrainingRows = tuple[Array, InnerFolds]
"""The example indices [N] of texts from the training set, and the inner folds that limit what they see."""


@dataclass(frozen=True)
class NearestTexts:
    """An inverted index, in CSR form, from content words to the training texts that contain them.

    Attributes:
        terms: [T] word hashes, ascending.
        offsets: [T + 1] the start of each word's postings.
        text_indices: [P] each posting's text.
        weights: [P] the word's TF-IDF in that text.
        text_rows: [texts] each indexed text's example index.
    """

    terms: Annotated[Array, stored_as("terms")]
    offsets: Annotated[Array, stored_as("starts")]
    text_indices: Annotated[Array, stored_as("texts")]
    weights: Annotated[Array, stored_as("weights")]
    text_rows: Annotated[Array, stored_as("owners")]

    @classmethod
    def fit(cls, batch: TextBatch, rows: Array, corpus: Corpus) -> Self:
        """Index `batch`, the texts of the examples at `rows`, with TF-IDF weights from `corpus`."""
        terms, posting_counts = np.unique(batch.get_bag("content").codes, return_counts=True)
        terms = terms[posting_counts <= MAX_POSTINGS]
        index = _build_tfidf_matrix(batch, terms, corpus).T.tocsr()
        return cls(terms, index.indptr, index.indices, index.data, np.tile(rows, batch.column_count))

    def compute_features(self, batch: TextBatch, corpus: Corpus, training_rows: TrainingRows | None) -> Rows:
        """Search the index for both texts of each pair.

        Args:
            batch: The texts of N pairs.
            corpus: Supplies the TF-IDF weights.
            training_rows: Identifies the pairs if they are training rows. None searches all indexed texts.

        Returns:
            Features of shape [N], and the `NEIGHBOR_COLUMNS` of shape [N, NEIGHBOR_COUNT].
        """
        queries = _build_tfidf_matrix(batch, self.terms, corpus)
        parts = []
        for start in range(0, batch.row_count, QUERY_BATCH_SIZE):
            pairs = np.arange(start, min(start + QUERY_BATCH_SIZE, batch.row_count))
            is_whole = len(pairs) == batch.row_count
            matches, cosines = self._find_matches(
                queries if is_whole else queries[np.append(pairs, pairs + batch.row_count)]
            )
            if training_rows:
                rows, inner_folds = training_rows
                query_rows = rows[start + matches.text_indices % len(pairs)]
                is_visible = inner_folds.can_see(query_rows, self.text_rows[matches.codes])
                matches, cosines = matches.select_terms(is_visible), cosines[is_visible]
            parts.append(_summarize_pairs(matches, cosines) | self._select_neighbors(matches, cosines))
        return concatenate_rows(parts)

    @cached_property
    def _index(self) -> csr_array:
        return csr_array(
            (self.weights, self.text_indices, self.offsets), (len(self.terms), len(self.text_rows))
        )

    def _find_matches(self, queries: csr_array) -> tuple[TermArray, Array]:
        """Return the indexed texts near each row of `queries`, as ascending codes, and their cosines."""
        product = queries @ self._index
        (indices,) = (product.data >= MIN_COSINE).nonzero()
        query_indices = product.indptr.searchsorted(indices, "right") - 1
        matches = TermArray(queries.shape[0], query_indices, product.indices[indices])
        order = matches.keys.argsort()
        return matches.select_terms(order), product.data[indices[order]]

    def _select_neighbors(self, matches: TermArray, cosines: Array) -> Rows:
        """Return the example indices plus 1 of each pair's nearest texts, and their cubed mean cosines."""
        indices, pairs = matches.merge_pairs()
        means = (cosines + take_or_default(cosines, matches.partners))[indices].astype(np.float64) / 2
        order = np.lexsort((matches.codes[indices], -means, pairs))
        neighbors = TermArray(matches.text_count // 2, pairs[order], matches.codes[indices[order]])
        ids = self.text_rows[neighbors.codes].astype(np.int32) + 1
        values = means[order]
        padded = (neighbors.to_padded(array, NEIGHBOR_COUNT) for array in (ids, values * values * values))
        return dict(zip(NEIGHBOR_COLUMNS, padded, strict=True))


def _build_tfidf_matrix(batch: TextBatch, terms: Array, corpus: Corpus) -> csr_array:
    bag = batch.get_bag("content")
    weights = corpus.weigh_terms(batch, "content").tfidf.astype(np.float32)
    return bag.to_sparse(find_sorted(terms, bag.codes), weights, len(terms))


def _summarize_cosines(matches: TermArray, cosines: Array) -> Rows:
    values = cosines.astype(np.float64)
    return {
        "nearest": matches.maximize_by_text(values),
        "near": matches.sum_by_text(values > 0.5),
        "very_near": matches.sum_by_text(values > 0.75),
        "mass": matches.sum_by_text(np.square(np.square(values))),
    }


def _summarize_pairs(matches: TermArray, cosines: Array) -> Rows:
    own = _summarize_cosines(matches, cosines)
    minima = np.minimum(cosines, take_or_default(cosines, matches.partners))
    shared = {name: split_sides(values)[0] for name, values in _summarize_cosines(matches, minima).items()}
    return {
        **{f"lookalikes_shared_{name}": values for name, values in shared.items()},
        **symmetrize_features(own, "lookalikes_"),
        "lookalikes_overlap": divide_safely(shared["mass"], np.sqrt(np.multiply(*split_sides(own["mass"])))),
    }
