"""Which of a task's tables and columns describe behaviour."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import pandas as pd

from podium.errors import InputError
from podium.examples import Examples
from podium.schema import ColumnType, find_column
from podium.state import StoredModel, stored_as
from podium_ctr.task import CtrTask
from podium_table.coordinates import find_coordinate_pairs
from podium_table.history.storage.columns import MAIN_TABLE, ColumnRef
from podium_table.history.storage.database import Database

type CoordinateColumns = tuple[str, str]
"""The columns of a latitude and a longitude, in degrees."""

MAX_EVENTS = 8_000_000
"""The limit on the total length of all examples' sequences, which are shortened to meet it."""
LENGTH_RANGE = (4, 16)


class BehaviourSchema(StoredModel):
    """The tables and columns that the behaviour step reads.

    Attributes:
        history: The table of clicks.
        user: Its join columns.
        item: The item column of the rows and the history.
        cutoff: The rows' time column. Without one, they see every event.
        time_per: The column within whose values times are comparable.
        has_dates: Whether times are seconds since 1970.
        length: How many of a user's latest clicks a row reads.
        clicked: The history's column with the target's name, which marks clicks among impressions.
        classes: The negative and positive labels. Without them, a click is a `clicked` value over 0.
        position: The history's position column.
        catalog_tables: The tables of item attributes.
        request_coordinates: The rows' coordinate columns.
        event_coordinates: The history's coordinate columns.
        item_coordinates: An item table, and its coordinate columns.
        tag_count: The number of tags among an item's tokens, which is part of a network's input shape. It is
            0 until the item tables are indexed.
    """

    history: Annotated[str, stored_as("history")]
    user: Annotated[list[str], stored_as("user")]
    item: Annotated[str, stored_as("item")]
    cutoff: Annotated[str | None, stored_as("cutoff")]
    time_per: Annotated[str | None, stored_as("per")]
    has_dates: Annotated[bool, stored_as("has_dates")]
    length: Annotated[int, stored_as("length")]
    clicked: Annotated[str | None, stored_as("clicked")]
    classes: Annotated[list[str], stored_as("classes")] = []
    position: Annotated[str | None, stored_as("position")]
    catalog_tables: Annotated[list[str], stored_as("catalogues")]
    request_coordinates: Annotated[CoordinateColumns | None, stored_as("request_place")]
    event_coordinates: Annotated[CoordinateColumns | None, stored_as("event_place")]
    item_coordinates: Annotated[tuple[str, CoordinateColumns] | None, stored_as("item_place")]
    tag_count: Annotated[int, stored_as("tag_count")] = 0

    @property
    def owner(self) -> list[str]:
        """The columns of the key within which times are comparable."""
        return [self.time_per] if self.time_per else self.user

    @property
    def has_coordinates(self) -> bool:
        """Whether there are coordinates to compute distances from."""
        return bool(self.item_coordinates or (self.request_coordinates and self.event_coordinates))

    @property
    def reads(self) -> set[str]:
        """The columns that are read from the rows."""
        pair = self.request_coordinates if self.has_coordinates else None
        return {*self.user, self.item, *filter(None, [self.cutoff, self.time_per]), *(pair or ())}

    def list_columns(self, database: Database) -> list[ColumnRef]:
        """Return the columns that are read from the side tables in `database`."""
        names = [self.item, self.time_per, self.clicked, self.position, *(self.event_coordinates or ())]
        attributes = (
            ColumnRef(table, name)
            for table in self.catalog_tables
            for name in database.get_table(table).columns
        )
        return [*(ColumnRef(self.history, name) for name in names if name), *attributes]


def infer_behaviour_schema(examples: Examples, task: CtrTask, database: Database) -> BehaviourSchema | None:
    """Find the history table, the item column and their optional companions.

    Args:
        examples: The training examples.
        task: Their task, whose `history`, `item` and `coordinates` take precedence.
        database: Its side tables.

    Returns:
        The schema, or None if no event table shares an item column with the examples.

    Raises:
        InputError: The task's `history` table has no such column.
    """
    if (found := _find_history_and_item(examples, task, database)) is None:
        return None
    history, item = found
    records = database.get_table(history)
    header = pd.DataFrame(columns=list(records.columns))
    number_columns = [name for name, values in records.columns.items() if values.labels is None]
    catalog_tables = {
        join.file: name for name, join in database.joins.items() if join.is_attributes and join.on == (item,)
    }
    coordinates = [
        (name, _find_coordinate_columns(database.get_table(name).types, task))
        for name in catalog_tables.values()
    ]
    return BehaviourSchema(
        history=history,
        user=list(database.joins[history].on),
        item=item,
        cutoff=task.time,
        time_per=task.time_per,
        has_dates=any(column.name == task.time and column.role == "time" for column in examples.inputs),
        length=task.history_length or min(max(MAX_EVENTS // len(examples), LENGTH_RANGE[0]), LENGTH_RANGE[1]),
        clicked=find_column(header, task.target[0]),
        classes=examples.classes,
        position=task.position and find_column(header[number_columns], task.position),
        catalog_tables=list(catalog_tables.values()),
        request_coordinates=_find_coordinate_columns(examples.inputs, task),
        event_coordinates=_find_coordinate_columns(records.types, task),
        item_coordinates=next(((name, pair) for name, pair in coordinates if pair), None),
    )


def _find_history_and_item(examples: Examples, task: CtrTask, database: Database) -> tuple[str, str] | None:
    """Return the history table and the item column: by default, the shared category with most values."""
    candidates = [
        (len(values.labels), table, name)
        for table, join in database.joins.items()
        if join.parent == MAIN_TABLE and database.get_table(table).time and task.history in (None, table)
        for name, values in database.get_table(table).columns.items()
        if values.labels is not None and name in examples.columns and task.item in (None, name)
        if name not in (*join.on, task.time_per)
    ]
    if not candidates and task.history:
        raise InputError(
            f"history={task.history!r} shares no item column with the rows (item={task.item!r}). "
            "Name the column with `item`, and list it in `categorical`."
        )
    return max(candidates)[1:] if candidates else None


def _find_coordinate_columns(types: Iterable[ColumnType], task: CtrTask) -> CoordinateColumns | None:
    names: Sequence[str] = [column.name for column in types if column.role == "number"]
    if task.coordinates and set(task.coordinates) <= set(names):
        return task.coordinates
    return next(iter(find_coordinate_pairs(names)), None)
