"""Spatial and calendar features. Coordinates are [..., 2]: latitude and longitude in degrees, or NaN."""

import numpy as np

from podium.arrays import Array
from podium.formulas import DAY

EARTH_RADIUS_KM = 6371.0
PRECISIONS = (4, 5, 6)
"""Geohash lengths, for cells of about 30 km, 5 km and 1 km."""


def compute_distance(first: Array, second: Array) -> Array:
    """Return the great-circle distance in kilometres between coordinates `first` and `second`."""
    (lat_a, lon_a), (lat_b, lon_b) = (
        np.moveaxis(np.radians(coordinates), -1, 0) for coordinates in (first, second)
    )
    haversine = (
        np.sin((lat_a - lat_b) / 2) ** 2 + np.cos(lat_a) * np.cos(lat_b) * np.sin((lon_a - lon_b) / 2) ** 2
    )
    return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.clip(haversine, 0, 1)))


def compute_geohash(coordinates: Array, precision: int) -> Array:
    """Return a number for each geohash cell: its bits, without interleaving.

    Args:
        coordinates: Shape [..., 2].
        precision: The geohash's length in characters.
    """
    rows = 2 ** (5 * precision // 2)
    columns = 2 ** ((5 * precision + 1) // 2)
    return np.floor((coordinates[..., 0] + 90) / 180 * rows) * columns + np.floor(
        (coordinates[..., 1] + 180) / 360 * columns
    )


def compute_proximity(first: Array, second: Array) -> Array:
    """Return [N, 6] for coordinates `first` and `second` [N, 2].

    The columns are the distance at two scales, whether it is known, and whether each geohash is equal.
    """
    km = compute_distance(first, second)
    same_cell = [
        compute_geohash(first, precision) == compute_geohash(second, precision) for precision in PRECISIONS
    ]
    return np.nan_to_num(np.column_stack([np.log1p(km) / 2, 1 / (1 + km), ~np.isnan(km), *same_cell]))


def compute_hour_and_weekday(seconds: Array) -> list[Array]:
    """Return the UTC hour and the weekday (0 is Thursday) of `seconds` since 1970."""
    return [seconds % DAY // 3600, seconds // DAY % 7]
