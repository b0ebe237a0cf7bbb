"""A batch of tokenized texts, and its views: the kinds of term that features compare."""

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import chain
from operator import attrgetter
from string import ascii_uppercase
from typing import Any

import numpy as np

from podium.arrays import Array, Rows
from podium.parsing import MISSING_SPELLINGS
from podium_text.tokenization.term_arrays import BagOfTerms, TermArray, TermWeights, divide_safely
from podium_text.tokenization.words import MAX_CHARACTERS, analyze_word, split_words


def split_sides[S: (Array, list[Any])](values: S) -> tuple[S, S]:
    """Return the first and the second half of `values`, which has an element for each text of N pairs."""
    return values[: len(values) // 2], values[len(values) // 2 :]


def clear_missing_markers(texts: Iterable[str]) -> list[str]:
    """Return `texts`, with "" for each that a file reader would treat as missing, such as "NA"."""
    return ["" if text in MISSING_SPELLINGS else text for text in texts]


class TextBatch:
    """The tokenized texts of N rows. Each view is computed on first use and cached.

    The two columns of a pair are concatenated to 2N texts, so that one NumPy call processes both.

    Args:
        columns: The N raw texts of one column, or of each column of a pair.

    Attributes:
        raw: The texts, with "" for missing ones.
        tokens: Each text's words, in lower case.
        words: The stem and the flags of each token.
        column_count: 1, or 2 for a pair.
        row_count: N.
        weights: The cache of `Corpus.weigh_terms`.
    """

    def __init__(self, *columns: Iterable[str]) -> None:
        self.raw = clear_missing_markers(chain(*columns))
        self.column_count = len(columns)
        self.row_count = len(self.raw) // len(columns)
        self.weights: dict[Hashable, TermWeights] = {}
        self.tokens = [split_words(text) for text in self.raw]
        self.words = [[analyze_word(token) for token in tokens] for tokens in self.tokens]
        self._bags: dict[str, BagOfTerms] = {}
        self._flags: Rows = {}

    @cached_property
    def normalized(self) -> list[str]:
        """Each text in lower case, without punctuation."""
        return [" ".join(tokens) for tokens in self.tokens]

    @cached_property
    def content(self) -> list[str]:
        """Each text stemmed, without stop words."""
        return [" ".join(word.stem for word in words if word.is_content) for words in self.words]

    @cached_property
    def codes(self) -> list[list[int]]:
        """Each text's stem hashes, in order."""
        return [[word.code for word in words] for words in self.words]

    @cached_property
    def stems(self) -> TermArray:
        """`codes` as flat arrays."""
        return TermArray.from_lists(self.codes)

    @cached_property
    def characters(self) -> TermArray:
        """The code points of `normalized`, with a space at both ends of each non-empty text."""
        return TermArray.from_characters([f" {text} " if text else "" for text in self.normalized])

    def get_word_flags(self, field: str) -> Array:
        """Return the boolean `field` of `Word`, such as "is_content", for each term of `stems`."""
        if field not in self._flags:
            self._flags[field] = np.fromiter(map(attrgetter(field), chain.from_iterable(self.words)), bool)
        return self._flags[field]

    def get_bag(self, view: str) -> BagOfTerms:
        """Return each text's distinct terms in `view`, a key of `VIEWS`."""
        if view not in self._bags:
            self._bags[view] = BagOfTerms.from_terms(VIEWS[view](self))
        return self._bags[view]

    def compute_length_features(self) -> Rows:
        """Return lengths, and counts of capitals and punctuation, with one value for each text."""
        character_counts = np.array([len(text) for text in self.raw])
        word_counts = self.stems.sum_by_text()
        truncated = [text[:MAX_CHARACTERS] for text in self.raw]

        def count_characters(characters: str) -> Array:
            return np.array([sum(map(text.count, characters)) for text in truncated])

        return {
            "characters": character_counts,
            "words": word_counts,
            "content_share": divide_safely(
                self.stems.sum_by_text(self.get_word_flags("is_content")), word_counts
            ),
            "word_length": divide_safely(self.characters.sum_by_text(), word_counts),
            "capital_share": divide_safely(
                count_characters(ascii_uppercase), np.minimum(character_counts, MAX_CHARACTERS)
            ),
            "stops": count_characters(".!\u3002\uff01"),
            "question_marks": count_characters("?\uff1f"),
            "commas": count_characters(",\uff0c"),
        }


def _select_content_words(batch: TextBatch) -> TermArray:
    return batch.stems.select_terms(batch.get_word_flags("is_content"))


def _select_proper_nouns(batch: TextBatch) -> TermArray:
    """Return the capitalized content words of each text, except its first word."""
    capitalized = (
        " ".join(word for word in text[:MAX_CHARACTERS].split()[1:] if word[0].isupper())
        for text in batch.raw
    )
    return _select_content_words(TextBatch(capitalized))


VIEWS: dict[str, Callable[[TextBatch], TermArray]] = {
    "words": lambda batch: batch.stems,
    "content": _select_content_words,
    "stop_words": lambda batch: batch.stems.select_terms(~batch.get_word_flags("is_content")),
    "numbers": lambda batch: batch.stems.select_terms(batch.get_word_flags("is_number")),
    "names": _select_proper_nouns,
    "word_2grams": lambda batch: batch.stems.build_ngrams(2),
    "word_3grams": lambda batch: batch.stems.build_ngrams(3),
    "content_2grams": lambda batch: _select_content_words(batch).build_ngrams(2),
    "char_2grams": lambda batch: batch.characters.build_ngrams(2),
    "char_3grams": lambda batch: batch.characters.build_ngrams(3),
    "char_4grams": lambda batch: batch.characters.build_ngrams(4),
    "char_8grams": lambda batch: batch.characters.build_ngrams(8),
}
"""The function that extracts each view's terms. The keys appear in feature names and in stored state."""
