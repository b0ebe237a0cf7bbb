"""Reads a recommend task's clicks and item content, and infers how to hold out queries."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.reading import read_table
from podium.schema import ColumnType, describe_source, find_column, infer_types, require_columns, to_rows
from podium_recommend.data.behaviours import BehaviourLog, read_behaviours
from podium_recommend.data.click_log import ClickLog
from podium_recommend.data.holdout import HeldOutQueries, should_split_ties
from podium_recommend.data.item_content import ItemContent
from podium_recommend.data.schema import ClickSchema
from podium_recommend.data.windows import MIN_WINDOW_COUNT, Window, resolve_window
from podium_recommend.task import RecommendTask

MIN_REPEAT_FRACTION = 0.02
MIN_BASKET_SIZE = 1.5
"""A log consists of baskets if a user's clicks at one time number at least this many on average."""


@dataclass(frozen=True)
class RecommendData:
    """The parsed inputs of a recommend task.

    Attributes:
        schema: The columns of the clicks.
        clicks: The whole click log.
        users: [U] user ids as strings, by user number.
        items: [I] item ids as strings, by item number. Items with only content come last.
        content: The tags and vectors of the items.
        is_time_holdout: Whether to hold out queries by time, instead of as each user's last clicks.
        held_out: Builds the history of a held-out click.
        has_repeats: Whether users often click an item again.
        window: The period of a query's true items, or None if a query has one true item.
        has_baskets: Whether there is a `window` and the log consists of baskets, whose items have no order.
        behaviours: The side tables of other behaviours, by name.
    """

    schema: ClickSchema
    clicks: ClickLog
    users: Array
    items: Array
    content: ItemContent
    is_time_holdout: bool
    held_out: HeldOutQueries
    has_repeats: bool
    window: Window | None
    has_baskets: bool
    behaviours: dict[str, BehaviourLog]

    @classmethod
    def read(cls, task: RecommendTask, test: pd.DataFrame | None) -> Self:
        """Read the task's tables.

        Args:
            task: The task.
            test: Its test queries, which validation imitates, or None.

        Raises:
            InputError: A column or a value is invalid, or no user has two clicks.
        """
        frame = require_columns(read_table(task.train), [task.user, task.item, task.time])
        schema = _infer_schema(task, frame, test)
        content = ItemContent.read(task)
        user_column, item_column, times = schema.parse_clicks(frame)
        users, user_ids = pd.factorize(user_column)
        items, item_ids = pd.factorize(item_column)
        item_ids = pd.unique(np.concatenate([item_ids, content.items]))
        behaviours, item_ids = read_behaviours(task, schema, item_ids)
        if len(users) == len(user_ids):
            raise InputError(
                f"{describe_source(frame)}, column {task.user!r}: all {len(users)} values are distinct, but "
                "training needs a user with at least two clicks. Add more clicks, or check `user`."
            )
        if task.test is not None and not task.format:
            schema.check_items_have_no_spaces(frame, item_ids)
        clicks = ClickLog.from_arrays(users, items, times, (len(user_ids), len(item_ids)), 0.0)
        if schema.time and not task.time_per:
            clicks = replace(clicks, median_gap=clicks.compute_median_gap())

        has_repeats = _has_frequent_repeats(clicks)
        has_baskets = bool(clicks.median_gap and len(clicks) >= MIN_BASKET_SIZE * (clicks.trips[-1] + 1))
        # Without query times, ties may be an artefact of a coarse clock. Repeats indicate a shop.
        infers_window = has_baskets and has_repeats
        is_test_later = False
        splits_ties = True
        if schema.time and schema.queries_have_time and test is not None:
            queries = to_rows(test, [ColumnType(name=task.user, role="category"), schema.time])
            query_times = queries[schema.time.name]
            splits_ties = should_split_ties(
                clicks, pd.Index(user_ids).get_indexer(queries[task.user]), query_times
            )
            later_count = int(np.sum(query_times >= clicks.time_range[1]))
            is_test_later = bool(clicks.median_gap) and 2 * later_count > len(test)
            infers_window = has_baskets and is_test_later
        holdout = task.holdout or ("time" if is_test_later else "last")
        if task.window is not None or (
            infers_window and not task.holdout and len(np.unique(clicks.times)) >= MIN_WINDOW_COUNT
        ):
            holdout = "window"
        is_dated = schema.time is not None and schema.time.role == "time"
        window = resolve_window(task.window, clicks, is_dated) if holdout == "window" else None
        if window:
            content.remove_group_columns()  # The purchase features already describe the groups.
        return cls(
            schema,
            clicks,
            user_ids,
            item_ids,
            content,
            is_time_holdout=holdout != "last",
            held_out=HeldOutQueries(clicks, schema.queries_have_time, splits_ties),
            has_repeats=has_repeats,
            window=window,
            has_baskets=has_baskets and window is not None,
            behaviours=behaviours,
        )


def _infer_schema(task: RecommendTask, frame: pd.DataFrame, test: pd.DataFrame | None) -> ClickSchema:
    time = None
    if task.time:
        time = infer_types(frame[[task.time]], ordered=[task.time], date_formats=task.date_formats)[0]
    queries_have_time = bool(time and (test is None or find_column(test, time.name)))
    table_aliases = [name for name in ("train", "clicks") if name not in task.tables]
    return ClickSchema(task.user, task.item, time, queries_have_time, table_aliases)


def _has_frequent_repeats(clicks: ClickLog) -> bool:
    pairs = np.sort(clicks.users.astype(np.int64) * clicks.item_count + clicks.items)
    return bool(np.mean(pairs[1:] == pairs[:-1]) > MIN_REPEAT_FRACTION)
