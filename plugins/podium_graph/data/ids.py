"""Matches node ids between tables, where one stores "007" as text and another as the integer 7."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from podium.arrays import Array


def strip_leading_zeros(node_id: str) -> str:
    """Return a `node_id` of digits as an integer column would spell it, and any other id unchanged.

    >>> strip_leading_zeros("007"), strip_leading_zeros("0x")
    ('7', '0x')
    """
    return (node_id.lstrip("0") or "0") if node_id.isdecimal() else node_id


def unify_ids(tables: Sequence[Array]) -> list[Array]:
    """Give each node one spelling: the one with the most leading zeros.

    Args:
        tables: The id strings of each table. If one table holds both "007" and "7", they are two nodes.

    Returns:
        The arrays in the same order and shapes, with unified spellings.
    """
    if not any(node_id.startswith("0") and node_id != "0" for ids in tables for node_id in ids):
        return list(tables)
    key_counts = [Counter(map(strip_leading_zeros, set(ids))) for ids in tables]
    ambiguous = {key for counts in key_counts for key, count in counts.items() if count > 1}
    keys = {node_id: strip_leading_zeros(node_id) for node_id in sorted(set().union(*tables), key=len)}
    spellings = {key: node_id for node_id, key in keys.items() if key not in ambiguous}
    return [np.array([spellings.get(keys[node_id], node_id) for node_id in ids], object) for ids in tables]


def index_ids(ids: Array) -> dict[str, int]:
    """Return the index of each of `ids`, also under its spelling without leading zeros (-1 if ambiguous)."""
    indices = dict(zip(ids.tolist(), range(len(ids)), strict=True))
    aliases: dict[str, int] = {}
    for node_id, index in indices.items():
        if (key := strip_leading_zeros(node_id)) not in indices:
            aliases[key] = -1 if key in aliases else index
    return aliases | indices
