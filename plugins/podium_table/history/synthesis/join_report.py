"""Reports how well each side table joins, and rejects one that matches nothing."""

import numpy as np
import pandas as pd

from podium.errors import InputError
from podium.results import Section
from podium_table.history.storage import key_hashing
from podium_table.history.storage.columns import MAIN_TABLE
from podium_table.history.synthesis.profiling import TableProfile


def report_joins(profile: TableProfile) -> Section:
    """Return the report section with the match rate of each table in `profile`.

    Raises:
        InputError: A table matches no row, or has no event before any row's time.
    """
    text = (
        "The fraction of parent rows whose key is in each table, and the fraction of rows with any history."
    )
    table = pd.DataFrame([_describe_join(profile, name) for name in profile.database.joins])
    if profile.staleness:
        text += f" Validation delayed {', '.join(profile.staleness)} by the same lag as the test rows have."
    return Section("Joins", text, table)


def _describe_join(profile: TableProfile, table: str) -> dict[str, object]:
    database = profile.database
    join = database.joins[table]
    time = database.get_table(table).time
    rate = _compute_match_rate(profile, table)
    if not rate:
        raise InputError(
            f"Table {table!r} matches no row of {join.parent or 'train'!r} on {list(join.on)}. "
            "Check that both spell the key alike, or remove the table."
        )
    if join.kind == "direct" and not np.any(database.get_events(table).times < profile.horizon):
        raise InputError(
            f"Table {table!r} has no event before any row's time. "
            f"Check that its {time!r} and the task's `time` have the same unit and origin."
        )
    return {
        "table": table,
        "holds": "attributes" if join.is_attributes else "events" if time else "undated events",
        "on": ", ".join(join.on),
        "parent": join.parent,
        "match rate": rate,
        "with history": profile.get_depth(profile.get_base_group(table)).row_fraction
        if table in profile.tables
        else np.nan,
    }


def _compute_match_rate(profile: TableProfile, table: str) -> float:
    database = profile.database
    join = profile.database.joins[table]
    if join.parent == MAIN_TABLE:
        rows = profile.sample if database.is_partial(table) else slice(None)
        parent_hashes = key_hashing.combine_hashes(
            [key_hashing.hash_column(profile.examples.columns[name][rows]) for name in join.on]
        )
    else:
        parent_hashes = database.get_table(join.parent).hash_keys(join.on)
    return float(pd.Index(parent_hashes).isin(database.sort_by_key(table).known).mean())
