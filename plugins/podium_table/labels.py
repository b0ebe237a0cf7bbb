"""Class labels: which cells are missing, which spellings are one class, and which class is positive."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.manifest import LabelType
from podium.parsing import BLANK_SPELLINGS, UnreadableError, to_numbers, to_text

MISSING = -1
"""The code of a cell without a label."""
UNKNOWN = -2
"""The code of a label that is none of the classes."""

MIN_MARKER_FRACTION = 0.15
"""A word such as "NA" is a class if its row count is over this fraction of the other classes' mean."""
MIN_CASE_VARIANT_FRACTION = 0.05
"""Short codes such as "a" and "A" are different classes if the rarer variants fill this fraction of rows."""
MAX_CODE_LENGTH = 2

_BOOLEAN_PAIRS = ({"yes", "no"}, {"true", "false"}, {"y", "n"}, {"t", "f"})
_WORD_MARKERS = frozenset(["NA", "N/A", "n/a", "None", "NULL", "null"])
_PUNCTUATION_MARKERS = frozenset(["?", "-", "."])
_MARKERS = frozenset(BLANK_SPELLINGS)
_INFERRED_TYPES: dict[str, LabelType] = {"boolean": "bool", "integer": "int", "floating": "float"}


@dataclass(frozen=True)
class Labels:
    """A target column as classes.

    Attributes:
        classes: Each class's most frequent spelling. Two classes are [negative, positive]. More are
            sorted, by value if all are numbers.
        codes: Each row's index into `classes`, or `MISSING`. Shape [N].
        label_type: The type in which predicted labels are returned.
        is_positive_by_frequency: Whether the positive class was chosen only for being the rarer one.
    """

    classes: list[str]
    codes: Array
    label_type: LabelType
    is_positive_by_frequency: bool

    def encode_column(self, column: pd.Series) -> Array:
        """Return the index into `classes` of each cell of `column`, or `MISSING` or `UNKNOWN`. Shape [N]."""
        row_indices, texts = pd.factorize(to_text(column))
        keys = to_text(pd.Series(self.classes, dtype="str"))
        folded_codes = {key.casefold(): code for code, key in enumerate(keys)}
        exact_codes = dict.fromkeys(_MARKERS, MISSING) | {key: code for code, key in enumerate(keys)}
        codes = [exact_codes.get(text, folded_codes.get(text.casefold(), UNKNOWN)) for text in texts]
        return np.array(codes, int)[row_indices]

    def encode_rankings(self, column: pd.Series) -> Array:
        """Convert cells of space-separated labels, best first, to scores [N, K]. An absent class gets NaN.

        Raises:
            InputError: If a label is not one of `classes`.
        """
        # A label may itself contain spaces, so the longest class that matches is one token.
        escaped = [re.escape(label) for label in sorted(self.classes, key=len, reverse=True)]
        pattern = rf"(?:{'|'.join(escaped)})(?!\S)|\S+"
        tokens = pd.Series([re.findall(pattern, cell) for cell in to_text(column)]).explode().dropna()
        codes = self.encode_column(tokens)
        for label in tokens[codes < 0]:
            raise InputError(
                f"Column {column.name!r} has {label!r}, which is not a training class. "
                f"Use one of {self.classes[:20]}."
            )
        scores = np.full((len(column), len(self.classes)), np.nan)
        np.fmax.at(scores, (tokens.index.to_numpy(), codes), -tokens.groupby(level=0).cumcount().to_numpy())
        return scores


def encode_labels(column: pd.Series, positive_label: object = None, *, is_ordinal: bool = False) -> Labels:
    """Find the classes of a target column.

    Args:
        column: The labels of all training rows. Their frequencies decide whether "NA" is a class.
        positive_label: The positive one of two classes. By default it is 1, true or yes in any letter
            case, and otherwise the rarer class.
        is_ordinal: Whether numbers are relevance grades, so that the larger of two is positive.

    Returns:
        The classes and each row's code.

    Raises:
        InputError: If `positive_label` is set and is not one of exactly two classes.
    """
    row_indices, distinct = pd.factorize(column)
    values = pd.Series(np.asarray(distinct) if column.dtype == "category" else distinct)
    spellings = pd.DataFrame(
        {
            "spelling": values.astype("str").str.strip(),
            "key": pd.Series(to_text(values), dtype="str"),
            "count": np.bincount(row_indices[row_indices >= 0], minlength=len(values)),
        }
    )
    spellings = spellings[~spellings["key"].isin(_find_missing_markers(spellings))]
    if not _is_case_significant(spellings):
        spellings = spellings.assign(key=spellings["key"].str.casefold())
    by_key = spellings.sort_values(["count", "spelling"], ascending=False).groupby("key")
    classes = by_key.agg({"spelling": "first", "count": "sum"}).sort_values("spelling")
    if (numbers := _parse_numbers(classes["spelling"])) is not None:
        classes = classes.iloc[np.argsort(numbers, kind="stable")]
    label_type = _infer_label_type(values[spellings.index], column.attrs.get("is_text", False))
    labels = Labels(classes["spelling"].tolist(), np.zeros(0, int), label_type, False)

    positive_index: int | None
    if positive_label is not None:
        positive_index = _match_positive_label(labels, positive_label, column)
    elif len(classes) != 2 or (is_ordinal and numbers is not None):
        positive_index = 1
    else:
        is_true = match_true_labels(labels.classes)
        positive_index = int(is_true.argmax()) if is_true.sum() == 1 else None
    is_by_frequency = positive_index is None
    if positive_index == 0 or (is_by_frequency and classes["count"].iloc[0] < classes["count"].iloc[1]):
        classes = classes[::-1]
    # The extra last entry is for pandas' code -1, an empty cell.
    codes = np.full(len(values) + 1, MISSING)
    codes[spellings.index] = classes.index.get_indexer(spellings["key"])
    return Labels(classes["spelling"].tolist(), codes[row_indices], label_type, is_by_frequency)


def _find_missing_markers(spellings: pd.DataFrame) -> Collection[str]:
    """Return the markers that mean "no label" in this column. The others name classes."""
    is_marker = spellings["key"].isin(_MARKERS)
    counts = spellings[~is_marker].groupby(spellings["key"][~is_marker].str.casefold())["count"].sum()
    if not is_marker.any() or set(counts.index) in _BOOLEAN_PAIRS:
        return _MARKERS
    if len(counts) and pd.to_numeric(counts.index, errors="coerce").notna().all():
        return _MARKERS
    # Among many classes, a rare "NA" (Namibia) is as plausible as the other rare ones.
    min_count = MIN_MARKER_FRACTION * counts.mean() if len(counts) > 1 else 0
    min_count = min(min_count, counts.min() - 1) if len(counts) > 2 else min_count
    has_punctuation = not all(any(map(str.isalnum, key)) for key in counts.index)
    candidates = _WORD_MARKERS | _PUNCTUATION_MARKERS if has_punctuation else _WORD_MARKERS
    return _MARKERS - (candidates & set(spellings["key"][spellings["count"] > min_count]))


def _is_case_significant(spellings: pd.DataFrame) -> bool:
    """Return whether letter case separates classes, as in the genotypes "AA", "Aa" and "aa"."""
    counts = spellings.groupby("key")["count"].sum()
    folded = counts.index.str.casefold()
    if set(folded) in _BOOLEAN_PAIRS or (folded[folded.duplicated()].str.len() > MAX_CODE_LENGTH).any():
        return False
    variant_count = counts.sum() - counts.groupby(folded).max().sum()
    return bool(variant_count >= MIN_CASE_VARIANT_FRACTION * counts.sum())


def _parse_numbers(spellings: pd.Series) -> Array | None:
    try:
        numbers = to_numbers(spellings)
    except UnreadableError:
        return None
    return None if np.isnan(numbers).any() else numbers


def match_true_labels(labels: Iterable[str]) -> Array:
    """Return a mask [N] of the `labels` that are 1, true or yes, in any letter case."""
    texts = pd.Series(list(labels), dtype="str")
    is_true = texts.str.casefold().isin(["true", "yes"]) | (pd.to_numeric(texts, errors="coerce") == 1)
    return is_true.to_numpy(bool)


def _match_positive_label(labels: Labels, positive_label: object, column: pd.Series) -> int:
    index = int(labels.encode_column(pd.Series([str(positive_label)]))[0])
    location = f"{column.attrs.get('source', 'train')}, column {column.name!r}"
    if len(labels.classes) != 2:
        raise InputError(
            f"positive_label needs 2 classes, but {location} has {len(labels.classes):,}. "
            f"Remove positive_label={positive_label!r}."
        )
    if index < 0:
        raise InputError(
            f"positive_label={positive_label!r} is not a class of {location}. Use one of {labels.classes}."
        )
    return index


def _infer_label_type(values: pd.Series, is_text_file: bool) -> LabelType:
    """Return the type of the labels. For a text file, it is the type that writes them back unchanged."""
    if not is_text_file:
        return _INFERRED_TYPES.get(pd.api.types.infer_dtype(values), "str")
    if values.isin(["True", "False"]).all():
        return "bool"
    return "int" if values.astype("str").str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all() else "str"
