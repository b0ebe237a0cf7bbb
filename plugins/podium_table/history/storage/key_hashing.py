"""Join keys as 64-bit hashes, so that a bundle can search them in a memory map and needs no dictionary."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.parsing import MISSING_SPELLINGS, to_text

NO_KEY = 0
"""The hash of a missing key, which matches nothing."""

_MAX_UNGROUPED_COUNT = 32
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def hash_labels(labels: Iterable[str]) -> Array:
    """Return the uint64 hash of each of `labels`, or `NO_KEY` for a spelling of a missing value."""
    digests = (
        bytes(8) if label in MISSING_SPELLINGS else blake2b(label.encode(), digest_size=8).digest()
        for label in labels
    )
    return np.frombuffer(b"".join(digests), "<u8")


def hash_column(values: Array) -> Array:
    """Return the uint64 hash of each of `values`, [N] strings or numbers. 1.0 and "1" hash equally."""
    codes, distinct = factorize(values)
    return hash_labels(distinct if values.dtype == object else to_text(pd.Series(distinct)))[codes]


def combine_hashes(hashes: Sequence[Array]) -> Array:
    """Return the [N] hashes of a compound key from its parts' `hashes`. It is missing if any part is."""
    combined = hashes[0]
    for part in hashes[1:]:
        combined = (combined * _HASH_MULTIPLIER + part) * (np.minimum(combined, part) != NO_KEY)
    return combined


def factorize(values: Array) -> tuple[Array, Array]:
    """Return [N] codes for `values`, and the values that they index. A short array is not deduplicated."""
    if len(values) <= _MAX_UNGROUPED_COUNT:
        return np.arange(len(values)), values
    return pd.factorize(values, use_na_sentinel=False)


def encode_keys(hashes: Array) -> tuple[Array, Array]:
    """Return the index of each of `hashes` in the sorted distinct keys (-1 if missing), and those keys."""
    codes, distinct = pd.factorize(hashes, sort=True)
    return (codes - 1, distinct[1:]) if len(distinct) and distinct[0] == NO_KEY else (codes, distinct)
