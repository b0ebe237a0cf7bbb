"""Recognises recommendation: a log of users and items, and a sample that lists items for each user."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from podium.parsing import to_text
from podium.schema import find_column
from podium_workbench.kaggle.download import (
    TIME_COLUMN_NAME,
    Download,
    InferredKey,
    find_numeric_columns,
    find_time_columns,
    has_fractions,
)
from podium_workbench.kaggle.joins import MIN_KEY_OVERLAP, compute_key_overlap, read_leading_rows
from podium_workbench.kaggle.sample_submission import LIST_ITEM

_ITEM_WORDS = "item|product|article|sku|movie|book|song|track|video|game"
ITEM_COLUMN_NAME = re.compile(f"(?i){_ITEM_WORDS}")
ITEM_ID_NAME = re.compile(rf"(?i)({_ITEM_WORDS})[_ ]?(id)?")
MAX_QUERY_COLUMN_COUNT = 4
"""A test table may have a query id, the user, the time and an empty column for the lists."""
MIN_KNOWN_ITEM_FRACTION = 0.5
DEFAULT_LIST_LENGTH = 10
MAX_LIST_LENGTH = 1000


@dataclass(frozen=True)
class _Log:
    path: Path
    rows: pd.DataFrame
    user: str
    item: InferredKey


def infer_recommend_keys(download: Download) -> dict[str, InferredKey]:
    """Return the keys of a recommend task, with `train` and `test`, or {} if `download` is none."""
    has_test = "test" in download.files
    has_sample = "sample_submission" in download.files
    if has_sample and download.sample.shape[1] == 2:
        user_header, list_header = download.sample.columns
        lists = [LIST_ITEM.findall(cell) for cell in to_text(download.sample[list_header].head(1000))]
        if 2 * sum(len(items) > 1 for items in lists) <= len(lists):
            return {}
    elif has_test and not has_sample:
        user_header, list_header, lists = "", "", []
    else:
        return {}
    queries = download.test if has_test else download.sample[[user_header]]
    if queries.shape[1] > MAX_QUERY_COLUMN_COUNT:
        return {}
    excluded = [list_header, *(column.name for column in find_time_columns(queries))]
    # The time is often the same in all queries, and is then not typed as a date.
    names = [name for name in queries if name not in excluded and queries[name].nunique() > 1]
    # Beside a query id, the test may have only the user: further columns are features of a table task.
    names = [name for name in names if name != find_column(queries, user_header)] or names
    if len(names) != 1:
        return {}
    users = queries[names[0]]
    listed_items = {item for items in lists for item in items}
    paths = [download.files["train"]] if "train" in download.files else download.others
    logs = [log for path in paths if (log := _read_log(path, users, listed_items, may_rename=not has_test))]
    logs = [log for log in logs if find_column(queries, log.user)] or logs
    if not logs or not users.is_unique:
        return {}
    log = logs[0]
    list_length = min(max(map(len, lists), default=DEFAULT_LIST_LENGTH), MAX_LIST_LENGTH)
    evidence = "The sample submission lists items for each user." if lists else "The test lists only users."
    return {
        "kind": InferredKey("recommend", evidence),
        "train": InferredKey(log.path, "It logs the users' items.")
        if len(logs) == 1
        else InferredKey(None, "Each of them logs users' items.", tuple(other.path.name for other in logs)),
        **({} if has_test else {"test": _build_queries(download, log.user)}),
        "user": InferredKey(log.user, "It holds the users to recommend for, with several rows each."),
        "item": log.item,
        **_infer_time(log),
        "metric": InferredKey(
            f"map@{list_length}",
            f"A list has {list_length} items. No file names the contest's metric, so check it.",
        ),
    }


def _build_queries(download: Download, user: str) -> InferredKey:
    reason = "There is no test table, so the sample submission's users are the queries."
    users = download.sample[download.sample.columns[0]]
    if find_column(download.sample, user):
        return InferredKey(download.files["sample_submission"], reason)
    return InferredKey(users.to_frame(user), reason)


def _read_log(path: Path, users: pd.Series, listed_items: set[str], *, may_rename: bool) -> _Log | None:
    """Return the table at `path` if it has repeated `users` and a column of items.

    Args:
        path: The table's file.
        users: The users of the queries.
        listed_items: The items in the sample submission, which may be placeholders.
        may_rename: Whether the user column may have another name than `users`.
    """
    rows, _ = read_leading_rows(path)
    times = [column.name for column in find_time_columns(rows)]
    keys = [name for name in rows if name not in times and not has_fractions(rows[name])]
    keys = [name for name in keys if not rows[name].is_unique]
    same_name = find_column(rows, str(users.name))
    names = [name for name in keys if name == same_name or (may_rename and not same_name)]
    distinct_users = set(to_text(users))

    def compute_jaccard_index(name: str) -> float:
        values = set(to_text(rows[name]))
        return len(values & distinct_users) / len(values | distinct_users)

    # Small integers overlap by chance, so a column with another name needs nearly the same values.
    names = [
        name
        for name in names
        if (
            compute_key_overlap(rows[[name]], users.to_frame(name))
            if same_name
            else compute_jaccard_index(name)
        )
        >= MIN_KEY_OVERLAP
    ]
    if not names:
        return None
    user = max(names, key=lambda name: (not ITEM_COLUMN_NAME.search(name), compute_jaccard_index(name)))
    # A sample of labels with several words, such as "not spam", resembles one of lists.
    names = [
        name
        for name in keys
        if name != user and all(map(LIST_ITEM.fullmatch, filter(None, to_text(rows[name].head(1000)))))
    ]
    item = _infer_item(rows[names], listed_items)
    return _Log(path, rows, user, item) if item else None


def _infer_item(columns: pd.DataFrame, listed_items: set[str]) -> InferredKey | None:
    if not listed_items:
        # Without a sample, only a name can tell an item from the target of another kind of task.
        names = list(filter(ITEM_ID_NAME.fullmatch, columns))
        return InferredKey(names[0], "It is named like an item.") if len(names) == 1 else None
    min_count = MIN_KNOWN_ITEM_FRACTION * len(listed_items)
    matching = [name for name in columns if len(listed_items & set(to_text(columns[name]))) > min_count]
    named = [name for name in columns if ITEM_COLUMN_NAME.search(name)]
    # Placeholders such as "1 2 3" also match a rating or a quantity, so a name takes precedence.
    candidates = [name for name in named if name in matching] or named or matching
    candidates = candidates or [name for name in columns if not TIME_COLUMN_NAME.search(name)]
    if len(candidates) > 1:
        return InferredKey(None, "Each of them may hold the items.", tuple(candidates))
    return InferredKey(candidates[0], "It holds the items to list.") if candidates else None


def _infer_time(log: _Log) -> dict[str, InferredKey]:
    named = log.rows[[name for name in log.rows if TIME_COLUMN_NAME.search(name) and name != log.user]]
    # A number that repeats in cycles, such as a weekday, cannot order the log.
    counters = [
        column
        for column in find_numeric_columns(named)
        if pd.to_numeric(named[column.name], errors="coerce").groupby(log.rows[log.user]).diff().min() >= 0
    ]
    names = [column.name for column in find_time_columns(log.rows) or counters]
    if len(names) > 1:
        return {"time": InferredKey(None, "Each of them may be the time of a row.", tuple(names))}
    return {"time": InferredKey(names[0], "It orders the log.")} if names else {}
