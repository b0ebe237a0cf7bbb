"""Scores a submission against each user's true items."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.metrics import Metric
from podium.parsing import to_text
from podium.reading import read_table
from podium.schema import describe_source, find_column, require_columns
from podium_recommend.task import RecommendTask


def score_submission(
    task: RecommendTask, metric: Metric, submission: pd.DataFrame, answers: pd.DataFrame
) -> float:
    """Return the value of a list metric for a submission.

    Args:
        task: Gives the column names, and the clicks from which item degrees are counted.
        metric: The metric, with its `k` set.
        submission: The user column, and the item column with space-separated items, best first.
        answers: The user column, and the item column with the true items. A user who is absent or has
            an empty cell bought nothing, and is not scored.

    Raises:
        InputError: No user has a true item, or the submission lacks or repeats such a user.
    """
    truth = _read_true_items(task, answers)
    submission = require_columns(submission, [task.user, task.item])
    rows = _find_submission_rows(task.user, submission, answers, truth["user"])
    truth = truth.assign(row=rows).drop_duplicates(["row", "item"]).sort_values("row")
    scored_rows, queries = np.unique(truth["row"], return_inverse=True)
    true_ids = truth["item"].to_numpy(object)
    clicks = to_text(require_columns(read_table(task.train), [task.item])[task.item])
    lists = to_text(submission[task.item].iloc[scored_rows])
    submitted = pd.DataFrame([items.split()[: metric.k] or [None] for items in lists]).to_numpy(object)
    item_index = pd.Index(pd.unique(np.concatenate([clicks, true_ids, submitted[pd.notna(submitted)]])))
    counts = np.bincount(item_index.get_indexer(clicks), minlength=len(item_index))
    items = item_index.get_indexer(submitted.ravel()).reshape(submitted.shape)
    true_items = item_index.get_indexer(true_ids)
    hits = items[queries] == true_items[:, None]
    ranks = np.where(hits.any(axis=1), hits.argmax(axis=1), np.inf)
    return metric.bind(queries=queries, degrees=counts[true_items], lists=items, counts=counts)(ranks)


def _read_true_items(task: RecommendTask, answers: pd.DataFrame) -> pd.DataFrame:
    """Return one row per true item, with "user", "item" and, as the index, its row in `answers`."""
    has_plural = find_column(answers, task.item) is None and find_column(answers, f"{task.item}s") is not None
    column = f"{task.item}s" if has_plural else task.item
    answers = require_columns(answers, [task.user, column])
    cells = [cell.split() for cell in to_text(answers[column])]
    truth = pd.DataFrame({"user": to_text(answers[task.user]), "item": cells}).explode("item").dropna()
    if truth.empty:
        raise InputError(
            f"{describe_source(answers)}, column {column!r} has no item. Give at least one user's true items."
        )
    return truth


def _find_submission_rows(
    user: str, submission: pd.DataFrame, answers: pd.DataFrame, users: pd.Series
) -> Array:
    """Return the row of `submission` for each of `users`, which is indexed by the row of `answers`."""
    submitted_users = pd.Index(to_text(submission[user]))
    if submitted_users.equals(pd.Index(to_text(require_columns(answers, [user])[user]))):
        return users.index.to_numpy()  # A user may have several queries, if the rows correspond.
    for value in submitted_users[submitted_users.duplicated()]:
        raise InputError(
            f"{describe_source(submission)}, column {user!r} has {value!r} twice. Give each user once."
        )
    rows = submitted_users.get_indexer(pd.Index(users))
    for value in users[rows < 0]:
        raise InputError(
            f"{describe_source(submission)}, column {user!r} lacks {value!r}, which "
            f"{describe_source(answers)} has. Add a list for that user."
        )
    return rows
