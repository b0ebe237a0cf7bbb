"""Finds duplicate training rows, which must share a fold unless the test has duplicates of them too."""

from dataclasses import replace

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows
from podium.examples import Examples

MIN_RATE_RATIO = 0.7
"""Duplicates stay independent if the test's duplicate rate is at least this fraction of the training rate."""
MIN_UNIT_COUNT = 10
MAX_MEAN_COPY_COUNT = 10
"""Without a test, more rows than this per distinct row mean that the features take few values."""


def link_duplicates[E: Examples](examples: E) -> E:
    """Make duplicate rows one validation unit, unless the test repeats training rows at a similar rate.

    Rows are duplicates if they are equal in every input column. Without a test, duplicates must also
    agree on the target, and be more frequent than in a table with independently shuffled columns.

    Args:
        examples: Examples whose `columns` hold one scalar per row for each of `inputs`.

    Returns:
        A copy with `linked_units` set, or `examples` itself if no rows need linking.
    """
    columns = {column.name: examples.columns[column.name] for column in examples.inputs}
    if not columns:
        return examples
    hashes = _hash_rows(columns)
    if pd.Index(hashes).is_unique:
        return examples
    is_duplicate = _find_duplicates(hashes, examples.units)
    if examples.test_sample and count_rows(examples.test_sample):
        test_hashes = _hash_rows({name: examples.test_sample[name] for name in columns})
        expected_rate = float(pd.Index(test_hashes).isin(hashes).mean())
    else:
        is_duplicate &= _find_consistent_targets(hashes, examples)
        expected_rate = _estimate_chance_rate(columns, hashes, examples)
    if expected_rate >= MIN_RATE_RATIO * is_duplicate.mean():
        return examples
    units = merge_units(examples.units[is_duplicate], hashes[is_duplicate], examples.units)
    return replace(examples, linked_units=units) if units.max() + 1 >= MIN_UNIT_COUNT else examples


def find_first_duplicates(columns: Rows) -> Array:
    """Return for each of N rows the index of the first row that equals it in all `columns`. Shape [N]."""
    _, first_rows, inverse = np.unique(_hash_rows(columns), return_index=True, return_inverse=True)
    return first_rows[inverse]


def _hash_rows(columns: Rows) -> Array:
    return pd.util.hash_pandas_object(pd.DataFrame(columns, copy=False), index=False).to_numpy()


def _find_duplicates(hashes: Array, units: Array) -> Array:
    """Return a mask of the rows whose hash also occurs in another unit."""
    return pd.Series(units).groupby(hashes, sort=False).transform("nunique").to_numpy() > 1


def _find_consistent_targets(hashes: Array, examples: Examples) -> Array:
    """Return a mask of the rows whose duplicates all have the same target."""
    keys = [hashes] if examples.part is None else [hashes, examples.part]
    return pd.Series(examples.truth).groupby(keys, sort=False).transform("nunique").to_numpy() == 1


def _estimate_chance_rate(columns: Rows, hashes: Array, examples: Examples) -> float:
    """Return the fraction of new rows that would equal a training row by chance."""
    if examples.named("text"):
        return 0.0
    if len(hashes) / examples.fan_out > MAX_MEAN_COPY_COUNT * len(pd.unique(hashes)):
        return 1.0
    rng = np.random.default_rng(0)
    shuffled = {name: rng.permutation(values) for name, values in columns.items()}
    return float(pd.Index(_hash_rows(shuffled)).duplicated(keep=False).mean())


def merge_units(linked_units: Array, keys: Array, units: Array) -> Array:
    """Return `units` renumbered from 0, with one number for all units that a chain of equal keys connects.

    Args:
        linked_units: [M] the units of the rows to link.
        keys: [M] the keys of those rows.
        units: [N] the units of all rows.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first_units = pd.Series(linked_units).groupby(keys).transform("first").to_numpy()
    unit_count = units.max() + 1
    edges = coo_array((np.ones(len(first_units)), (linked_units, first_units)), (unit_count, unit_count))
    components: Array = connected_components(edges, directed=False)[1]
    return components[units].astype(np.int64)
