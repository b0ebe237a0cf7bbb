"""Document frequencies over the training rows, and the TF-IDF weights that follow from them."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from podium.arrays import Array, find_sorted
from podium.state import stored_as
from podium_text.tokenization.batch import TextBatch
from podium_text.tokenization.term_arrays import (
    BagOfTerms,
    TermArray,
    TermWeights,
    divide_safely,
    take_or_default,
)

MIN_DOCUMENT_FREQUENCY = 2
"""A term is out of vocabulary unless this many other rows contain it."""


@dataclass(frozen=True)
class DocumentFrequencies:
    """The document frequencies of one view. A document is a row, so a pair of texts counts once.

    Attributes:
        terms: [T] term hashes, ascending.
        counts: [T] the number of rows that contain each term.
        row_count: The number of rows counted.
    """

    terms: Annotated[Array, stored_as("terms")]
    counts: Annotated[Array, stored_as("counts")]
    row_count: Annotated[int, stored_as("rows")]

    @classmethod
    def from_texts(cls, batch: TextBatch, view: str) -> Self:
        """Count the rows of `batch` that contain each term of `view`."""
        texts = batch.get_bag(view)
        rows = texts.text_indices % batch.row_count
        bag = BagOfTerms.from_terms(TermArray(batch.row_count, rows, texts.codes))
        terms, counts = np.unique(bag.codes, return_counts=True)
        return cls(terms, counts, bag.text_count)

    def __add__(self, other: DocumentFrequencies) -> DocumentFrequencies:
        terms, indices = np.unique(np.concatenate([self.terms, other.terms]), return_inverse=True)
        counts = np.bincount(indices, np.concatenate([self.counts, other.counts]))
        return DocumentFrequencies(terms, counts.astype(np.int64), self.row_count + other.row_count)

    def select_vocabulary(self, max_size: int) -> Array:
        """Return the hashes of the at most `max_size` most frequent terms, ascending."""
        top = np.argsort(-self.counts, kind="stable")[:max_size]
        return np.sort(self.terms[top[self.counts[top] >= MIN_DOCUMENT_FREQUENCY]])


@dataclass(frozen=True, eq=False)
class Corpus:
    """The training rows' document frequencies. Each method's `view` is a key of `frequencies`.

    Attributes:
        frequencies: The document frequencies, by view.
        leave_one_out: Whether the rows to transform are among those counted. Each is then excluded from
            its own counts, as a test row is.
    """

    frequencies: dict[str, DocumentFrequencies]
    leave_one_out: bool = False

    def weigh_terms(self, batch: TextBatch, view: str) -> TermWeights:
        """Return the weights of the terms of `batch.get_bag(view)`. They are cached in `batch`."""
        if (self, view) not in batch.weights:
            bag = batch.get_bag(view)
            frequencies = self.frequencies[view]
            indices = find_sorted(frequencies.terms, bag.codes)
            counts = take_or_default(frequencies.counts, indices, self.leave_one_out) - self.leave_one_out
            idf = np.log((frequencies.row_count - self.leave_one_out + 1) / (counts + 1)) + 0.1
            weights = (1 + np.log(bag.counts)) * idf
            tfidf = divide_safely(weights, np.sqrt(bag.sum_by_text(weights**2))[bag.text_indices])
            batch.weights[self, view] = TermWeights(counts, idf, tfidf)
        return batch.weights[self, view]

    def find_columns(self, batch: TextBatch, view: str, vocabulary: Array) -> Array:
        """Return the index in `vocabulary` of each term of `batch.get_bag(view)`; -1 if absent or rare."""
        columns = find_sorted(vocabulary, batch.get_bag(view).codes)
        columns[self.weigh_terms(batch, view).row_counts < MIN_DOCUMENT_FREQUENCY] = -1
        return columns
