"""Similarity features of text pairs.

Each `compute_*_features` function takes `batch`, the texts of N pairs, and returns features of shape [N] by
name. All but the directional features are symmetric in the two texts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rapidfuzz import fuzz, process
from rapidfuzz.distance import JaroWinkler, LCSseq, Levenshtein, Postfix, Prefix

from podium.arrays import Array, Rows
from podium_text.tokenization.batch import VIEWS, TextBatch, split_sides
from podium_text.tokenization.document_frequency import Corpus
from podium_text.tokenization.term_arrays import divide_safely, take_or_default
from podium_text.tokenization.words import QUESTION_WORDS

TFIDF_VIEWS = ("words", "content", "word_2grams", "char_3grams", "char_4grams")
MAX_RARE_FRACTION = 0.001
"""A word is rare if at most this fraction of the rows contain it."""
MAX_EDIT_CHARACTERS = 500
"""Edit distances compare only this many characters, because their cost is quadratic."""
_EDIT_SCORERS: dict[str, Callable[..., Any]] = {
    "levenshtein": Levenshtein.normalized_similarity,
    "jaro_winkler": JaroWinkler.similarity,
    "partial_ratio": fuzz.partial_ratio,
    "token_sort_ratio": fuzz.token_sort_ratio,
    "token_set_ratio": fuzz.token_set_ratio,
}


def compute_min_max(name: str, left: Array, right: Array) -> Rows:
    """Return the element-wise minimum and maximum of `left` and `right`, as `name`_min and `name`_max."""
    return {f"{name}_min": np.minimum(left, right), f"{name}_max": np.maximum(left, right)}


def symmetrize_features(text_features: Rows, prefix: str = "") -> Rows:
    """Return `compute_min_max` over each pair of `text_features` [2N], with `prefix` before each name.

    >>> symmetrize_features({"words": np.array([5, 3])})
    {'words_min': array([3]), 'words_max': array([5])}
    """
    features: Rows = {}
    for name, values in text_features.items():
        features |= compute_min_max(prefix + name, *split_sides(values))
    return features


def score_pairs(scorer: Callable[..., Any], left: Sequence[Any], right: Sequence[Any]) -> Array:
    """Return the RapidFuzz `scorer` of each element of `left` with the same element of `right`, shape [N]."""
    return process.cpdist(left, right, scorer=scorer, dtype=np.float64)


def compute_length_features(batch: TextBatch) -> Rows:
    """Return the length difference of each pair in `batch`, and the minimum and maximum of each length."""
    lengths = batch.compute_length_features()
    gaps = {f"{name}_gap": abs(np.subtract(*split_sides(lengths[name]))) for name in ("characters", "words")}
    return gaps | symmetrize_features(lengths)


def compute_edit_features(batch: TextBatch) -> Rows:
    """Return edit similarities of `batch`'s pairs, over characters and over words."""
    features: Rows = {}
    for form, texts in {"plain": batch.normalized, "content": batch.content}.items():
        truncated = split_sides([text[:MAX_EDIT_CHARACTERS] for text in texts])
        # Sort each pair, because some scorers break ties by argument order.
        first = list(map(min, *truncated, strict=True))
        second = list(map(max, *truncated, strict=True))
        features |= {
            f"{form}_{name}": score_pairs(scorer, first, second) for name, scorer in _EDIT_SCORERS.items()
        }
    codes = split_sides(batch.codes)
    return features | {
        "word_levenshtein": score_pairs(Levenshtein.normalized_similarity, *codes),
        "common_start": score_pairs(Prefix.similarity, *codes),
        "common_end": score_pairs(Postfix.similarity, *codes),
    }


def compute_overlap_features(batch: TextBatch) -> Rows:
    """Return the Jaccard index of `batch`'s pairs in each view, and shared and unshared word counts."""
    features: Rows = {}
    for view in VIEWS:
        shared, first_size, second_size = _count_overlap(batch, view)
        features[f"{view}_jaccard"] = divide_safely(shared, first_size + second_size - shared)
        if view in ("words", "content", "numbers", "names"):
            features[f"{view}_shared"] = shared
            features |= compute_min_max(f"{view}_unshared", first_size - shared, second_size - shared)
    return features


def compute_tfidf_features(batch: TextBatch, corpus: Corpus) -> Rows:
    """Return the TF-IDF cosines of `batch`'s pairs under `corpus`, and the shared fraction of weight."""
    features: Rows = {}
    for view in TFIDF_VIEWS:
        bag = batch.get_bag(view)
        weights = corpus.weigh_terms(batch, view).tfidf
        matched_weights = take_or_default(weights, bag.partners)
        features[f"{view}_cosine"] = bag.sum_by_text(weights * matched_weights)[: batch.row_count]
        covered = divide_safely(bag.sum_by_text(weights * (bag.partners >= 0)), bag.sum_by_text(weights))
        features |= symmetrize_features({f"{view}_covered": covered})
    return features


def compute_idf_features(batch: TextBatch, corpus: Corpus) -> Rows:
    """Return IDF statistics, from `corpus`, of the words that each pair in `batch` shares and does not."""
    bag = batch.get_bag("content")
    weights = corpus.weigh_terms(batch, "content")
    is_rare = weights.row_counts <= MAX_RARE_FRACTION * corpus.frequencies["content"].row_count

    def summarize_idf(mask: Array) -> Rows:
        idf = weights.idf * mask
        totals = bag.sum_by_text(idf)
        return {
            "rare_words": bag.sum_by_text(is_rare & mask),
            "rarity_sum": totals,
            "rarity_mean": divide_safely(totals, bag.sum_by_text(mask)),
            "rarity_peak": bag.maximize_by_text(idf),
        }

    shared = summarize_idf(bag.partners >= 0)
    features = {f"shared_{name}": values[: batch.row_count] for name, values in shared.items()}
    return features | symmetrize_features(summarize_idf(bag.partners < 0), "unshared_")


def compute_directional_features(batch: TextBatch) -> Rows:
    """Return word coverage that depends on the order of the columns of `batch`, such as query and title."""
    shared, first_size, second_size = _count_overlap(batch, "content")
    return {
        "first_covered": divide_safely(shared, first_size),
        "second_covered": divide_safely(shared, second_size),
        "extra_words_in_second": second_size - first_size,
    }


def compute_phrasing_features(batch: TextBatch) -> Rows:
    """Return the agreement of `batch`'s pairs in question words, negations, and first and last words."""

    def compare_words(part: slice) -> Array:
        return np.array([a[part] == b[part] for a, b in zip(*split_sides(batch.codes), strict=True)])

    is_asked = np.array([[word in words for word in QUESTION_WORDS] for words in map(set, batch.tokens)], int)
    text_counts = np.add(*split_sides(is_asked))
    negation_counts = split_sides(batch.stems.sum_by_text(batch.get_word_flags("is_negation")))
    return {
        **{f"asks_{word}": text_counts[:, index] for index, word in enumerate(QUESTION_WORDS)},
        "question_words_shared": (text_counts == 2).sum(axis=1),
        "question_words_unshared": (text_counts == 1).sum(axis=1),
        "negations_gap": abs(negation_counts[0] - negation_counts[1]),
        "same_first_word": compare_words(slice(1)),
        "same_last_word": compare_words(slice(-1, None)),
    }


def compute_subsequence_features(batch: TextBatch) -> Rows:
    """Return the longest common word subsequence of `batch`'s pairs, and the similarity of the rest."""
    statistics = []
    remainders = []
    for pair in zip(*split_sides(list(zip(batch.codes, batch.tokens, strict=True))), strict=True):
        (codes, tokens), (other_codes, other_tokens) = sorted(pair)
        edits = LCSseq.editops(codes, other_codes)
        block_sizes = [block.size for block in edits.as_matching_blocks()]
        statistics.append((sum(block_sizes), max(block_sizes), len(block_sizes) - 1))
        deleted = " ".join(tokens[edit.src_pos] for edit in edits if edit.tag == "delete")
        inserted = " ".join(other_tokens[edit.dest_pos] for edit in edits if edit.tag == "insert")
        remainders.append((deleted[:MAX_EDIT_CHARACTERS], inserted[:MAX_EDIT_CHARACTERS]))
    length, longest_block, block_count = np.array(statistics).T
    first, second = zip(*remainders, strict=True)
    sizes = split_sides(batch.stems.sum_by_text())
    return {
        "subsequence_length": length,
        "subsequence_longest_run": longest_block,
        "subsequence_runs": block_count,
        **compute_min_max("subsequence_share", *(divide_safely(length, size) for size in sizes)),
        **compute_min_max("remainder_words", *(size - length for size in sizes)),
        "remainder_ratio": score_pairs(fuzz.ratio, first, second),
        "remainder_token_set_ratio": score_pairs(fuzz.token_set_ratio, first, second),
    }


def _count_overlap(batch: TextBatch, view: str) -> tuple[Array, Array, Array]:
    """Return the number of distinct terms in both texts, in the left text and in the right text."""
    bag = batch.get_bag(view)
    return bag.sum_by_text(bag.partners >= 0)[: batch.row_count], *split_sides(bag.sum_by_text())
