"""Soft word alignment: each unshared word is matched to the other text by spelling and by word vector."""

from itertools import chain

import numpy as np
from rapidfuzz.distance import JaroWinkler

from podium.arrays import Array, Rows, concatenate_ranges
from podium_text.features.similarities import score_pairs, symmetrize_features
from podium_text.features.topics import TopicModels
from podium_text.tokenization.batch import TextBatch
from podium_text.tokenization.document_frequency import Corpus
from podium_text.tokenization.term_arrays import divide_safely, take_or_default

MAX_ALIGNED_WORDS = 24
"""The number of unshared words to match in each text. The cost is quadratic in it."""
BASELINE_JARO_WINKLER = 0.7
"""The approximate similarity of unrelated words."""
PAIR_BATCH_SIZE = 20_000


def compute_alignment_features(batch: TextBatch, corpus: Corpus, topics: TopicModels) -> Rows:
    """Measure how much of each text's IDF has no similar word in the other text.

    Args:
        batch: The texts of N pairs.
        corpus: Supplies the IDF.
        topics: Supplies the word vectors.

    Returns:
        Features of shape [N], symmetric in the two texts.
    """
    words = batch.get_bag("content")
    idf = corpus.weigh_terms(batch, "content").idf
    is_shared = words.partners >= 0
    unshared = np.flatnonzero(~is_shared)[words.select_terms(~is_shared).positions < MAX_ALIGNED_WORDS]
    stems_by_code = {word.code: word.stem for word in chain.from_iterable(batch.words)}
    stems = np.array([stems_by_code[code] for code in words.codes[unshared].tolist()], object)
    columns = corpus.find_columns(batch, "content", topics.vocabulary)[unshared]
    vectors = take_or_default(topics.word_vectors, columns)
    # Each unshared word of a first text, with each unshared word of the second.
    i, j = _join_sorted(words.text_indices[unshared] + batch.row_count, words.text_indices[unshared])
    spelling = score_pairs(JaroWinkler.similarity, stems[i].tolist(), stems[j].tolist())
    spelling = (spelling - BASELINE_JARO_WINKLER) / (1 - BASELINE_JARO_WINKLER)
    parts = (slice(start, start + PAIR_BATCH_SIZE) for start in range(0, len(i) + 1, PAIR_BATCH_SIZE))
    cosines = np.concatenate([(vectors[i[part]] * vectors[j[part]]).sum(1) for part in parts])
    features: Rows = {}
    for prefix, similarities in {"spelling_": spelling, "meaning_": np.maximum(cosines, spelling)}.items():
        best = is_shared.astype(np.float64)
        for indices in (i, j):
            np.maximum.at(best, unshared[indices], similarities)
        unmatched_idf = (1 - best) * idf
        totals = words.sum_by_text(unmatched_idf)
        summaries = {
            "missed_share": divide_safely(totals, words.sum_by_text(idf)),
            "missed_sum": totals,
            "missed_peak": words.maximize_by_text(unmatched_idf),
        }
        features |= symmetrize_features(summaries, prefix)
    return features


def _join_sorted(left: Array, right: Array) -> tuple[Array, Array]:
    """Return every pair of indices at which two ascending arrays are equal."""
    starts = np.searchsorted(right, left)
    sizes = np.searchsorted(right, left, "right") - starts
    return np.repeat(np.arange(len(left)), sizes), concatenate_ranges(starts, sizes)
