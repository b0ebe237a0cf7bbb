"""Features from a sentence encoder: principal components, pair similarities and token alignment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self, override

import numpy as np

from podium.arrays import Array, Rows, concatenate_rows, count_rows, iterate_batches, sample_by_stride
from podium.effort import Effort
from podium.errors import BudgetError
from podium.examples import Examples
from podium.features import Proposal
from podium.state import StateDirectory, stored_as
from podium_text.embeddings.encoder import SentenceEncoder
from podium_text.features.similarities import compute_min_max
from podium_text.text_columns import RowwiseTextStep, TextColumns, find_text_columns, stack_features
from podium_text.tokenization.term_arrays import divide_safely, normalize_vectors

SINGLE_COMPONENT_COUNT = 48
PAIR_COMPONENT_COUNT = 16
BATCH_ROWS = 512
MAX_PCA_ROWS = 20_000
MIN_MATCH_COSINE = 0.5
"""A token is unmatched if its best cosine with the other text's tokens is below this."""
_ALIGNMENT_STATISTICS = ("mean", "weighted", "worst", "unmatched", "spread")


@dataclass(frozen=True)
class _StoredState:
    column_names: Annotated[Sequence[Sequence[str]], stored_as("subjects")]


@dataclass(frozen=True)
class SentenceStep(RowwiseTextStep):
    """Prepares the feature matrix "sentence" of each text column or pair.

    Attributes:
        encoder: The pretrained model.
        components: For each text column or pair, the principal axes [components, D] of its embeddings.
    """

    name = "sentence_encoder"

    encoder: SentenceEncoder
    components: dict[TextColumns, Array]

    @property
    @override
    def reads(self) -> set[str]:
        return {name for text_columns in self.components for name in text_columns.names}

    @override
    def compute_columns(self, rows: Rows) -> Rows:
        columns = {}
        for text_columns, components in self.components.items():
            encoded = concatenate_rows(list(_encode_batches(self.encoder, text_columns, rows)))
            columns[text_columns.format_name("sentence")] = stack_features(
                _project_embeddings(encoded, components)
            )
        return columns

    @override
    def narrowed(self, needed: set[str]) -> Self | None:
        kept = {key: axes for key, axes in self.components.items() if key.format_name("sentence") in needed}
        return replace(self, components=kept) if kept else None

    @override
    def save(self, folder: Path) -> None:
        directory = StateDirectory(folder)
        self.encoder.save(directory / "encoder")
        directory.write_fields(_StoredState([text_columns.names for text_columns in self.components]))
        for index, components in enumerate(self.components.values()):
            directory.write_array(f"axes{index}", components)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        directory = StateDirectory(folder)
        components = {
            TextColumns(tuple(names)): directory.read_array(f"axes{index}")
            for index, names in enumerate(directory.read_fields(_StoredState).column_names)
        }
        return cls(SentenceEncoder.load(directory / "encoder"), components)


def fit_sentence_features(
    encoder: SentenceEncoder, examples: Examples, effort: Effort, timeout_seconds: float
) -> Proposal:
    """Encode the training texts, and fit their principal components.

    Args:
        encoder: The pretrained model.
        examples: The training rows.
        effort: Supplies the clock and the thread count.
        timeout_seconds: The limit on the total encoding time.

    Returns:
        The features, their prepared columns for `examples`, and one `SentenceStep`.

    Raises:
        BudgetError: As soon as the time so far extrapolates to over `timeout_seconds`.
    """
    all_text_columns = find_text_columns(examples)
    total_count = sum(len(text_columns.names) * len(examples) for text_columns in all_text_columns)
    encoded_count = 0
    start_time = effort.now()

    def estimate_overrun() -> float | None:
        """Return the projected total seconds if they exceed the timeout."""
        seconds = (effort.now() - start_time) * total_count / encoded_count
        return seconds if encoded_count < total_count and seconds > timeout_seconds else None

    proposal = Proposal([])
    components = {}
    for text_columns in all_text_columns:
        parts = []
        for part in _encode_batches(encoder, text_columns, examples.columns, effort.threads):
            parts.append(part)
            encoded_count += len(text_columns.names) * count_rows(part)
            if (seconds := effort.decide("sentence_encoder_overrun", estimate_overrun)) is not None:
                raise BudgetError(
                    f"settings.sentence_encoder needs about {seconds:.0f} s for {total_count:,} training "
                    f"texts, but `budget` leaves {timeout_seconds:.0f} s. Give a budget of "
                    f"{2 * seconds:.0f} s, or a smaller encoder."
                )
        encoded = concatenate_rows(parts)
        component_count = PAIR_COMPONENT_COUNT if text_columns.is_pair else SINGLE_COMPONENT_COUNT
        components[text_columns] = _fit_pca(encoded["embedding"], component_count)
        features = _project_embeddings(encoded, components[text_columns])
        proposal.features += text_columns.build_features("sentence", list(features))
        proposal.columns[text_columns.format_name("sentence")] = stack_features(features)
    return replace(proposal, steps=[SentenceStep(encoder, components)])


def _encode_batches(
    encoder: SentenceEncoder, text_columns: TextColumns, rows: Rows, threads: int = 1
) -> Iterator[Rows]:
    """Yield "embedding" [batch, D], a text's unit vector or a pair's mean, and a pair's similarities."""
    for batch in iterate_batches({name: rows[name] for name in text_columns.names}, BATCH_ROWS):
        tokens = encoder.embed_tokens(np.concatenate([batch[name] for name in text_columns.names]), threads)
        pooled = encoder.pool_tokens(tokens)
        yield (
            _compare_pairs(tokens, pooled)
            if text_columns.is_pair
            else {"embedding": normalize_vectors(pooled)}
        )


def _compare_pairs(tokens: list[Array], pooled: Array) -> Rows:
    """Compare the first half of the texts with the second half."""
    first, second = np.split(normalize_vectors(pooled), 2)
    alignments = np.array(list(map(_align_tokens, tokens[: len(first)], tokens[len(first) :], strict=True)))
    columns = {
        "embedding": (first + second) / 2,
        "sentence_cosine": (first * second).sum(axis=1),
        "sentence_manhattan": np.abs(first - second).sum(axis=1),
        **compute_min_max("sentence_norm", *np.split(np.linalg.norm(pooled, axis=1), 2)),
    }
    for index, name in enumerate(_ALIGNMENT_STATISTICS):
        columns |= compute_min_max(f"token_match_{name}", alignments[:, 0, index], alignments[:, 1, index])
    return columns


def _align_tokens(first: Array, second: Array) -> list[tuple[float, ...]]:
    """Return for each text the `_ALIGNMENT_STATISTICS` of its tokens' best cosines, as in BERTScore."""

    def summarize_matches(best: Array, tokens: Array) -> tuple[float, ...]:
        weights = np.square(tokens).sum(axis=1)
        weighted_mean = float(divide_safely((best * weights).sum(), weights.sum()))
        return best.mean(), weighted_mean, best.min(), (best < MIN_MATCH_COSINE).mean(), best.std()

    # The special tokens at both ends always match, so they are dropped unless the text has no others.
    first, second = (tokens[1:-1] if len(tokens) > 2 else tokens for tokens in (first, second))
    cosines = np.einsum("id,jd->ij", normalize_vectors(first), normalize_vectors(second))
    return [summarize_matches(cosines.max(axis=1), first), summarize_matches(cosines.max(axis=0), second)]


def _fit_pca(vectors: Array, component_count: int) -> Array:
    sample = sample_by_stride(vectors, MAX_PCA_ROWS).astype(np.float64)
    centered = sample - sample.mean(axis=0)
    axes = np.linalg.eigh(centered.T @ centered).eigenvectors.T[::-1]
    return np.ascontiguousarray(axes[:component_count], np.float32)


def _project_embeddings(encoded: Rows, components: Array) -> Rows:
    """Return `encoded`, with "embedding" replaced by one feature for each principal component."""
    # Unlike a BLAS product, einsum rounds a row identically in every batch size.
    projections = np.einsum("id,jd->ji", encoded["embedding"], components)
    features = {name: values for name, values in encoded.items() if name != "embedding"}
    return features | {f"sentence_{index}": values for index, values in enumerate(projections)}
