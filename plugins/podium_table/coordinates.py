"""Detects latitude and longitude columns by name."""

import re
from collections.abc import Collection

LATITUDE_PATTERN = "lat(itude)?"
LONGITUDE_PATTERN = "l(ongitude|ong|on|ng)"


def find_coordinate_pairs(names: Collection[str]) -> list[tuple[str, str]]:
    """Return the (latitude, longitude) pairs among the column `names`.

    The names of a pair are equal apart from the coordinate word. If there is no such pair, the result is
    the first name that ends in each word.

    >>> find_coordinate_pairs(["pickup_lat", "fare", "pickup_lon"])
    [('pickup_lat', 'pickup_lon')]
    """

    def index_by_stem(word: str) -> dict[str, str]:
        pattern = re.compile(word, re.IGNORECASE)
        return {pattern.sub("", name): name for name in names if pattern.search(name)}

    def find_by_suffix(word: str) -> list[str]:
        return [name for name in names if re.search(rf"(^|[_ .]){word}$", name, re.IGNORECASE)][:1]

    latitudes = index_by_stem(LATITUDE_PATTERN)
    longitudes = index_by_stem(LONGITUDE_PATTERN)
    pairs = [(latitudes[stem], longitudes[stem]) for stem in latitudes if stem in longitudes]
    return pairs or list(
        zip(find_by_suffix(LATITUDE_PATTERN), find_by_suffix(LONGITUDE_PATTERN), strict=False)
    )
