"""Recent clicks and item attributes, which each request merges with the indexed clicks of its own users."""

import numpy as np

from podium.arrays import Array, concatenate_ranges, concatenate_rows, find_sorted, take_rows
from podium_ctr.behaviour.clicks import ClickHistory, read_click_columns, select_clicks
from podium_ctr.behaviour.items import MAX_TAGS, ItemCatalog, read_item_attributes, resize_tags
from podium_ctr.behaviour.schema import BehaviourSchema
from podium_table.history.storage import key_hashing
from podium_table.history.storage.buffers import KeyedBuffer
from podium_table.history.storage.database import Database, SortedEvents


class RecentClicks:
    """The rows that were added to the history table and the item tables of `schema` after indexing."""

    def __init__(self, schema: BehaviourSchema) -> None:
        self._schema = schema
        self._click_buffer = KeyedBuffer()
        self._item_buffers: dict[str, KeyedBuffer] = {}

    def add_batch(self, partition: Database, file: str, batch_number: int) -> None:
        """Add batch number `batch_number`, which is all the rows that `file` has in `partition`."""
        schema = self._schema
        if partition.joins[schema.history].file == file:
            records = select_clicks(partition, schema)
            columns = read_click_columns(records, schema, np.arange(len(records)))
            self._click_buffer.add_rows(records.hash_keys(schema.user), records.times, columns, batch_number)
        for table in schema.catalog_tables:
            if partition.joins[table].file == file:
                records = partition.get_table(table)
                columns = read_item_attributes(partition, schema, table, np.arange(len(records)))
                columns["tags"] = resize_tags(columns["tags"], MAX_TAGS)
                # A new dictionary, because requests may be iterating over the current one.
                self._item_buffers = {table: KeyedBuffer()} | self._item_buffers
                hashes = records.hash_keys([schema.item])
                self._item_buffers[table].add_rows(hashes, records.times, columns, batch_number)

    def merge_clicks(
        self, stored: ClickHistory, users: Array, candidates: Array, batch_count: int
    ) -> ClickHistory | None:
        """Return the current clicks of some users, or None if `stored` is current for them.

        Args:
            stored: The indexed clicks.
            users: [N] user hashes.
            candidates: [N] item hashes. The result's catalog may hold only these and the clicked items.
            batch_count: The number of leading batches to include.
        """
        users = np.unique(users)
        found = self._click_buffer.find_rows(users, batch_count)
        if not (found or self._item_buffers):
            return None
        offsets = stored.by_user.timeline.offsets
        user_indices = find_sorted(stored.by_user.known, users)
        counts = np.where(user_indices < 0, 0, offsets[user_indices + 1] - offsets[user_indices])
        rows = concatenate_ranges(offsets[user_indices], counts)
        columns = stored.take_columns(self._schema, rows) | {"users": users.repeat(counts)}
        if found:
            recent = found[1] | {"users": users[found[0]]}
            columns = concatenate_rows([columns, recent])
        catalog = self._update_catalog(stored.catalog, np.append(columns["items"], candidates), batch_count)
        if not (found or catalog):
            return None
        by_user = SortedEvents.from_hashes(columns["users"], columns["times"])
        return ClickHistory.from_columns(
            by_user, catalog or stored.catalog, take_rows(columns, by_user.order)
        )

    def _update_catalog(self, stored: ItemCatalog, items: Array, batch_count: int) -> ItemCatalog | None:
        """Return the current catalog of the hashes `items`, or None if they have no recent rows."""
        if not self._item_buffers:
            return None
        items = np.unique(items[items != key_hashing.NO_KEY])
        updates = {
            table: found
            for table, buffer in self._item_buffers.items()
            if (found := buffer.find_rows(items, batch_count))
        }
        return stored.update_items(items, updates) if updates else None
