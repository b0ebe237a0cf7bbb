"""The step that computes the features of one text column or pair, from state fitted on the training texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self, override

import numpy as np

from podium.arrays import Array, Rows, find_sorted
from podium.examples import Examples
from podium.state import StateDirectory, stored_as
from podium_text.features import similarities
from podium_text.features.alignment import compute_alignment_features
from podium_text.features.nearest_texts import NearestTexts, TrainingRows
from podium_text.features.pair_graph import PairGraph, hash_pairs
from podium_text.features.target_encoding import TermColumns
from podium_text.features.topics import TopicModels
from podium_text.text_columns import (
    NEIGHBOR_COLUMNS,
    SEQUENCE_COLUMNS,
    TERM_COLUMNS,
    TEXT_ID_COLUMNS,
    RowwiseTextStep,
    TextColumns,
    stack_features,
)
from podium_text.tokenization.batch import TextBatch, split_sides
from podium_text.tokenization.document_frequency import Corpus, DocumentFrequencies
from podium_text.tokenization.term_arrays import normalize_vectors, take_or_default
from podium_text.tokenization.vocabulary import Vocabularies

SINGLE_LSI_FEATURE_COUNT = 32
PAIR_LSI_FEATURE_COUNT = 12
ALL_OUTPUTS = frozenset(
    ["text", "structure", *TERM_COLUMNS, *TEXT_ID_COLUMNS, *NEIGHBOR_COLUMNS, *SEQUENCE_COLUMNS]
)


@dataclass(frozen=True)
class _StoredState:
    column_names: Annotated[Sequence[str], stored_as("columns")]
    views: Annotated[list[str], stored_as("views")]
    outputs: Annotated[list[str], stored_as("outputs")]


@dataclass(frozen=True)
class TextStep(RowwiseTextStep):
    """Prepares the features of one text column or pair, and the arrays that the text models read.

    Attributes:
        text_columns: The columns to read.
        corpus: The training rows' document frequencies.
        topics: LSI, LDA and word vectors.
        vocabularies: The term ids.
        nearest_texts: The index of training texts. None for a single column.
        pair_graph: The graph of training pairs. None for a single column, or if no output needs it.
        outputs: The name prefixes of the columns to prepare. "text" and "structure" are feature matrices.
    """

    name = "text"

    text_columns: TextColumns
    corpus: Corpus
    topics: TopicModels
    vocabularies: Vocabularies
    nearest_texts: NearestTexts | None = None
    pair_graph: PairGraph | None = None
    outputs: frozenset[str] = ALL_OUTPUTS

    @property
    @override
    def reads(self) -> set[str]:
        return set(self.text_columns.names)

    @property
    def term_columns(self) -> TermColumns:
        """The prepared columns of term ids and TF-IDF weights."""
        id_count = self.vocabularies.count_term_ids(self.text_columns.is_pair)
        return TermColumns(self.text_columns.format_names(TERM_COLUMNS), id_count)

    def build_embedding_table(self, size: int) -> Array:
        """Return initial embeddings [word ids, `size`]: the leading word vector components, or zeros."""
        indices = find_sorted(self.topics.vocabulary, self.vocabularies.embedded_words)
        vectors = take_or_default(self.topics.word_vectors[:, :size], indices)
        return np.pad(vectors, ((2, 0), (0, size - vectors.shape[1])))

    @override
    def compute_columns(self, rows: Rows) -> Rows:
        batch = TextBatch(*(rows[name] for name in self.text_columns.names))
        columns = self.encode_texts(batch)
        if self.outputs & {"text", *NEIGHBOR_COLUMNS}:
            columns |= pack_features(self.compute_features(batch))[1]
        if self.pair_graph:
            pair_hashes = hash_pairs(batch)
            columns["structure"] = stack_features(self.pair_graph.compute_features(pair_hashes))
            columns |= self.pair_graph.encode_text_ids(pair_hashes)
        return {self.text_columns.format_name(name): values for name, values in columns.items()}

    def encode_texts(self, batch: TextBatch) -> Rows:
        """Return the term and sequence arrays among `outputs`, for the texts in `batch`."""
        columns = self.vocabularies.encode_terms(batch, self.corpus) if "terms" in self.outputs else {}
        if self.text_columns.is_pair and "word_ids" in self.outputs:
            columns |= self.vocabularies.encode_sequences(batch, self.corpus)
        return columns

    def compute_features(self, batch: TextBatch, training_rows: TrainingRows | None = None) -> Rows:
        """Compute the features that do not depend on the pair graph or on the target.

        Args:
            batch: The texts of N rows.
            training_rows: Identifies the texts if they are training rows.

        Returns:
            Features of shape [N] by name, and for a pair also the `NEIGHBOR_COLUMNS`.
        """
        embeddings = self.topics.transform(batch, self.corpus)
        if self.nearest_texts is None:
            return batch.compute_length_features() | _select_components(embeddings, SINGLE_LSI_FEATURE_COUNT)
        return {
            **similarities.compute_length_features(batch),
            **similarities.compute_edit_features(batch),
            **similarities.compute_overlap_features(batch),
            **similarities.compute_tfidf_features(batch, self.corpus),
            **similarities.compute_idf_features(batch, self.corpus),
            **similarities.compute_directional_features(batch),
            **similarities.compute_phrasing_features(batch),
            **similarities.compute_subsequence_features(batch),
            **compute_alignment_features(batch, self.corpus, self.topics),
            **_compare_embeddings(embeddings),
            **self.nearest_texts.compute_features(batch, self.corpus, training_rows),
        }

    @override
    def narrowed(self, needed: set[str]) -> Self | None:
        outputs = frozenset(name for name in self.outputs if self.text_columns.format_name(name) in needed)
        pair_graph = self.pair_graph if outputs & {"structure", *TEXT_ID_COLUMNS} else None
        return replace(self, outputs=outputs, pair_graph=pair_graph) if outputs else None

    @override
    def save(self, folder: Path) -> None:
        directory = StateDirectory(folder)
        directory.write_fields(
            _StoredState(self.text_columns.names, list(self.corpus.frequencies), sorted(self.outputs))
        )
        parts = {
            **self.corpus.frequencies,
            "topics": self.topics,
            "vocabularies": self.vocabularies,
            "lookalikes": self.nearest_texts,
            "structure": self.pair_graph,
        }
        for key, part in parts.items():
            if part is not None:
                # Format version 1 has a state.json for every part, even one that holds only arrays.
                (directory / key).write_json("state", {})
                (directory / key).write_fields(part)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        directory = StateDirectory(folder)
        state = directory.read_fields(_StoredState)
        return cls(
            TextColumns(tuple(state.column_names)),
            Corpus({view: (directory / view).read_fields(DocumentFrequencies) for view in state.views}),
            (directory / "topics").read_fields(TopicModels),
            (directory / "vocabularies").read_fields(Vocabularies),
            _read_optional(directory / "lookalikes", NearestTexts),
            _read_optional(directory / "structure", PairGraph),
            frozenset(state.outputs),
        )


def pack_features(values: Rows) -> tuple[list[str], Rows]:
    """Convert the `values` from `TextStep.compute_features` to prepared columns.

    Returns:
        The F feature names, and the columns: the matrix "text" [N, F] and any `NEIGHBOR_COLUMNS`.
    """
    features = {name: array for name, array in values.items() if name not in NEIGHBOR_COLUMNS}
    neighbors = {name: values[name] for name in NEIGHBOR_COLUMNS if name in values}
    return list(features), {"text": stack_features(features)} | neighbors


def find_text_steps(examples: Examples) -> list[TextStep]:
    """Return the `TextStep`s of `examples`, one for each text column or pair."""
    return [step for step in examples.steps if isinstance(step, TextStep)]


def _read_optional[T](directory: StateDirectory, dataclass_type: type[T]) -> T | None:
    return directory.read_fields(dataclass_type) if directory.path.is_dir() else None


def _select_components(embeddings: Rows, lsi_count: int) -> Rows:
    """Return the first `lsi_count` LSI components and all LDA topics as features."""
    matrices = {"lsi": embeddings["lsi"][:, :lsi_count], "lda": embeddings["lda"]}
    return {
        f"{name}_{index}": values
        for name, matrix in matrices.items()
        for index, values in enumerate(matrix.T)
    }


def _compare_embeddings(embeddings: Rows) -> Rows:
    """Return the components of each pair's mean of `embeddings` [2N, D], and its distances in each space."""
    means = {name: np.add(*split_sides(vectors)) / 2 for name, vectors in embeddings.items()}
    features = _select_components(means, PAIR_LSI_FEATURE_COUNT)
    for name, vectors in embeddings.items():
        features[f"{name}_cosine"] = np.multiply(*split_sides(normalize_vectors(vectors))).sum(axis=1)
        features[f"{name}_manhattan"] = np.abs(np.subtract(*split_sides(vectors))).sum(axis=1)
    return features
