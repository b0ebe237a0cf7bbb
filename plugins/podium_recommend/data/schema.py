"""The columns of a click log, of a request and of its candidates."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.manifest import Input
from podium.schema import ColumnType, describe_source, to_rows
from podium.state import stored_as

QUERY = "$query"
ITEM = "$item"
LINKS = "$links"
IS_REPEAT = "$is_repeat"
"""Prepared columns of the candidates that are not features."""
FRESH_CLICKS = "fresh_clicks"
"""A request's optional list of items that the user has clicked since the log ends, oldest first."""


def has_whitespace(item: str) -> bool:
    """Return whether `item` would split into several ids in a space-separated list."""
    return len(item.split()) > 1


@dataclass(frozen=True)
class ClickSchema:
    """The columns of a click log.

    Attributes:
        user: The name of the user column.
        item: The name of the item column.
        time: The type of the time column, or None if file order is the order.
        queries_have_time: Whether requests have the time column.
        table_aliases: The table names by which `podium refresh` may refer to the clicks.
    """

    user: Annotated[str, stored_as("user")]
    item: Annotated[str, stored_as("item")]
    time: Annotated[ColumnType | None, stored_as("time")]
    queries_have_time: Annotated[bool, stored_as("asks_time")]
    table_aliases: Annotated[list[str], stored_as("names_of_log")]

    @property
    def inputs(self) -> list[Input]:
        """The inputs of a request."""
        times = [Input(**self.time.model_dump())] if self.time and self.queries_have_time else []
        return [
            Input(name=self.user, role="category"),
            *times,
            Input(name=FRESH_CLICKS, role="category", is_list=True),
        ]

    def parse_clicks(self, frame: pd.DataFrame, after: float = -1) -> tuple[Array, Array, Array]:
        """Parse a table of clicks.

        Args:
            frame: The clicks as read.
            after: Without a time column, the rows get consecutive times after this one.

        Returns:
            The users and the items as strings, and the times, each [N].

        Raises:
            InputError: A column is absent, or a value is missing or invalid.
        """
        keys = [ColumnType(name=name, role="category") for name in (self.user, self.item)]
        rows = to_rows(frame, [*keys, *([self.time] if self.time else [])])
        source = describe_source(frame)
        for name, values in rows.items():
            for row in np.flatnonzero(values == "" if values.dtype == object else ~np.isfinite(values))[:1]:
                raise InputError(f"{source}, column {name!r}: row {row + 1} has no value. Fill or remove it.")
        times = rows[self.time.name] if self.time else after + 1.0 + np.arange(len(frame))
        return rows[self.user], rows[self.item], times

    def check_items_have_no_spaces(self, frame: pd.DataFrame, items: Array) -> None:
        """Raise an InputError, naming `frame`, if one of the strings `items` holds whitespace."""
        for item in filter(has_whitespace, items):
            raise InputError(
                f"{describe_source(frame)}, column {self.item!r}: {item!r} holds a space, which "
                "separates the items in a submission. Replace it with another character."
            )
