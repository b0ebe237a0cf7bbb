"""Parses quantities: numbers with multipliers ("1.5K"), mixed units ("5 ft 11 in"), ranges or bounds."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from podium.arrays import Array
from podium.parsing.cells import UnreadableError, map_distinct, mask_blanks, mask_markers
from podium.parsing.numbers import BOUND_MARGIN, NUMBER_STYLE_KEY, parse_numbers, to_numbers

_MAX_LENGTH = 60
_PROBE_VALUE_COUNT = 50


def _index_spellings(factors: dict[str, float]) -> dict[str, float]:
    return {word: factor for words, factor in factors.items() for word in words.split()}


_MULTIPLIERS = _index_spellings(
    {"k thousand": 1e3, "lakh": 1e5, "m mn mio million": 1e6, "crore": 1e7, "b bn billion": 1e9}
    | {"tn trillion": 1e12, "st nd rd th": 1}
)
_DIMENSIONS = [
    _index_spellings(factors)
    for factors in (
        {"mg": 1e-3, "g gram": 1, "kg kilogram": 1e3, "t tonne": 1e6, "oz ounce": 28.349523125}
        | {"lb pound": 453.59237},
        {"mm": 1e-3, "cm": 1e-2, "m meter metre": 1, "km": 1e3, 'in inch inches "': 0.0254}
        | {"ft foot feet '": 0.3048, "yd yard": 0.9144, "mi mile": 1609.344},
        {"ml": 1e-3, "cl": 1e-2, "l liter litre": 1, "gal gallon": 3.785411784},
        {"byte": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 2**10, "mib": 2**20, "gib": 2**30},
        {"ms": 1e-3, "s sec second": 1, "min minute": 60, "h hr hour": 3600, "d day": 86_400}
        | {"wk week": 604_800, "mo month": 2_629_800, "y yr year": 31_557_600},
        {"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz": 1e9},
        {"w": 1, "kw": 1e3, "hp bhp": 745.69987158227},
        {"sqm m²": 1, "sqft ft²": 0.09290304, "acre": 4046.8564224, "ha hectare": 1e4},
    )
]

_LOWER_BOUND = r">(?!=)|over|above|more than|greater than"
_UPPER_BOUND = r"<(?!=)|under|below|less than|fewer than"
_BOUNDED = re.compile(
    rf"(?:(?P<above>{_LOWER_BOUND})|(?P<below>{_UPPER_BOUND})|[<>]=|[≤≥~≈]|up to|at least|about)? ?"
    r"(?P<body>.*?)(?: (?:or|and) (?:more|less|over|under|above|below|older|younger))?"
)
_INTERVAL = re.compile(r"[\[(](-?[\d.]+), ?(-?[\d.]+)[\])]")
_FEET_AND_INCHES = re.compile(r"(\d)['\u2019] ?(\d\d?)(?:\"|''|\u201d)?")
_REWRITES = (
    (re.compile(r"[\[(]-inf, ?(.+)[\])]"), r"<\1"),
    (re.compile(r"[\[(](.+), ?inf[\])]"), r">\1"),
    (_FEET_AND_INCHES, "\\1'\\2\""),
)
"""Patterns of whole values, each with a template that spells the same quantity in the general syntax."""
_RANGE_SEPARATOR = re.compile(r"(?<=[^ ]) ?[-\u2013\u2014] ?| to ")
_TERM = re.compile(
    r"(-?)[$€£¥₹]? ?((?:0|[1-9][0-9]*)(?:[.,][0-9]+)*)(?![0-9])\+? ?((?:[^\d\s,.+-]|[ .](?=[a-z]))*)[+.]?,? ?"
)


class _Term(NamedTuple):
    number: str
    suffix: str


class _Quantity(NamedTuple):
    """One sum of terms, or two for a range. `direction` is 1 for a lower bound, and -1 for an upper bound."""

    ends: list[list[_Term]]
    direction: int


def to_quantities(column: pd.Series, style: str | None, unit: str | None, allows_markers: bool) -> Array:
    """Parse a column of quantities.

    Args:
        column: N values. The number style of their file takes precedence over `style`.
        style: A number style.
        unit: The unit to convert to, which a bare number has already.
        allows_markers: Any text that is no quantity is missing. Otherwise only text without digits is.

    Returns:
        Doubles of shape [N], with NaN for missing.

    Raises:
        UnreadableError: A value is not a quantity in `unit`.
    """
    if types.is_numeric_dtype(column):
        return to_numbers(column)

    def parse_values(values: pd.Series) -> Array:
        text = mask_markers(mask_blanks(values))
        numbers, _ = parse_quantities(text.fillna(""), unit, column.attrs.get(NUMBER_STYLE_KEY) or style)
        if not allows_markers and (invalid_values := text[text.notna() & np.isnan(numbers)].tolist()):
            in_unit = f" in {unit}" if unit else ""
            raise UnreadableError(invalid_values, f"is not a number{in_unit}. Correct it, or leave it empty")
        return numbers

    return map_distinct(column, parse_values, np.nan)


def infer_quantity_style(
    distinct: pd.Series, max_marker_fraction: float
) -> tuple[str | None, str | None, list[str]]:
    """Return the unit, the number style and the markers (such as "n.d.") of a column of quantities.

    Args:
        distinct: The column's distinct values.
        max_marker_fraction: The largest fraction of them that may be text without digits.

    Raises:
        UnreadableError: The values are not quantities, or are all pairs such as "12-345", which may be codes.
    """
    text = mask_blanks(distinct).dropna()
    error = UnreadableError(distinct.head(1).tolist(), "is not a quantity")
    probe = text.head(_PROBE_VALUE_COUNT)
    # The second alternative is a marker, which does not make the pairs quantities.
    if not any(map(_split_quantity, probe)) or probe.str.fullmatch(r"[\d.]+-[\d.]+|\D*").all():
        raise error
    has_digit = text.str.contains(r"\d")
    if (~has_digit).mean() > max_marker_fraction or not all(map(_split_quantity, text[has_digit])):
        raise error
    unit = infer_base_unit(text)
    numbers, style = parse_quantities(text[has_digit], unit, distinct.attrs.get(NUMBER_STYLE_KEY))
    # Whole numbers that end in one letter may be seats or apartments. K and lower-case units are not.
    if np.isnan(numbers).any() or text.str.fullmatch(r"\d+[A-JL-Zbm]?").all():
        raise error
    return unit, style, text[~has_digit].tolist()


def are_heights(distinct: pd.Series) -> bool:
    """Return whether most `distinct` values are feet and inches, such as 5'11, which is not 511."""
    probe = distinct.head(_PROBE_VALUE_COUNT).tolist()
    return sum(bool(_FEET_AND_INCHES.fullmatch(str(value))) for value in probe) > len(probe) / 2


def infer_base_unit(values: Iterable[str]) -> str | None:
    """Return the most frequent unit among the strings `values`, or None if they have only multipliers.

    >>> infer_base_unit(["1 kg", "2 kg", "500 g"]), infer_base_unit(["1.5K", "2.2M"])
    ('kg', None)
    """
    quantities = list(filter(None, map(_split_quantity, values)))
    suffixes = Counter(term.suffix for quantity in quantities for end in quantity.ends for term in end)
    if suffixes.keys() <= {"", *_MULTIPLIERS}:
        return None
    units: Counter[str] = Counter()
    for suffix, count in suffixes.items():
        units[suffix if _find_dimension(suffix) else _split_multiplier(suffix)[1]] += count
    del units[""]
    unit, count = units.most_common(1)[0]
    # An unknown suffix on a few numbers is more likely a typo or a code than a unit.
    return unit if _find_dimension(unit) or count > len(quantities) / 2 else None


def parse_quantities(values: Iterable[str], unit: str | None, style: str | None) -> tuple[Array, str | None]:
    """Parse strings as quantities. A range gives its midpoint.

    Args:
        values: N strings.
        unit: The unit to convert to.
        style: The preferred number style.

    Returns:
        Doubles of shape [N], with NaN for other text, and the number style.

    Raises:
        UnreadableError: The numbers have no common style, or are ambiguous.

    >>> parse_quantities(["1-2 kg", "500 g", "3 km"], "kg", None)[0]
    array([1.5, 0.5, nan])
    """
    quantities = list(map(_split_quantity, values))
    spellings = list({term.number: 0 for q in filter(None, quantities) for end in q.ends for term in end})
    numbers, style = parse_numbers(pd.Series(spellings, dtype="str"), style)
    numbers_by_spelling = dict(zip(spellings, numbers.tolist(), strict=True))
    converted = [_convert_quantity(q, unit or "", numbers_by_spelling) if q else np.nan for q in quantities]
    return np.array(converted, np.float64), style


def _split_quantity(value: str) -> _Quantity | None:
    if len(value) > _MAX_LENGTH:
        return None
    text = value.lower().replace("_", " ")
    for pattern, template in _REWRITES:
        if match := pattern.fullmatch(text):
            text = match.expand(template)
    if not (match := _BOUNDED.fullmatch(text)):
        return None
    interval = _INTERVAL.fullmatch(text)
    ends = list(
        map(_split_terms, interval.groups() if interval else _RANGE_SEPARATOR.split(match["body"], 1))
    )
    return _Quantity(ends, bool(match["above"]) - bool(match["below"])) if all(ends) else None


def _split_terms(text: str) -> list[_Term]:
    """Return the terms that make up all of `text`, or []."""
    matches = list(_TERM.finditer(text))
    if sum(len(match[0]) for match in matches) != len(text):
        return []
    terms = [_Term(match[1] + match[2], _normalize_suffix(match[3])) for match in matches]
    return terms if len(terms) == 1 or all(_find_dimension(term.suffix) for term in terms) else []


def _normalize_suffix(suffix: str) -> str:
    """Return `suffix` in the singular, with "sq. ft" and "sq ft" as "sqft"."""
    suffix = re.sub(r"\bsq[. ]+", "sq", suffix.strip())
    return suffix if _find_dimension(suffix) or len(suffix) < 3 else suffix.removesuffix("s")


def _find_dimension(unit: str) -> dict[str, float]:
    return next((factors for factors in _DIMENSIONS if unit in factors), {})


def _split_multiplier(suffix: str) -> tuple[float, str]:
    word, _, rest = suffix.partition(" ")
    return (_MULTIPLIERS[word], rest) if word in _MULTIPLIERS else (1, suffix)


def _compute_factor(suffix: str, unit: str) -> float:
    """Return the size of `suffix` in `unit`, or NaN if it has another dimension."""
    factors = _find_dimension(unit) or {unit: 1}
    multiplier, rest = (1, suffix) if suffix in factors else _split_multiplier(suffix)
    return multiplier * factors.get(rest or unit, np.nan) / factors[unit]


def _convert_quantity(quantity: _Quantity, unit: str, numbers: dict[str, float]) -> float:
    def sum_terms(terms: list[_Term]) -> float:
        return sum(numbers[term.number] * _compute_factor(term.suffix, unit) for term in terms)

    first, last = quantity.ends[0], quantity.ends[-1]
    low, high = sum_terms(first), sum_terms(last)
    if not first[0].suffix:
        # The suffix applies to both ends of "1-2 million", but not of "500-1K".
        shared_low = sum_terms([first[0]._replace(suffix=last[-1].suffix)])
        low = shared_low if shared_low <= high else low
    midpoint = (low + high) / 2 if low <= high else np.nan
    return midpoint + quantity.direction * BOUND_MARGIN * (abs(midpoint) or 1)
