"""The terms of many texts in flat arrays, so that a feature takes a few NumPy calls for a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from podium.arrays import Array, find_sorted

TERM_BITS = 36
_TERM_MASK = (1 << TERM_BITS) - 1
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def take_or_default(table: Array, indices: Array, default: float = 0) -> Array:
    """Return `table[indices]`, with `default` where an index is -1.

    >>> take_or_default(np.array([5, 6]), np.array([1, -1]))
    array([6, 0])
    """
    if not len(table):
        return np.full((len(indices), *table.shape[1:]), default, table.dtype)
    values = table.take(indices, axis=0)
    values[indices < 0] = default
    return values


def divide_safely(numerator: Array, denominator: Array) -> Array:
    """Return `numerator / denominator`, with a denominator of 0 replaced by 1."""
    return numerator / (denominator + (denominator == 0))


def normalize_vectors(vectors: Array) -> Array:
    """Return `vectors` [..., D] scaled to unit L2 norm. A zero vector stays zero."""
    return divide_safely(vectors, np.linalg.norm(vectors, axis=-1, keepdims=True))


@dataclass(frozen=True)
class TermArray:
    """The T hashed terms of N texts, concatenated.

    Attributes:
        text_count: N.
        text_indices: [T] each term's text, ascending.
        codes: [T] each term's hash, below 2 ** `TERM_BITS`.

    >>> TermArray.from_lists([[7, 8], [], [9]]).sum_by_text()
    array([2., 0., 1.])
    """

    text_count: int
    text_indices: Array
    codes: Array

    @classmethod
    def from_lists(cls, lists: Sequence[Sequence[int]]) -> Self:
        """Concatenate `lists`, which holds each text's term hashes."""
        text_indices = np.repeat(np.arange(len(lists)), [len(codes) for codes in lists])
        return cls(len(lists), text_indices, np.fromiter(chain.from_iterable(lists), np.int64))

    @classmethod
    def from_characters(cls, texts: Sequence[str]) -> Self:
        """Return the code points of `texts` as terms."""
        text_indices = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
        codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
        return cls(len(texts), text_indices, codes.astype(np.int64))

    @cached_property
    def keys(self) -> Array:
        """[T] one integer for each combination of text and term hash."""
        return self.text_indices << TERM_BITS | self.codes

    @cached_property
    def positions(self) -> Array:
        """[T] each term's position in its text, from 0."""
        starts = np.searchsorted(self.text_indices, np.arange(self.text_count))
        return np.arange(len(self.codes)) - starts[self.text_indices]

    @cached_property
    def partners(self) -> Array:
        """[T] each term's index in the other text of its pair, or -1.

        Text i is paired with text i + N / 2, and `keys` must be strictly ascending.

        >>> TermArray.from_lists([[7, 8], [8]]).partners.tolist()
        [-1, 2, 1]
        """
        offset = self.text_count // 2 << TERM_BITS
        queries = self.keys[: self.keys.searchsorted(offset)] + offset
        indices = self.keys.searchsorted(queries)
        (matches,) = (self.keys.take(indices, mode="clip") == queries).nonzero()
        partners = np.full(len(self.codes), -1, np.int32)
        partners[matches] = indices[matches]
        partners[indices[matches]] = matches
        return partners

    def merge_pairs(self) -> tuple[Array, Array]:
        """Return [U] the index and the pair of each pair's distinct terms, in the first text if shared."""
        pair_count = self.text_count // 2
        (indices,) = ((self.text_indices < pair_count) | (self.partners < 0)).nonzero()
        return indices, self.text_indices[indices] % pair_count

    def select_terms(self, selection: Array) -> TermArray:
        """Return the terms at `selection`, a mask or an array of indices."""
        return TermArray(self.text_count, self.text_indices[selection], self.codes[selection])

    def build_ngrams(self, length: int) -> TermArray:
        """Return one hashed term for each run of `length` consecutive terms within a text."""
        count = max(len(self.codes) - length + 1, 0)
        codes = self.codes.astype(np.uint64) << 8
        hashes = np.full(count, length, np.uint64)
        for offset in range(length):
            hashes ^= hashes >> 29
            hashes ^= codes[offset : offset + count]
            hashes *= _HASH_MULTIPLIER
        hashes >>= 64 - TERM_BITS
        texts = self.text_indices[:count]
        is_in_text = texts == self.text_indices[length - 1 :]
        return TermArray(self.text_count, texts[is_in_text], hashes[is_in_text].view(np.int64))

    def sum_by_text(self, values: Array | None = None) -> Array:
        """Return each text's sum of `values` [T], or by default its term count. Shape [N]."""
        return np.bincount(self.text_indices, values, self.text_count).astype(np.float64, copy=False)

    def maximize_by_text(self, values: Array) -> Array:
        """Return each text's maximum of `values` [T], and at least 0. Shape [N]."""
        maxima = np.zeros(self.text_count)
        np.maximum.at(maxima, self.text_indices, values)
        return maxima

    def to_padded(self, values: Array, width: int) -> Array:
        """Return `values` [T] as [N, `width`], with each text truncated or padded with zeros."""
        padded = np.zeros((self.text_count, width), values.dtype)
        is_kept = self.positions < width
        padded[self.text_indices[is_kept], self.positions[is_kept]] = values[is_kept]
        return padded

    def to_sparse(self, columns: Array, values: Array, width: int) -> csr_array:
        """Return `values` [T] at `columns` [T] of a matrix [N, `width`]. A column of -1 drops its term."""
        is_kept = columns >= 0
        offsets = self.text_indices[is_kept].searchsorted(np.arange(self.text_count + 1))
        return csr_array((values[is_kept], columns[is_kept], offsets), (self.text_count, width))


@dataclass(frozen=True)
class BagOfTerms(TermArray):
    """Each text's distinct terms, in ascending order of hash.

    Attributes:
        counts: [T] how often each term occurs in its text.
    """

    counts: Array

    @classmethod
    def from_terms(cls, terms: TermArray) -> Self:
        """Count each text's `terms`."""
        # np.unique's fixed cost would dominate a single row.
        keys = np.sort(terms.keys)
        is_boundary = np.ones(len(keys) + 1, bool)
        is_boundary[1:-1] = keys[1:] != keys[:-1]
        (boundaries,) = is_boundary.nonzero()
        keys = keys[boundaries[:-1]]
        return cls(terms.text_count, keys >> TERM_BITS, keys & _TERM_MASK, boundaries[1:] - boundaries[:-1])

    def find_terms(self, terms: TermArray) -> Array:
        """Return this bag's index of each of `terms` within the same text, or -1."""
        return find_sorted(self.keys, terms.keys)


@dataclass(frozen=True)
class TermWeights:
    """The weights of the T terms of a bag under a corpus.

    Attributes:
        row_counts: [T] the number of other rows that contain each term.
        idf: [T] the smoothed inverse document frequency.
        tfidf: [T] the sublinear TF-IDF, L2-normalized within each text.
    """

    row_counts: Array
    idf: Array
    tfidf: Array
