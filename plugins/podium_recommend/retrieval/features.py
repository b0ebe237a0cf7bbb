"""The rankers' user-item features of each candidate."""

import numpy as np

from podium.arrays import Array, Rows
from podium_recommend.data.click_log import MAX_VIEW_LENGTH
from podium_recommend.retrieval.index import GraphWalker
from podium_recommend.retrieval.purchases import compute_purchase_features, compute_window_features
from podium_recommend.retrieval.rank_fusion import Candidates, RetrievalPlan

WINDOW_FRACTIONS = (0.01, 0.06, 0.2)
"""Window lengths, as fractions of the log's duration."""
PERIOD_GAP_COUNT = 2
"""Without a window, the unit of time in purchase features is this many median gaps between clicks."""


def compute_user_item_features(
    walker: GraphWalker, plan: RetrievalPlan, candidates: Candidates, has_purchase_features: bool = False
) -> Rows:
    """Return the features by name, each [N] float32 for the N candidates in query order.

    Args:
        walker: The graphs and the queries.
        plan: The routes to score.
        candidates: The queries' candidates.
        has_purchase_features: Whether to add the features of repeat purchases.
    """
    items = candidates.items
    index = walker.index
    history = walker.history
    columns = {"votes": candidates.votes}
    columns |= {route.name: walker.score_candidates(route, items) for route in plan.routes}
    columns |= {name: values[items] for name, values in walker.index.item_features.items()}
    columns |= _compute_similarities(walker, items)
    if index.window:
        columns |= compute_window_features(history, items, index.clicks, index.window.length, plan.k)
    elif history.median_gap:
        columns |= _compute_timing_features(walker, items)
    if has_purchase_features:
        period = index.window.length if index.window else PERIOD_GAP_COUNT * history.median_gap
        columns |= compute_purchase_features(history, items, index.groups, period)
        columns |= {name: values[items] for name, values in index.repurchase_features.items()}
    is_candidate = items >= 0
    sizes = is_candidate.sum(axis=1)
    return {name: values[is_candidate].astype(np.float32, copy=False) for name, values in columns.items()} | {
        name: np.repeat(values.astype(np.float32), sizes)
        for name, values in _compute_query_features(walker).items()
    }


def _compute_similarities(walker: GraphWalker, items: Array) -> Rows:
    columns = {}
    for view in ("last", "recent", "all") if walker.index.content else ():
        rows = walker.walk_path(view)
        totals = np.bincount(np.repeat(np.arange(rows.row_count), rows.sizes), rows.values, rows.row_count)
        for name in walker.index.content:
            columns[f"cosine({name}, {view})"] = walker.compute_similarity(rows, name, items) / (
                totals[:, None] + 1e-9
            )
    return columns


def _compute_timing_features(walker: GraphWalker, items: Array) -> Rows:
    """Return the counts and time gaps of each candidate's clicks around the query's time."""
    clicks = walker.index.clicks
    timeline = clicks.item_timeline
    duration = clicks.time_range[1] - clicks.time_range[0]
    query_times = walker.history.query_times[:, None]
    # Count each candidate's clicks before the query's time, and before both ends of each window.
    cuts = query_times[..., None] + duration * np.array(
        [0, *np.negative(WINDOW_FRACTIONS), *WINDOW_FRACTIONS]
    )
    keys = items[..., None].repeat(cuts.shape[-1], axis=-1)
    stops = timeline.before(keys.ravel(), cuts.repeat(items.shape[1], axis=1).ravel()).stop.reshape(
        keys.shape
    )
    stop = stops[..., 0]
    earlier = timeline.times[stop - 1]
    later = timeline.times.take(stop, mode="clip")
    columns = {
        "since_click(item)": np.where(stop > clicks.item_offsets[items], query_times - earlier, duration),
        "until_click(item)": np.where(stop < clicks.item_offsets[items + 1], later - query_times, duration),
    }
    for index, fraction in enumerate(WINDOW_FRACTIONS, 1):
        columns[f"clicks_before(item, {fraction:.0%})"] = stop - stops[..., index]
        columns[f"clicks_after(item, {fraction:.0%})"] = stops[..., index + len(WINDOW_FRACTIONS)] - stop
    return columns


def _compute_query_features(walker: GraphWalker) -> Rows:
    history = walker.history
    index = walker.index
    if index.window:
        return {}
    items = history.take_latest(history.items, MAX_VIEW_LENGTH, -1)
    degrees = np.where(items >= 0, index.clicks.item_counts[items], 0)
    columns = {
        "clicks(user)": history.lengths,
        "clicks(last item)": degrees[:, 0],
        "popularity(history)": np.log1p(degrees).sum(axis=1) / np.clip(history.lengths, 1, MAX_VIEW_LENGTH),
    }
    for name in index.content:
        second = items[:, 1:2].copy()
        columns[f"cosine({name}, last two)"] = walker.compute_similarity(
            walker.walk_path("last"), name, second
        )[:, 0]
    if history.median_gap:
        columns["since_click(user)"] = history.take_latest(history.ages, 1, np.nan)[:, 0]
    return columns
