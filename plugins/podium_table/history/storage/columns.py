"""References to the columns of the main table and of side tables."""

from typing import NamedTuple

MAIN_TABLE = ""
"""The table name in a `ColumnRef` to a column of the examples."""

GAP = "$gap"
"""A virtual column of every event table: the time since the key's previous event."""


class ColumnRef(NamedTuple):
    """A column of a table, stored as a JSON pair.

    Attributes:
        table: The name of a side table, or `MAIN_TABLE`.
        column: The name of the column. For an example, a side table's column has its latest visible value.
    """

    table: str
    column: str

    def __str__(self) -> str:
        if self.column == GAP:
            return f"gap({self.table})"
        return f"{self.table}.{self.column}" if self.table else self.column


class Link(NamedTuple):
    """An equality condition between an event and an example, stored as a JSON pair.

    Attributes:
        event: The column on the event's side.
        row: The column on the example's side.
    """

    event: ColumnRef
    row: ColumnRef

    def __str__(self) -> str:
        return f"same {self.row}" if self.row.column == self.event.column else f"{self.event} = {self.row}"
