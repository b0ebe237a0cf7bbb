"""Encodes texts as padded arrays of term ids, for the models that read terms directly."""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from podium.arrays import Array, Rows
from podium.state import stored_as
from podium_text.tokenization.batch import TextBatch, split_sides
from podium_text.tokenization.document_frequency import Corpus
from podium_text.tokenization.term_arrays import TermArray

TERM_VIEWS = ("words", "word_2grams", "char_4grams")
"""In order of priority: truncating a row drops the last view's terms first."""
MAX_TERMS_PER_VIEW = 40_000
MAX_TERMS_PER_ROW = 1536
MAX_PADDED_CELLS = 40_000_000
MAX_SEQUENCE_LENGTH = 48
MAX_EMBEDDED_WORDS = 20_000
_ID_BITS = 31


@dataclass(frozen=True)
class Vocabularies:
    """The terms that have an id, as ascending hashes, and the widths of the padded arrays.

    Attributes:
        words: The vocabulary of the view "words".
        word_2grams: The vocabulary of the view "word_2grams".
        char_4grams: The vocabulary of the view "char_4grams".
        embedded_words: The words that have an embedding in the Siamese network.
        terms_per_row: The width of the arrays from `encode_terms`.
        sequence_length: The width of the arrays from `encode_sequences`.
    """

    words: Annotated[Array, stored_as("words")]
    word_2grams: Annotated[Array, stored_as("word_2grams")]
    char_4grams: Annotated[Array, stored_as("char_4grams")]
    embedded_words: Annotated[Array, stored_as("embedded")]
    terms_per_row: Annotated[int, stored_as("terms_a_row")]
    sequence_length: Annotated[int, stored_as("words_a_text")]

    @classmethod
    def fit(cls, batch: TextBatch, corpus: Corpus) -> Self:
        """Select the most frequent terms of `corpus`, and widths that fit most of the sample `batch`."""
        word_frequencies = corpus.frequencies["words"]
        term_counts = np.reshape(
            [batch.get_bag(view).sum_by_text() for view in TERM_VIEWS], (-1, batch.row_count)
        ).sum(axis=0)
        max_width = min(MAX_TERMS_PER_ROW, max(64, MAX_PADDED_CELLS // word_frequencies.row_count))
        word_count = np.quantile(batch.stems.sum_by_text(), 0.95)
        return cls(
            **{view: corpus.frequencies[view].select_vocabulary(MAX_TERMS_PER_VIEW) for view in TERM_VIEWS},
            embedded_words=word_frequencies.select_vocabulary(MAX_EMBEDDED_WORDS),
            terms_per_row=int(np.clip(np.quantile(term_counts, 0.98), 1, max_width)),
            sequence_length=int(np.clip(word_count + 1, 2, MAX_SEQUENCE_LENGTH)),
        )

    def count_term_ids(self, is_pair: bool) -> int:
        """Return the number of term ids, including 0 for padding.

        If `is_pair` is set, each term has two ids: odd if both texts contain it, and even if only one does.
        """
        return 1 + (1 + is_pair) * sum(len(getattr(self, view)) for view in TERM_VIEWS)

    def encode_terms(self, batch: TextBatch, corpus: Corpus) -> Rows:
        """Encode each row as a weighted bag of terms.

        Args:
            batch: The texts of N rows.
            corpus: Supplies the TF-IDF weights.

        Returns:
            "terms" (int32 ids) and "term_weights" (float32), each [N, terms_per_row].
        """
        parts = []
        first_id = 1
        for view_index, view in enumerate(TERM_VIEWS):
            vocabulary = getattr(self, view)
            indices, rows, is_unshared, weights = _list_row_terms(batch, view, corpus)
            columns = corpus.find_columns(batch, view, vocabulary)[indices]
            ids = first_id + batch.column_count * columns + is_unshared
            # Truncation drops the later views, and a view's unshared terms before its shared ones.
            sort_keys = 2 * (rows * len(TERM_VIEWS) + view_index) + is_unshared << _ID_BITS | ids
            parts.append([values[columns >= 0] for values in (sort_keys, rows, ids, weights)])
            first_id += batch.column_count * len(vocabulary)
        sort_keys, rows, ids, weights = map(np.concatenate, zip(*parts, strict=True))
        order = sort_keys.argsort(kind="stable")
        terms = TermArray(batch.row_count, rows[order], ids[order].astype(np.int32))
        return {
            "terms": terms.to_padded(terms.codes, self.terms_per_row),
            "term_weights": terms.to_padded(weights[order].astype(np.float32), self.terms_per_row),
        }

    def encode_sequences(self, batch: TextBatch, corpus: Corpus) -> Rows:
        """Encode each pair as two sequences of words.

        Args:
            batch: The texts of N pairs.
            corpus: Supplies the IDF.

        Returns:
            "word_ids" (0 for padding, 1 for unknown), "word_rarities" (IDF) and "word_matches" (1 if the
            other text contains the word), each [N, 2, sequence_length].
        """
        bag = batch.get_bag("words")
        indices = bag.find_terms(batch.stems)
        columns = {
            "word_ids": (corpus.find_columns(batch, "words", self.embedded_words) + 2).astype(np.int32),
            "word_rarities": corpus.weigh_terms(batch, "words").idf.astype(np.float32),
            "word_matches": (bag.partners >= 0).astype(np.float32),
        }
        return {
            name: np.stack(split_sides(batch.stems.to_padded(values[indices], self.sequence_length)), axis=1)
            for name, values in columns.items()
        }


def _list_row_terms(batch: TextBatch, view: str, corpus: Corpus) -> tuple[Array, Array, Array, Array]:
    """List the U distinct terms of each row.

    Returns:
        Four arrays [U]: the index in the bag, the row, whether only one text of a pair has the term, and its
        TF-IDF, which for a shared term is the mean of both texts'.
    """
    bag = batch.get_bag(view)
    weights = corpus.weigh_terms(batch, view).tfidf
    if batch.column_count == 1:
        return np.arange(len(weights)), bag.text_indices, np.zeros(len(weights), bool), weights
    indices, rows = bag.merge_pairs()
    partners = bag.partners[indices]
    is_unshared = partners < 0
    return (
        indices,
        rows,
        is_unshared,
        (weights[indices] + weights[np.where(is_unshared, indices, partners)]) / 2,
    )
