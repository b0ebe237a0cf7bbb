"""Fits a `TextStep`, and computes the training rows' features as the step would for test rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from podium.arrays import Array, Rows, concatenate_rows, take_rows
from podium.examples import Examples
from podium.features import Feature, Proposal
from podium.inner_folds import InnerFolds
from podium_text.features.nearest_texts import NearestTexts
from podium_text.features.pair_graph import PairGraph, hash_pairs
from podium_text.features.similarities import TFIDF_VIEWS
from podium_text.features.step import TextStep, pack_features
from podium_text.features.target_encoding import build_target_mean_features, build_term_score_features
from podium_text.features.topics import TopicModels
from podium_text.text_columns import TextColumns, stack_features
from podium_text.tokenization.batch import TextBatch
from podium_text.tokenization.document_frequency import Corpus, DocumentFrequencies
from podium_text.tokenization.vocabulary import TERM_VIEWS, Vocabularies
from podium_text.tokenization.words import MAX_CHARACTERS

BATCH_CHARACTERS = 2_500_000
"""Texts are tokenized in batches of about this size, which bounds memory."""


class _StridedBatches:
    """Yields row indices with their tokenized texts. Only the first batch, a uniform sample, is cached."""

    def __init__(self, columns: list[Array]) -> None:
        character_count = sum(min(len(text), MAX_CHARACTERS) for column in columns for text in column)
        batch_count = character_count // BATCH_CHARACTERS + 1
        self._columns = columns
        self.batch_rows = [np.arange(start, len(columns[0]), batch_count) for start in range(batch_count)]
        self.sample = self._tokenize_rows(self.batch_rows[0])

    def __iter__(self) -> Iterator[tuple[Array, TextBatch]]:
        yield self.batch_rows[0], self.sample
        yield from ((rows, self._tokenize_rows(rows)) for rows in self.batch_rows[1:])

    def restore_row_order(self, parts: list[Rows]) -> Rows:
        """Concatenate `parts`, one for each batch, in the original row order."""
        return take_rows(concatenate_rows(parts), np.argsort(np.concatenate(self.batch_rows)))

    def _tokenize_rows(self, rows: Array) -> TextBatch:
        return TextBatch(*(column[rows] for column in self._columns))


def fit_text_features(text_columns: TextColumns, examples: Examples, seed: int) -> Proposal:
    """Fit the features of one text column or pair.

    Args:
        text_columns: The columns to read.
        examples: The training rows.
        seed: Seeds the topic models.

    Returns:
        The non-constant features, their prepared columns for `examples`, and one `TextStep`.
    """
    is_pair = text_columns.is_pair
    batches = _StridedBatches([examples.columns[name] for name in text_columns.names])
    inner_folds = InnerFolds.from_examples(examples)
    corpus = _build_corpus(batches, TFIDF_VIEWS if is_pair else ("content", *TERM_VIEWS))
    step = TextStep(
        text_columns,
        corpus,
        TopicModels.fit(batches.sample, corpus, seed, with_word_vectors=is_pair),
        Vocabularies.fit(batches.sample, corpus),
        NearestTexts.fit(batches.sample, batches.batch_rows[0], corpus) if is_pair else None,
    )
    parts = []
    for rows, batch in batches:
        names, columns = pack_features(step.compute_features(batch, (rows, inner_folds)))
        parts.append(columns | step.encode_texts(batch) | ({"pairs": hash_pairs(batch)} if is_pair else {}))
    columns = batches.restore_row_order(parts)
    features = _select_varying(text_columns.build_features("text", names), columns["text"])
    features += build_term_score_features(text_columns, step.term_columns, examples)
    if is_pair:
        graph = PairGraph(columns.pop("pairs"))
        step = replace(step, pair_graph=graph)
        graph_features = graph.compute_training_features(inner_folds)
        columns |= {"structure": stack_features(graph_features), **graph.encode_text_ids(graph.pair_hashes)}
        features += _select_varying(
            text_columns.build_features("structure", list(graph_features)), columns["structure"]
        )
        features += build_target_mean_features(text_columns, len(graph.text_hashes), examples)
    prepared = {text_columns.format_name(name): values for name, values in columns.items()}
    return Proposal(features, prepared, [replace(step, corpus=replace(corpus, leave_one_out=False))])


def _select_varying(features: list[Feature], matrix: Array) -> list[Feature]:
    return list(compress(features, np.ptp(matrix, axis=0)))


def _build_corpus(batches: _StridedBatches, views: tuple[str, ...]) -> Corpus:
    totals: dict[str, DocumentFrequencies] = {}
    for _, batch in batches:
        for view in views:
            frequencies = DocumentFrequencies.from_texts(batch, view)
            totals[view] = totals[view] + frequencies if view in totals else frequencies
    return Corpus(totals, leave_one_out=True)
