"""The plugin's unit of input, one text column or a pair, and the names of the columns that it prepares."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import numpy as np

from podium.arrays import Array, Rows, count_rows, take_rows
from podium.examples import Examples
from podium.expressions import Column
from podium.features import Feature
from podium.steps import Step

# Released graphs read these prepared columns, so their names are fixed.
TERM_COLUMNS = ("terms", "term_weights")
TEXT_ID_COLUMNS = ("text_ids", "text_id_weights")
NEIGHBOR_COLUMNS = ("lookalike_rows", "lookalike_weights")
SEQUENCE_COLUMNS = ("word_ids", "word_rarities", "word_matches")

TERM_SCORE_TAG = "term_score"
"""Marks linear scores of the terms, which are redundant for a model that reads the terms themselves."""


@dataclass(frozen=True)
class TextColumns:
    """One text column, or a pair that is compared.

    Attributes:
        names: One or two column names.
    """

    names: tuple[str, ...]

    @property
    def is_pair(self) -> bool:
        """Whether there are two columns."""
        return len(self.names) == 2

    def format_name(self, prefix: str) -> str:
        """Return the name of the feature or prepared column `prefix` of these columns.

        >>> TextColumns(("query", "title")).format_name("words_cosine")
        'words_cosine(query, title)'
        """
        return f"{prefix}({', '.join(self.names)})"

    def format_names(self, prefixes: tuple[str, ...]) -> tuple[str, ...]:
        """Return `format_name` of each of `prefixes`."""
        return tuple(map(self.format_name, prefixes))

    def build_features(self, matrix_prefix: str, prefixes: list[str]) -> list[Feature]:
        """Return a feature for each of `prefixes`, which name the columns of the matrix `matrix_prefix`."""
        matrix_name = self.format_name(matrix_prefix)
        return [
            Feature(self.format_name(prefix), Column(matrix_name, index))
            for index, prefix in enumerate(prefixes)
        ]


def find_text_columns(examples: Examples) -> list[TextColumns]:
    """Return the task's `text_pairs`, followed by each text column of `examples` that is in no pair."""
    names = examples.named("text")
    pairs = [pair for pair in dict.fromkeys(examples.task.text_pairs) if set(pair) <= set(names)]
    singles = [(name,) for name in names if not any(name in pair for pair in pairs)]
    return [TextColumns(columns) for columns in (*pairs, *singles)]


def stack_features(features: Rows) -> Array:
    """Return F `features` of shape [N] as a float32 matrix [N, F]."""
    return np.ascontiguousarray(np.array(list(features.values()), np.float32).T)


class RowwiseTextStep(Step):
    """A step that adds columns, where each row's values depend only on that row's texts."""

    @abstractmethod
    def compute_columns(self, rows: Rows) -> Rows:
        """Return the new columns for `rows`, which holds at least one row."""

    @override
    def prepare(self, rows: Rows) -> Rows:
        if count_rows(rows):
            return rows | self.compute_columns(rows)
        placeholder = {name: np.array([""], object) for name in self.reads}
        return rows | take_rows(self.compute_columns(placeholder), slice(0))
