"""The "parts" operator: features from the fields and the items of delimited strings."""

import re
from collections.abc import Iterator
from typing import override

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.examples import Examples
from podium.expressions import Column, Evaluator, Expr
from podium.features import Feature
from podium.parsing import MISSING_SPELLINGS
from podium_table.duplicates import MIN_RATE_RATIO
from podium_table.operators import (
    MAX_SMALL_LEVELS,
    MAX_UNENCODED_LEVELS,
    TableOperator,
    build_vocabulary,
    generate_encodings,
)
from podium_table.strings.expressions import LAST_PART, Matches, ParseNumber, Part, PartCount
from podium_table.strings.layout import ITEM_PADDING, Fields, ItemSet, infer_layout

MAX_SPLIT_COLUMNS = 20
MAX_DEPTH = 2
"""A field is split once more, as "Smith, Mr. John" is at the comma and then at the spaces."""
MIN_NUMBER_FRACTION = 0.95
MIN_REPEATED_FRACTION = 0.2


class Parts(TableOperator):
    """The fields of delimited strings, with their group sizes and target means, and the items of lists."""

    @override
    def generate_features(self, examples: Examples) -> Iterator[Feature]:
        identifiers = [column.name for column in examples.inputs if column.role == "id"]
        paired = {name for pair in examples.task.text_pairs for name in pair}
        names = [name for name in [*examples.named("category", "text"), *identifiers] if name not in paired]
        layouts = {name: layout for name in names if (layout := infer_layout(examples.columns[name]))}
        for name, layout in list(layouts.items())[:MAX_SPLIT_COLUMNS]:
            yield from _ColumnSplitter(examples).generate_features(name, Column(name), layout, 1)


def compute_repeated_fraction(values: Array) -> float:
    """Return the fraction of the [N] strings `values` that occur twice or more, without missing values."""
    present = _index_present(values)
    return float(present.duplicated(keep=False).sum() / max(len(present), 1))


def are_groups_shared(values: Array, test_values: Array) -> bool:
    """Return whether `test_values` [M] occur in `values` [N] about as often as `values` repeat."""
    present = _index_present(test_values)
    seen_count = present.isin(values).sum()
    return bool(seen_count >= MIN_RATE_RATIO * compute_repeated_fraction(values) * len(present))


def _index_present(values: Array) -> pd.Index:
    index = pd.Index(values, dtype=object)
    return index[~index.isin(MISSING_SPELLINGS)]


class _ColumnSplitter:
    """Builds the features of one string column."""

    def __init__(self, examples: Examples) -> None:
        self.examples = examples
        self.evaluate = Evaluator(examples.columns)
        self.evaluate_test = Evaluator(examples.test_sample) if examples.test_sample else None

    def generate_features(
        self, name: str, source: Expr, layout: Fields | ItemSet, depth: int
    ) -> Iterator[Feature]:
        """Yield the features of the strings `source`, which have been split `depth - 1` times."""
        if isinstance(layout, ItemSet):
            yield from _generate_item_features(name, source, layout)
            return
        if LAST_PART in layout.indices:
            yield Feature(f"part_count({name})", PartCount(source, layout.delimiter))
        for index in layout.indices:
            part_name = f"last_part({name})" if index == LAST_PART else f"part({name}, {index + 1})"
            yield from self._generate_field_features(part_name, Part(source, layout.delimiter, index), depth)

    def _generate_field_features(self, name: str, part: Expr, depth: int) -> Iterator[Feature]:
        values = self.evaluate(part)
        code = build_vocabulary(part, values)
        is_small = len(code.values) <= MAX_SMALL_LEVELS
        is_repeated = compute_repeated_fraction(values) >= MIN_REPEATED_FRACTION
        numbers = self.evaluate(ParseNumber(part))
        numbers = numbers[~np.isnan(numbers)]
        is_number = len(numbers) >= MIN_NUMBER_FRACTION * len(_index_present(values))
        if is_number:
            # A serial number gives the file's row order, which says nothing about new rows.
            is_serial = not (numbers % 1).any() and not is_repeated and pd.Index(numbers).is_unique
            if not is_serial:
                yield Feature(name, ParseNumber(part))
        elif is_small and is_repeated and len(code.values) > 1:
            yield Feature(name, code)
        if is_repeated and len(code.values) > MAX_UNENCODED_LEVELS and self._is_shared(part):
            yield from generate_encodings([(name, code)], self.examples)
        if not is_number and depth < MAX_DEPTH and (layout := infer_layout(values)):
            yield from self.generate_features(name, part, layout, depth + 1)

    def _is_shared(self, part: Expr) -> bool:
        """Return whether new rows belong to the training rows' groups, so that their statistics apply."""
        if self.evaluate_test is None:
            return True
        return are_groups_shared(self.evaluate(part), self.evaluate_test(part))


def _generate_item_features(name: str, source: Expr, layout: ItemSet) -> Iterator[Feature]:
    delimiter = re.escape(layout.delimiter)
    padding = f"[{re.escape(ITEM_PADDING)}]*"
    yield Feature(f"item_count({name})", PartCount(source, layout.delimiter) - Matches(source, padding))
    for item in layout.items:
        pattern = f"(?s:(.*{delimiter})?{padding}{re.escape(item)}{padding}({delimiter}.*)?)"
        yield Feature(f"contains({name}, {item})", Matches(source, pattern))
