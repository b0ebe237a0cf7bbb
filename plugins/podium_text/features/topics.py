"""LSI, LDA and word vectors, fitted on the training texts."""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import digamma

from podium.arrays import Array, Rows
from podium.state import stored_as
from podium_text.tokenization.batch import TextBatch
from podium_text.tokenization.document_frequency import Corpus
from podium_text.tokenization.term_arrays import normalize_vectors

MAX_VOCABULARY_SIZE = 15_000
MAX_SVD_RANK = 96
LDA_TOPIC_COUNT = 12
LDA_PASSES = 12
LDA_INFERENCE_STEPS = 8
LDA_PRIOR = 1 / LDA_TOPIC_COUNT
MAX_LDA_NONZEROS = 50_000
"""The approximate number of (text, word) counts on which LDA is fitted."""
MAX_COOCCURRENCES = 10_000_000
"""The approximate number of word pairs within texts on which the word vectors are fitted."""


@dataclass(frozen=True)
class TopicModels:
    """Three float32 embedding tables of the content words.

    Attributes:
        vocabulary: [V] word hashes, ascending.
        lsi: [V, rank] the right singular vectors of the TF-IDF matrix.
        lda: [V, LDA_TOPIC_COUNT] exp(E[log P(word | topic)]).
        word_vectors: [V, rank] unit vectors, or [V, 0] if they were not fitted.
    """

    vocabulary: Annotated[Array, stored_as("vocabulary")]
    lsi: Annotated[Array, stored_as("lsi")]
    lda: Annotated[Array, stored_as("lda")]
    word_vectors: Annotated[Array, stored_as("vectors")]

    @classmethod
    def fit(cls, batch: TextBatch, corpus: Corpus, seed: int, *, with_word_vectors: bool) -> Self:
        """Fit the tables.

        Args:
            batch: The training texts.
            corpus: Supplies the vocabulary and the TF-IDF weights.
            seed: Seeds the SVDs and LDA.
            with_word_vectors: Whether to fit `word_vectors`.
        """
        vocabulary = corpus.frequencies["content"].select_vocabulary(MAX_VOCABULARY_SIZE)
        tfidf, counts = _build_matrices(batch, corpus, vocabulary)
        lsi, _ = _compute_truncated_svd(tfidf, seed)
        lda = fit_lda(counts[:: counts.nnz // MAX_LDA_NONZEROS + 1], seed)
        vectors = _fit_word_vectors(counts, seed) if with_word_vectors else np.zeros((len(vocabulary), 0))
        return cls(vocabulary, *(np.ascontiguousarray(table, np.float32) for table in (lsi, lda, vectors)))

    def transform(self, batch: TextBatch, corpus: Corpus) -> Rows:
        """Return the embeddings "lsi", "lda" and "word_vectors" [texts, D] of `batch` under `corpus`."""
        tfidf, counts = _build_matrices(batch, corpus, self.vocabulary)
        return {
            "lsi": normalize_vectors(tfidf @ self.lsi),
            "lda": infer_topics(counts, self._float64_lda),
            "word_vectors": normalize_vectors(tfidf @ self.word_vectors),
        }

    @cached_property
    def _float64_lda(self) -> Array:
        return self.lda.astype(np.float64)


def fit_lda(counts: csr_array, seed: int) -> Array:
    """Fit LDA by batch variational Bayes (Blei, Ng and Jordan, 2003).

    scikit-learn's `LatentDirichletAllocation` loops over texts in Python, and is 4 to 20 times slower.

    Args:
        counts: [N, V] word counts.
        seed: Seeds the initial topics.

    Returns:
        [V, LDA_TOPIC_COUNT] exp(E[log P(word | topic)]).
    """
    initial = np.random.default_rng(seed).gamma(100, 0.01, (counts.shape[1], LDA_TOPIC_COUNT))
    topics = _compute_geometric_mean(initial, axis=0)
    for _ in range(LDA_PASSES):
        weights, scaled_counts = _run_e_step(counts, topics)
        topics = _compute_geometric_mean(LDA_PRIOR + topics * (scaled_counts.T @ weights), axis=0)
    return topics


def infer_topics(counts: csr_array, topics: Array) -> Array:
    """Infer each text's topic distribution. A fixed step count makes it independent of the batch.

    Args:
        counts: [N, V] word counts.
        topics: The result of `fit_lda`.

    Returns:
        [N, LDA_TOPIC_COUNT] the variational posterior means.
    """
    topics = topics.astype(np.float64, copy=False)
    weights, scaled_counts = _run_e_step(counts, topics)
    posterior = LDA_PRIOR + weights * (scaled_counts @ topics)
    return posterior / posterior.sum(axis=1, keepdims=True)


def _run_e_step(counts: csr_array, topics: Array) -> tuple[Array, csr_array]:
    """Return each text's topic weights, and `counts` divided by each word's likelihood under them."""
    rows = np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))
    word_topics = topics[counts.indices]
    topic_counts = np.ones((counts.shape[0], LDA_TOPIC_COUNT))
    scaled_counts = copy(counts)
    for _ in range(LDA_INFERENCE_STEPS):
        weights = _compute_geometric_mean(LDA_PRIOR + topic_counts, axis=1)
        scaled_counts.data = counts.data / np.einsum("ij,ij->i", weights.take(rows, axis=0), word_topics)
        topic_counts = weights * (scaled_counts @ topics)
    return weights, scaled_counts


def _compute_geometric_mean(concentration: Array, axis: int) -> Array:
    """Return exp(E[log x]) under the Dirichlet distributions whose parameters lie along `axis`."""
    return np.exp(digamma(concentration) - digamma(concentration.sum(axis=axis, keepdims=True)))


def _build_matrices(batch: TextBatch, corpus: Corpus, vocabulary: Array) -> tuple[csr_array, csr_array]:
    """Return the float32 TF-IDF and the float64 counts of the content words, each [texts, V]."""
    bag = batch.get_bag("content")
    columns = corpus.find_columns(batch, "content", vocabulary)
    tfidf = corpus.weigh_terms(batch, "content").tfidf.astype(np.float32)
    return (
        bag.to_sparse(columns, tfidf, len(vocabulary)),
        bag.to_sparse(columns, bag.counts.astype(float), len(vocabulary)),
    )


def _fit_word_vectors(counts: csr_array, seed: int) -> Array:
    """Factorize the positive pointwise mutual information of words in a text (Levy and Goldberg, 2014)."""
    stride = int(np.square(np.diff(counts.indptr), dtype=np.int64).sum()) // MAX_COOCCURRENCES + 1
    incidence = counts[::stride].sign()
    cooccurrence = (incidence.T @ incidence).tocoo()
    is_off_diagonal = cooccurrence.row != cooccurrence.col
    word, context, pair_counts = (
        x[is_off_diagonal] for x in (cooccurrence.row, cooccurrence.col, cooccurrence.data)
    )
    totals = np.bincount(word, pair_counts, counts.shape[1])
    smoothed = totals**0.75
    ppmi = np.log(pair_counts * smoothed.sum() / totals[word] / smoothed[context]).clip(0)
    vectors, singular_values = _compute_truncated_svd(
        csr_array((ppmi, (context, word)), cooccurrence.shape), seed
    )
    return normalize_vectors(vectors * np.sqrt(singular_values))


def _compute_truncated_svd(matrix: csr_array, seed: int) -> tuple[Array, Array]:
    """Return the leading right singular vectors, as columns, and their singular values."""
    from sklearn.utils.extmath import randomized_svd

    if not matrix.count_nonzero():
        return np.zeros((matrix.shape[1], 1)), np.zeros(1)
    rank = min(MAX_SVD_RANK, *matrix.shape)
    _, singular_values, vectors = randomized_svd(matrix.astype(np.float32), rank, n_iter=2, random_state=seed)
    return vectors.T, singular_values
