"""Sparse rows: a few hashed keys, each with a value."""

from dataclasses import dataclass

import numpy as np

from podium.arrays import Array

FIELD_SIZE = 1 << 20
"""A key is `field * FIELD_SIZE + feature_id % FIELD_SIZE`."""
MAX_FIELDS = 200
"""The cost of FFM per row is quadratic in the number of fields."""


@dataclass(frozen=True)
class HashedRows:
    """Sparse rows, padded to the same number of slots S.

    Attributes:
        keys: int32 [N, S], each of which encodes a field and a feature.
        values: float32 [N, S], with 0 in unused slots.
    """

    keys: Array
    values: Array

    @classmethod
    def from_coordinates(
        cls, row_count: int, rows: Array, fields: Array, feature_ids: Array, values: Array
    ) -> HashedRows:
        """Build the rows from E entries in coordinate format.

        Args:
            row_count: N.
            rows: Each entry's row index [E], in ascending order.
            fields: Field indices [E], or one for all entries.
            feature_ids: Non-negative integers [E].
            values: Feature values [E].
        """
        sizes = np.bincount(rows, minlength=row_count)
        is_used = np.arange(sizes.max(initial=1)) < sizes[:, None]
        entries = cls(np.zeros(is_used.shape, np.int32), np.zeros(is_used.shape, np.float32))
        entries.keys[is_used] = fields * FIELD_SIZE + feature_ids % FIELD_SIZE
        entries.values[is_used] = values
        return entries
