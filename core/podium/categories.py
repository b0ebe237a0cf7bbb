"""Categories whose spelling changes with their data type: booleans, and codes with leading zeros."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.parsing import MISSING_SPELLINGS, to_text

SAMPLE_VALUES = 50
_TRUTH_VALUES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DIGITS_PREFIX = "digits:"


def is_boolean(distinct: pd.Series) -> bool:
    """Return whether the `distinct` values of a column are "true" and "false", in any case, or missing."""
    if len(distinct) > SAMPLE_VALUES:
        return False
    words = {value.lower() for value in _list_present(distinct)}
    return bool(words) and words <= {"true", "false"}


def infer_category_style(column: pd.Series) -> str | None:
    """Return "True/False" as the column spells them, "digits:5" for codes such as 01067, or None."""
    distinct = column.drop_duplicates()
    sample = _list_present(distinct.head(SAMPLE_VALUES))
    if len(sample) > 2 and not (all(map(str.isdecimal, sample)) and len(set(map(len, sample))) == 1):
        return None
    values = _list_present(distinct)
    if len(values) == 2 and {value.lower() for value in values} in ({"true", "false"}, {"yes", "no"}):
        return "/".join(sorted(values, key=lambda value: not _TRUTH_VALUES[value.lower()]))
    if all(map(str.isdecimal, values)) and len(widths := set(map(len, values))) == 1:
        width = widths.pop()
        return f"{_DIGITS_PREFIX}{width}" if width > 1 and min(values).startswith("0") else None
    return None


def restore_spelling(text: Array, style: str) -> Array:
    """Return `text`, strings of shape [N], as training spelt them.

    Args:
        text: Category values.
        style: A result of `infer_category_style`.

    >>> restore_spelling(np.array(["1067", "x"], object), "digits:5").tolist()
    ['01067', 'x']
    """

    def restore_value(value: str) -> str:
        if style.startswith(_DIGITS_PREFIX):
            return value.zfill(int(style.removeprefix(_DIGITS_PREFIX))) if value.isdecimal() else value
        truth = _TRUTH_VALUES.get(value.lower())
        return value if truth is None else style.split("/")[not truth]

    codes, distinct = pd.factorize(text)
    return np.array([restore_value(value) for value in distinct], object)[codes]


def _list_present(distinct: pd.Series) -> list[str]:
    return list(set(to_text(distinct)) - MISSING_SPELLINGS)
