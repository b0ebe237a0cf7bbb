"""Finds each series' spatial neighbors."""

import numpy as np

from podium.arrays import Array, Rows

NEAREST = [f"$nearest_{rank}" for rank in (1, 2, 3)]
DIRECTIONS = ["$east", "$north", "$west", "$south"]
MAX_CANDIDATES = 40


def find_neighbors(longitude: Array, latitude: Array, has_history: Array) -> Rows:
    """Find the three nearest series, and the nearest in each compass direction.

    Args:
        longitude: [series] Degrees or a planar coordinate; NaN if unknown.
        latitude: [series] The same.
        has_history: [series] Whether a series may be a neighbor.

    Returns:
        For each name in `NEAREST` and `DIRECTIONS`, [series] indices of the neighbors, with -1 for none.
    """
    from scipy.spatial import KDTree

    is_degrees = np.nanmax(abs(latitude), initial=0) <= 90
    points = np.column_stack(
        [longitude * (np.cos(np.radians(np.nanmean(latitude))) if is_degrees else 1), latitude]
    )
    located = np.flatnonzero(np.isfinite(points).all(axis=1))
    sources = located[has_history[located]]
    neighbors = {name: np.full(len(points), -1) for name in NEAREST + DIRECTIONS}
    if len(sources) < 2:
        return neighbors
    candidates = sources[KDTree(points[sources]).query(points[located], min(MAX_CANDIDATES, len(sources)))[1]]
    is_other = candidates != located[:, None]
    offset = points[candidates] - points[located, None]
    direction = np.round(np.arctan2(offset[..., 1], offset[..., 0]) / (np.pi / 2)) % 4
    masks = [is_other & (is_other.cumsum(axis=1) == rank + 1) for rank in range(len(NEAREST))]
    masks += [offset.any(axis=-1) & (direction == index) for index in range(len(DIRECTIONS))]
    for name, mask in zip(neighbors, masks, strict=True):
        nearest = candidates[np.arange(len(located)), mask.argmax(axis=1)]
        neighbors[name][located] = np.where(mask.any(axis=1), nearest, -1)
    return neighbors
