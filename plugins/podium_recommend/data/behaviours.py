"""Other behaviours of the users, such as page views beside a log of orders. They retrieve candidates."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.reading import read_table
from podium.schema import ColumnType, infer_types, require_columns, to_rows
from podium.state import StateDirectory, stored_as
from podium_recommend.data.click_log import ClickLog, QueryHistory, encode_ids
from podium_recommend.data.schema import ClickSchema
from podium_recommend.task import RecommendTask
from podium_table.history.storage.refresh_checks import check_has_rows, check_new_times

_NO_IDS = np.empty(0, object)


@dataclass(frozen=True)
class _BehaviourState:
    columns: Annotated[list[ColumnType], stored_as("columns")]
    median_gap: Annotated[float, stored_as("median_gap")]


@dataclass(frozen=True)
class BehaviourLog:
    """The events of a timed side table that is joined on the user and the item.

    Attributes:
        columns: The types of its user, item and time columns.
        users: [U] user ids as strings, by this log's own user numbers.
        events: The events, with the item numbers of the main log.
    """

    columns: list[ColumnType]
    users: Array
    events: ClickLog

    @cached_property
    def _user_index(self) -> pd.Index:
        return pd.Index(self.users, dtype=object)

    def find_users(self, ids: Array) -> Array:
        """Return the user number of each of the [N] `ids`, or -1."""
        return self._user_index.get_indexer(pd.Index(ids, dtype=object))

    def get_history(self, users: Array, times: Array) -> QueryHistory:
        """Return the events of `users`, [Q] ids, that are strictly before their `times`, [Q]."""
        return self.events.get_history(self.find_users(users), times)

    def parse_new_events(self, frame: pd.DataFrame) -> tuple[Array, Array, Array]:
        """Return the user ids, item ids and times of the complete rows of `frame`.

        Raises:
            InputError: `frame` is empty, or its columns or times do not match the stored ones.
        """
        check_has_rows(frame)
        users, items, times = _parse_events(frame, self.columns)
        check_new_times(frame, self.columns[2].name, times, np.array(self.events.time_range))
        return users, items, times

    def add_events(self, users: Array, items: Array, times: Array, item_count: int) -> BehaviourLog:
        """Return the log with the events of [M] `users` ids at `times`, on `items` below `item_count`."""
        users, user_ids = encode_ids(users, self.users)
        events = self.events.add_clicks(users, items, times, (len(user_ids), item_count))
        return replace(self, users=user_ids, events=events)

    def save(self, state: StateDirectory) -> None:
        """Write the log to `state`."""
        state.write_json("behaviour", _BehaviourState(self.columns, self.events.median_gap))
        state.write_table("user_ids", {"name": self.users})
        state.write_fields(self.events)

    @classmethod
    def load(cls, state: StateDirectory) -> BehaviourLog:
        """Read the log that `save` wrote to `state`."""
        saved = state.read_json("behaviour", _BehaviourState)
        events = ClickLog.load(state, saved.median_gap)
        return cls(saved.columns, state.read_table("user_ids")["name"], events)


def read_behaviours(
    task: RecommendTask, schema: ClickSchema, item_ids: Array
) -> tuple[dict[str, BehaviourLog], Array]:
    """Read the side tables that hold other behaviours.

    Args:
        task: Gives the tables. With `candidate_sources`, only the tables that it names are read.
        schema: The columns of the main log.
        item_ids: [I] the ids of the known items.

    Returns:
        The logs by table name, and `item_ids` followed by the items that only these logs have.
    """
    logs = {}
    for name, table in task.tables.items():
        is_enabled = task.candidate_sources is None or name in task.candidate_sources
        is_user_item_table = set(table.on) == {task.user, task.item} and not table.parent
        if not (is_enabled and is_user_item_table and table.time and schema.time):
            continue
        frame = require_columns(read_table(table.path), [task.user, task.item, table.time])
        time = infer_types(frame[[table.time]], ordered=[table.time], date_formats=task.date_formats)[0]
        columns = [*(ColumnType(name=key, role="category") for key in (task.user, task.item)), time]
        users, items, times = _parse_events(frame, columns)
        # Times of another type cannot be compared with a query's, and the history operator reports them.
        if len(times) and time.role == schema.time.role:
            users, user_ids = encode_ids(users, _NO_IDS)
            items, item_ids = encode_ids(items, item_ids)
            events = ClickLog.from_arrays(users, items, times, (len(user_ids), len(item_ids)), 0.0)
            median_gap = 0.0 if task.time_per else events.compute_median_gap()
            logs[name] = BehaviourLog(columns, user_ids, replace(events, median_gap=median_gap))
    return logs, item_ids


def _parse_events(frame: pd.DataFrame, columns: list[ColumnType]) -> tuple[Array, Array, Array]:
    """Return the users, items and times of the rows of `frame` that have all three."""
    rows = to_rows(frame, columns)
    users, items, times = (rows[column.name] for column in columns)
    is_complete = (users != "") & (items != "") & np.isfinite(times)
    return users[is_complete], items[is_complete], times[is_complete]
