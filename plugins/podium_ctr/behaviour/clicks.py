"""The clicks of the history table, sorted by user and time."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, find_sorted
from podium_ctr.behaviour.items import ItemCatalog, read_coordinates
from podium_ctr.behaviour.schema import BehaviourSchema
from podium_table.history.storage.database import Database, SortedEvents
from podium_table.history.storage.tables import StoredColumn, StoredTable
from podium_table.labels import match_true_labels


@dataclass(frozen=True)
class ClickHistory:
    """C clicks. Every array is sorted by user and then by time.

    Attributes:
        by_user: The index of each user's clicks.
        catalog: The items' attributes.
        items: Item hashes [C].
        owners: Hashes [C] of the key within which times are comparable.
        coordinates: Latitudes and longitudes [C, 2] in degrees, or NaN.
        positions: Display positions [C], or empty if the history has none.
    """

    by_user: SortedEvents
    catalog: ItemCatalog
    items: Array
    owners: Array
    coordinates: Array
    positions: Array

    @classmethod
    def from_database(cls, database: Database, schema: BehaviourSchema) -> ClickHistory:
        """Return the clicks in the history table of `database` that `schema` names."""
        records = select_clicks(database, schema)
        by_user = SortedEvents.from_hashes(records.hash_keys(schema.user), records.times)
        columns = read_click_columns(records, schema, by_user.order)
        return cls.from_columns(by_user, ItemCatalog.from_database(database, schema), columns)

    @classmethod
    def from_columns(cls, by_user: SortedEvents, catalog: ItemCatalog, columns: Rows) -> ClickHistory:
        """Return the clicks with `columns` from `read_click_columns`, in the order of `by_user`."""
        items = columns["items"]
        if (coordinates := columns.get("coordinates")) is None:
            coordinates = catalog.coordinates[find_sorted(catalog.items, items)]
        return cls(
            by_user, catalog, items, columns["owners"], coordinates, columns.get("positions", np.zeros(0))
        )

    def take_columns(self, schema: BehaviourSchema, indices: Array) -> Rows:
        """Return the "times" of the clicks at `indices`, and what `read_click_columns` gives for `schema`."""
        names = ["times", "items", "owners"]
        names += ["coordinates"] * bool(schema.event_coordinates) + ["positions"] * bool(schema.position)
        return {name: getattr(self, name)[indices] for name in names}

    @property
    def times(self) -> Array:
        """The time of each click [C]."""
        return self.by_user.timeline.times

    @property
    def users(self) -> Array:
        """The user index of each click [C]."""
        sizes = np.diff(self.by_user.timeline.offsets)
        return np.repeat(np.arange(len(sizes)), sizes)


def select_clicks(database: Database, schema: BehaviourSchema) -> StoredTable:
    """Return the rows of the history table of `database`, without any impressions that were not clicked."""
    records = database.get_table(schema.history)
    if not schema.clicked:
        return records
    return records.take_rows(np.flatnonzero(_match_clicks(records.columns[schema.clicked], schema.classes)))


def read_click_columns(records: StoredTable, schema: BehaviourSchema, indices: Array) -> Rows:
    """Return the arrays of `ClickHistory` that `records` provides, at the [C] `indices`, by name."""
    columns = {
        "items": records.hash_keys([schema.item])[indices],
        "owners": records.hash_keys(schema.owner)[indices],
    }
    if schema.event_coordinates:
        columns["coordinates"] = read_coordinates(records, schema.event_coordinates, indices)
    if schema.position:
        columns["positions"] = records.columns[schema.position].get_numbers(indices)
    return columns


def _match_clicks(values: StoredColumn, classes: list[str]) -> Array:
    """Return a mask of the events whose label is the positive one of `classes`."""
    if values.labels is None:
        negative, positive = pd.to_numeric(pd.Series(classes or ["0", "1"]), errors="coerce")
        # Where the labels allow it, any count over 0 is a click.
        return values.array == positive if negative > 0 or positive <= 0 else values.array > 0
    positive_label = classes[1] if classes else "1"
    is_click = np.array([label.casefold() == positive_label.casefold() for label in values.labels], bool)
    if match_true_labels([positive_label])[0]:
        is_click |= match_true_labels(values.labels)
    return np.append(is_click, False)[values.array]
