"""Fits the behaviour step on the side tables. No example's target is read."""

import numpy as np

from podium.arrays import Array, find_sorted
from podium.effort import Effort
from podium.examples import Examples
from podium_ctr.behaviour.clicks import ClickHistory
from podium_ctr.behaviour.item_similarity import SNAPSHOT_COUNT, ItemSimilarity
from podium_ctr.behaviour.schema import BehaviourSchema, infer_behaviour_schema
from podium_ctr.behaviour.step import PRESENCE_TOKEN, BehaviourStep, TokenVocabulary, hash_context
from podium_ctr.task import CtrTask
from podium_table.history.storage import key_hashing
from podium_table.history.storage.loading import load_database

MIN_CLICKS = 20
"""A token with fewer clicks gets no embedding, which would only overfit."""
MAX_TOKENS = 20_000


def fit_behaviour(examples: Examples, effort: Effort) -> BehaviourStep | None:
    """Fit the item similarities and the token vocabulary.

    Args:
        examples: Examples of a `CtrTask`.
        effort: The deadline and seed.

    Returns:
        The step, or None if no event table shares an item column with the examples.
    """
    assert isinstance(examples.task, CtrTask)
    database = load_database(examples)
    if (schema := infer_behaviour_schema(examples, examples.task, database)) is None:
        return None
    database = database.select_columns(
        [schema.history, *schema.catalog_tables], schema.list_columns(database)
    )
    clicks = ClickHistory.from_database(database, schema)
    schema = clicks.catalog.update_schema(schema)
    snapshot_times = _compute_snapshot_times(examples)
    similarity = ItemSimilarity.fit(
        clicks.items, clicks.users, clicks.owners, clicks.times, snapshot_times, effort
    )
    return BehaviourStep(schema, database, similarity, _fit_vocabulary(clicks, schema, snapshot_times))


def _compute_snapshot_times(examples: Examples) -> Array:
    """Return quantiles of the examples' times, and one later time for requests that follow them all."""
    if examples.time is None or examples.time_per is not None or not np.isfinite(examples.time).any():
        return np.zeros(0)
    times = examples.time[np.isfinite(examples.time)]
    snapshot_times = np.quantile(times, np.arange(SNAPSHOT_COUNT) / SNAPSHOT_COUNT, method="lower")
    return np.unique([*snapshot_times, np.nextafter(times.max(), np.inf)])


def _fit_vocabulary(clicks: ClickHistory, schema: BehaviourSchema, snapshot_times: Array) -> TokenVocabulary:
    """Count tokens up to the median snapshot time only, so that membership cannot leak later clicks."""
    catalog = clicks.catalog
    is_early = clicks.times < (np.median(snapshot_times) if len(snapshot_times) else np.inf)
    tags = catalog.tags[find_sorted(catalog.items, clicks.items[is_early])]
    clicked_tokens = np.hstack(
        [
            clicks.items[is_early, None],
            tags,
            hash_context(schema, clicks.coordinates[is_early], clicks.times[is_early]),
        ]
    )
    hashes, counts = np.unique(clicked_tokens[clicked_tokens != key_hashing.NO_KEY], return_counts=True)
    by_frequency = np.argsort(-counts, kind="stable")[:MAX_TOKENS]
    known = np.union1d(
        hashes[by_frequency[counts[by_frequency] >= MIN_CLICKS]], np.array([PRESENCE_TOKEN], np.uint64)
    )
    distinct_tags, item_counts = np.unique(
        catalog.tags[catalog.tags != key_hashing.NO_KEY], return_counts=True
    )
    return TokenVocabulary(
        known, distinct_tags, np.log1p(len(catalog.items) / np.append(item_counts, 1)).astype(np.float32)
    )
