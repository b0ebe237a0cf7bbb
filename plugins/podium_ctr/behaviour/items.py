"""The items' tags and coordinates, gathered from the side tables."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, find_sorted
from podium_ctr.behaviour.schema import BehaviourSchema, CoordinateColumns
from podium_table.history.storage import key_hashing
from podium_table.history.storage.database import Database
from podium_table.history.storage.tables import StoredColumn, StoredTable

MAX_TAGS = 10
"""The limit for one item, over all its attributes."""


@dataclass(frozen=True)
class ItemCatalog:
    """Attributes of I items. Index -1 is an empty row for an unknown item.

    Attributes:
        items: Sorted item hashes [I].
        tags_by_table: The tag hashes that each item table gives, each [I + 1, any], padded with 0.
        coordinates: Latitudes and longitudes [I + 1, 2] in degrees, or NaN.
    """

    items: Array
    tags_by_table: Rows
    coordinates: Array

    @classmethod
    def from_database(cls, database: Database, schema: BehaviourSchema) -> ItemCatalog:
        """Return the catalog of the item tables in `database` that `schema` names."""
        hashes = {
            table: database.get_table(table).hash_keys([schema.item]) for table in schema.catalog_tables
        }
        items = key_hashing.encode_keys(np.concatenate([np.zeros(0, np.uint64), *hashes.values()]))[1]
        tags = {}
        coordinates = np.full((len(items) + 1, 2), np.nan)
        for table, table_items in hashes.items():
            rows = np.full(len(items) + 1, -1)
            np.maximum.at(
                rows, find_sorted(items, table_items), np.arange(len(table_items))
            )  # The last row wins.
            rows[-1] = -1
            attributes = read_item_attributes(database, schema, table, rows)
            tags[table] = attributes["tags"]
            coordinates = attributes.get("coordinates", coordinates)
        return cls(items, tags, coordinates)

    @cached_property
    def tags(self) -> Array:
        """The tag hashes of all tables [I + 1, T], padded with 0."""
        return _compact_tags(len(self.coordinates), *self.tags_by_table.values())

    def update_schema(self, schema: BehaviourSchema) -> BehaviourSchema:
        """Return `schema` with the `tag_count` of this catalog's item with the most tags."""
        return schema.model_copy(update={"tag_count": self.tags.shape[1]})

    def update_items(self, items: Array, updates: dict[str, tuple[Array, Rows]]) -> ItemCatalog:
        """Return the catalog of only some items, with newer attributes.

        Args:
            items: Sorted item hashes [K], which this catalog may lack.
            updates: By table, indices [R] into `items` and R rows of `read_item_attributes`, with `MAX_TAGS`
                tags. An item's last row wins.
        """
        indices = np.append(find_sorted(self.items, items), -1)
        tags = {table: resize_tags(values[indices], MAX_TAGS) for table, values in self.tags_by_table.items()}
        coordinates = self.coordinates[indices]
        for table, (item_indices, attributes) in updates.items():
            tags[table][item_indices] = attributes["tags"]
            if "coordinates" in attributes:
                coordinates[item_indices] = attributes["coordinates"]
        return ItemCatalog(items, tags, coordinates)


def read_item_attributes(database: Database, schema: BehaviourSchema, table: str, rows: Array) -> Rows:
    """Return the "tags" [N, T], and any "coordinates" [N, 2], of the item `table` at the indices `rows`."""
    records = database.get_table(table)
    tags = (
        _hash_words(name, values)[values.get_codes(rows)]
        for name, values in records.columns.items()
        if values.labels is not None and name != schema.item
    )
    attributes = {"tags": _compact_tags(len(rows), *tags)}
    if schema.item_coordinates and schema.item_coordinates[0] == table:
        attributes["coordinates"] = read_coordinates(records, schema.item_coordinates[1], rows)
    return attributes


def resize_tags(tags: Array, tag_count: int) -> Array:
    """Return `tags` [N, T] as [N, tag_count], truncated or padded with 0."""
    resized = np.zeros((len(tags), tag_count), np.uint64)
    resized[:, : tags.shape[1]] = tags[:, :tag_count]
    return resized


def read_coordinates(records: StoredTable, names: CoordinateColumns, rows: Array) -> Array:
    """Return the two columns `names` of `records` at the indices `rows` [N], as [N, 2]."""
    return np.column_stack([records.columns[name].get_numbers(rows) for name in names])


def _hash_words(name: str, values: StoredColumn) -> Array:
    """Return the word hashes of each label, as [labels + 1, MAX_TAGS] with an empty last row."""
    assert values.labels is not None
    words = pd.Series(values.labels, dtype=object).str.split(r"[\s|,;]+", regex=True).explode()
    words = words[words != ""].reset_index().drop_duplicates().set_index("index")[0]
    slots = words.groupby(level=0).cumcount().to_numpy()
    codes, distinct = pd.factorize(words)
    hashes = key_hashing.hash_labels(f"{name}={word}" for word in distinct)[codes]
    is_kept = slots < MAX_TAGS
    table = np.zeros((len(values.labels) + 1, MAX_TAGS), np.uint64)
    table[words.index[is_kept], slots[is_kept]] = hashes[is_kept]
    return table


def _compact_tags(row_count: int, *parts: Array) -> Array:
    """Join `parts`, each [row_count, any], with the padding at the end of each row, cut to the widest row."""
    tags = np.hstack([np.zeros((row_count, 1), np.uint64), *parts])
    width = np.clip(np.count_nonzero(tags, axis=1).max(), 1, MAX_TAGS)
    return np.take_along_axis(tags, np.argsort(tags == 0, axis=1, kind="stable")[:, :width], axis=1)
