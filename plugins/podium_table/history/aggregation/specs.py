"""Declares aggregations: one statistic of one column, over a window of a group of events."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Annotated

from podium.state import stored_as
from podium_table.history.storage.columns import ColumnRef, Link

BLOCK_COLUMN = "$history"
"""The prepared column of shape [N, A] that holds the aggregations of the initial features."""


@dataclass(frozen=True)
class Window:
    """The latest `count` events within `length` of a row's time.

    Attributes:
        length: In the unit of the times (seconds for dates). None sets no limit.
        count: The maximum number of events. None sets no limit.
        name: The label in feature names.
    """

    length: Annotated[float | None, stored_as("length")] = None
    count: Annotated[int | None, stored_as("count")] = None
    name: Annotated[str, stored_as("name")] = ""

    @classmethod
    def from_count(cls, count: int) -> Window:
        """Return the window of the latest `count` events."""
        return cls(count=count, name=f"last {count} events")

    @property
    def limits(self) -> tuple[float, int]:
        """The length and the count, with the largest possible value in place of None."""
        return self.length or math.inf, self.count or sys.maxsize


UNBOUNDED_WINDOW = Window()


@dataclass(frozen=True)
class EventGroup:
    """The events of a table that belong to a row: by default, those with its join key.

    Attributes:
        table: The name of a direct or nested table.
        match: Further columns in which an event must equal the row.
        where: A column and the value, as text, that an event must have in it.
        is_pooled: Whether the join key is ignored, so that only `match` selects events.
        is_merged: Whether events at one time count as one, with their numbers summed.
        is_timeless: Whether events count regardless of their time. Only bundles from 0.1.0 set it.
    """

    table: Annotated[str, stored_as("table")]
    match: Annotated[tuple[Link, ...], stored_as("match")] = ()
    where: Annotated[tuple[ColumnRef, str] | None, stored_as("where")] = None
    is_pooled: Annotated[bool, stored_as("pooled")] = False
    is_merged: Annotated[bool, stored_as("merged")] = False
    is_timeless: Annotated[bool, stored_as("timeless")] = False

    @property
    def conditions(self) -> list[str]:
        """The group's conditions, as feature names spell them."""
        flags = {"any key": self.is_pooled, "per time": self.is_merged, "any time": self.is_timeless}
        where = [f"{self.where[0]} = {self.where[1]}"] if self.where else []
        return [*map(str, self.match), *where, *(name for name, is_set in flags.items() if is_set)]


@dataclass(frozen=True)
class Aggregation:
    """One statistic of a row's events.

    Attributes:
        aggregate: A name that `Spans.aggregate` accepts.
        group: The events.
        column: The column to aggregate, or None for a statistic of the times.
        window: The part of the row's history to aggregate.
    """

    aggregate: Annotated[str, stored_as("aggregate")]
    group: Annotated[EventGroup, stored_as("group")]
    column: Annotated[ColumnRef | None, stored_as("column")] = None
    window: Annotated[Window, stored_as("window")] = UNBOUNDED_WINDOW

    @property
    def refs(self) -> set[ColumnRef]:
        """The columns that it reads, except for the join keys."""
        group = self.group
        refs = {
            self.column,
            group.where[0] if group.where else None,
            *(ref for link in group.match for ref in link),
        }
        return {ref for ref in refs if ref}

    def __str__(self) -> str:
        """Return the feature name.

        >>> window = Window(86400, name="last 1d")
        >>> print(Aggregation("mean", EventGroup("sales"), ColumnRef("sales", "value"), window))
        mean(sales.value, last 1d)
        """
        group = self.group
        column = self.column
        subject = (
            f"{group.table}.{column}" if column and column.table != group.table else column or group.table
        )
        if self.aggregate == "sum" or (self.aggregate.startswith("since") and not self.window.count):
            # Merging does not change these statistics, so the name omits it.
            group = replace(group, is_merged=group.is_merged and bool(self.window.count))
        parts = [str(subject), *group.conditions, self.window.name]
        return f"{self.aggregate}({', '.join(filter(None, parts))})"
