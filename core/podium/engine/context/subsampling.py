"""Subsampling by unit: a whole query if the examples have queries, and otherwise one row."""

import numpy as np

from podium.arrays import Array
from podium.examples import Examples


def count_units(examples: Examples, rows: Array) -> int:
    """Return the number of units among `rows`, which are indexes [N] into `examples`."""
    return len(rows) if examples.query is None else len(np.unique(examples.query[rows]))


def sample_units(examples: Examples, rows: Array, limit: int) -> Array:
    """Return the indexes in `rows` [N] of at most `limit` units of `examples`, drawn with a fixed seed."""
    units = rows if examples.query is None else examples.query[rows]
    # Sorting is several times faster than np.unique's hash table on millions of distinct rows.
    ascending = np.sort(units)
    distinct = ascending[np.diff(ascending, prepend=ascending[:1] - 1) > 0]
    if len(distinct) <= limit:
        return rows
    return rows[np.isin(units, np.random.default_rng(0).choice(distinct, limit, replace=False))]
