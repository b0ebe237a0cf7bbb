"""The generators of candidate features for a single table."""

from collections.abc import Iterable, Iterator
from itertools import batched, chain, combinations, islice, product
from typing import override

import numpy as np

from podium.arrays import sample_by_stride
from podium.expressions import Bin, Code, Column, Expr, Vocabulary, sqrt
from podium.features import Feature, Proposal
from podium.formulas import cross_codes
from podium_table.candidates import Generator, Round
from podium_table.coordinates import find_coordinate_pairs
from podium_table.encoders import Frequency, GroupStatistic, TargetMean
from podium_table.group_distributions import DISTINCT_COUNT, QUANTILE_LEVELS, GroupDistribution
from podium_table.operators import TARGET_MEAN_TAGS, generate_encodings

BATCH_SIZE = 90
CROSS_SEPARATOR = " & "
BUCKET_COUNT = 12
MAX_PAIRED_FEATURES = 12
"""Only this many top-ranked features are combined in pairs."""
MIN_ROWS_PER_VALUE = 1.3
"""A number column with more rows than this per distinct value is also tried as a category."""
MIN_DIGIT_VALUES = 100
MAX_DIGIT_SAMPLE_ROWS = 5000
MAX_DECIMALS = 3
"""A number with more decimals is taken as computed, so its last digits are noise."""


class CrossGenerator(Generator):
    """Target and frequency encodings of numbers as categories, of pairs, and in later rounds of more keys."""

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        keys = list(_rank_group_keys(round).items())[:MAX_PAIRED_FEATURES]
        singles = generate_encodings(_find_discrete_numbers(round).items(), round.examples)
        crosses = generate_encodings(_generate_crosses(keys, round), round.examples)
        yield from _batch_features(chain(islice(singles, BATCH_SIZE // 3), crosses))


class ArithmeticGenerator(Generator):
    """Sums, differences, products and ratios of the most important numbers."""

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        numbers = _rank_numbers(round)[:MAX_PAIRED_FEATURES]
        pairs = ((first, second) for index, second in enumerate(numbers) for first in numbers[:index])
        yield from _batch_features(chain.from_iterable(map(_generate_arithmetic, pairs)))


class GroupStatisticGenerator(Generator):
    """A number's mean and standard deviation within a category, and its difference from that mean."""

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        keys = _rank_large_keys(round)
        yield from _batch_features(
            Feature(f"{statistic}({name}, by {key})", GroupStatistic(code, number, statistic))
            for (key, code), (name, number) in product(keys[:5], _rank_numbers(round)[:6])
            for statistic in ("mean", "deviation", "excess")
            if not number.columns() <= code.columns()
        )


class DistributionGenerator(Generator):
    """Within a category: quantiles of a regression's target and of numbers, and distinct counts of keys."""

    is_deferred = True

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        keys = _rank_large_keys(round)[:3]
        target = [("target", None)] if round.examples.problem == "regression" else []
        operands: list[tuple[str, Expr | None, str]] = [
            *((name, values, statistic) for name, values in target for statistic in QUANTILE_LEVELS),
            *((name, code, DISTINCT_COUNT) for name, code in list(_rank_group_keys(round).items())[:4]),
            *(
                (name, number, statistic)
                for name, number in _rank_numbers(round)[:2]
                for statistic in ("min", "median", "max")
            ),
        ]
        yield from _batch_features(
            Feature(
                f"{statistic}({name}, by {key})",
                GroupDistribution(code, values, statistic),
                TARGET_MEAN_TAGS if values is None else frozenset(),
            )
            for (key, code), (name, values, statistic) in product(keys, operands)
            if values is None or not values.columns() <= code.columns()
        )


class DigitGenerator(Generator):
    """The last digits of the most important number columns, and the encodings of their rounded values."""

    is_deferred = True

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        names = [name for name, _ in _rank_numbers(round) if round.examples.roles.get(name) == "number"]
        yield from _batch_features(chain.from_iterable(_generate_digits(name, round) for name in names[:6]))


class CoordinateGenerator(Generator):
    """For a latitude and a longitude: rotations, distance from the center, and statistics of grid cells."""

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        if round.order > 1:
            return
        columns = round.examples.columns
        for latitude, longitude in find_coordinate_pairs(round.examples.named("number")):
            center = [float(np.nanmedian(columns[name])) for name in (latitude, longitude)]
            y = Column(latitude) - center[0]
            x = (Column(longitude) - center[1]) * np.cos(np.radians(center[0]))
            pair_name = f"{latitude}, {longitude}"
            cells = [(f"cell({pair_name}, {grid})", code) for grid, code in _generate_grids(y, x, round)]
            rotations = [
                Feature(f"rotated({pair_name}, {degrees})", _project_on_axis(y, x, degrees))
                for degrees in (22, 45, 68, 112, 135, 158)
            ]
            distance = Feature(f"distance_from_centre({pair_name})", sqrt(x * x + y * y))
            yield Proposal([*rotations, distance, *generate_encodings(cells, round.examples)])
            numbers = [pair for pair in _rank_numbers(round) if pair[0] not in (latitude, longitude)]
            yield from _batch_features(
                Feature(f"{statistic}({name}, by {key})", GroupStatistic(code, number, statistic))
                for (key, code), (name, number) in product(cells[2::3], numbers[:5])
                for statistic in ("mean", "excess")
            )


def _generate_crosses(keys: list[tuple[str, Code]], round: Round) -> Iterator[tuple[str, Code]]:
    seen_names = set()
    for i, j in sorted(combinations(range(len(keys)), 2), key=lambda pair: pair[1] + pair[0] / 2):
        first_name, first = keys[i]
        second_name, second = keys[j]
        parts = sorted({*first_name.split(CROSS_SEPARATOR), *second_name.split(CROSS_SEPARATOR)})
        name = CROSS_SEPARATOR.join(parts)
        if name in seen_names or first.columns() & second.columns() or len(parts) > round.order + 1:
            continue
        seen_names.add(name)
        code = cross_codes(first, second, round.evaluate)
        # A cross adds nothing if one key determines the other, or if it is unique for each row.
        if 1.02 * max(first.levels, second.levels) < code.levels < len(round.examples) / 1.1:
            yield name, code


def _generate_arithmetic(operands: Iterable[tuple[str, Expr]]) -> Iterator[Feature]:
    (first_name, a), (second_name, b) = sorted(operands, key=lambda operand: operand[0])
    for symbol, expr in (("+", a + b), ("-", a - b), ("*", a * b), ("/", a / b)):
        yield Feature(f"({first_name} {symbol} {second_name})", expr)


def _generate_digits(name: str, round: Round) -> Iterator[Feature]:
    values = sample_by_stride(round.examples.columns[name], MAX_DIGIT_SAMPLE_ROWS)
    values = np.unique(values[np.isfinite(values)])
    if len(values) < MIN_DIGIT_VALUES:
        return
    exact_counts = (count for count in range(MAX_DECIMALS + 1) if (values.round(count) == values).all())
    if (decimal_count := next(exact_counts, None)) is not None:
        # The remainder of a whole number is exact, whereas that of a decimal fraction is not.
        whole = (abs(Column(name)) * 10**decimal_count + 0.5) // 1
        for count in sorted({1, 2, decimal_count or 3}):
            yield Feature(f"last_digits({name}, {count})", whole % 10**count)
    low, high = np.quantile(values, [0.05, 0.95])
    for exponent in np.floor(np.log10(high - low)) - np.array([1, 2]):
        rounded = (Column(name) / 10**exponent + 0.5) // 1
        code = Vocabulary(rounded, round.evaluate(rounded))
        if code.levels < len(values) / 2:
            yield from generate_encodings([(f"round({name}, {10**exponent:g})", code)], round.examples)


def _generate_grids(y: Expr, x: Expr, round: Round) -> Iterator[tuple[str, Code]]:
    """Yield named grids at several scales and angles, so that no single grid's borders matter."""
    extent = max(float(np.ptp(np.nanquantile(round.evaluate(axis), [0.01, 0.99]))) for axis in (y, x))
    for cell_count, degrees in product((16, 40, 100, 200, 400, 800), (0, 30, 60)):
        cell_size = extent / cell_count
        row, column = (
            (_project_on_axis(y, x, angle) / cell_size + 0.37) // 1 for angle in (degrees, degrees + 90)
        )
        cell = row * 1e6 + column
        yield f"1/{cell_count} at {degrees}", Vocabulary(cell, round.evaluate(cell))


def _rank_numbers(round: Round) -> list[tuple[str, Expr]]:
    """Return the names and expressions of the numeric features that need no fitting, most important first."""
    return [
        (feature.name, feature.source)
        for feature in round.ranked
        if isinstance(feature.source, Expr) and not feature.levels and not feature.tags & {"missing", "codes"}
    ]


def _rank_group_keys(round: Round) -> dict[str, Code]:
    """Return the keys to group by, most important first: categories, accepted crosses, and binned numbers."""
    keys: dict[str, Code] = {}
    for feature in round.ranked:
        source = feature.source
        if isinstance(source, Code):
            keys.setdefault(feature.name, source)
        elif isinstance(source, TargetMean | Frequency):
            arguments = feature.name.split("(", 1)[1][:-1]
            has_label = isinstance(source, TargetMean) and source.label is not None
            keys.setdefault(arguments.rsplit(", ", 1)[0] if has_label else arguments, source.code)
        elif isinstance(source, Expr) and len(keys) < 20:
            keys.setdefault(*_discretize_number(feature.name, source, round))
    return keys


def _rank_large_keys(round: Round) -> list[tuple[str, Code]]:
    return [(name, code) for name, code in _rank_group_keys(round).items() if code.levels > BUCKET_COUNT + 2]


def _discretize_number(name: str, number: Expr, round: Round) -> tuple[str, Code]:
    values = round.evaluate(number)
    vocabulary = Vocabulary(number, values)
    if vocabulary.levels <= 4 * BUCKET_COUNT:
        return name, vocabulary
    edges = np.nanquantile(values[np.isfinite(values)][:50_000], np.linspace(0, 1, BUCKET_COUNT + 1)[1:-1])
    return f"bucket({name})", Bin(number, np.unique(edges))


def _find_discrete_numbers(round: Round) -> dict[str, Code]:
    names = [name for name, _ in _rank_numbers(round) if round.examples.roles.get(name) == "number"]
    codes = {name: Vocabulary(Column(name), round.examples.columns[name]) for name in names[:20]}
    max_levels = len(round.examples) / MIN_ROWS_PER_VALUE
    return {name: code for name, code in codes.items() if BUCKET_COUNT < code.levels < max_levels}


def _project_on_axis(y: Expr, x: Expr, degrees: float) -> Expr:
    return y * float(np.sin(np.radians(degrees))) + x * float(np.cos(np.radians(degrees)))


def _batch_features(features: Iterable[Feature]) -> Iterator[Proposal]:
    return (Proposal(list(batch)) for batch in batched(features, BATCH_SIZE, strict=False))
