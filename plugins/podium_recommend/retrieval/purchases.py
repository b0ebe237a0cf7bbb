"""Features of repeat purchases: counts, recency, gaps and shares of trips.

A trip is all of a user's clicks that have one time. No feature depends on the order within a trip.
"""

import numpy as np

from podium.arrays import Array, Rows, find_runs
from podium_recommend.data.click_log import ClickLog, QueryHistory

HALF_LIVES = (1, 4)
"""The half-lives of decayed counts, in periods."""
TRIP_DECAYS = (0.6, 0.9)
POPULARITY_PERIODS = {"1/7": 1 / 7, "1/2": 0.5, "1": 1, "4": 4}
PROFILE_PERIOD_COUNT = 12
"""The number of latest periods over which an item's median and dispersion of clicks are measured."""
PRIOR_TRIP_COUNT = 30
"""The weight, in trips, of the prior in an item's repurchase rate."""


class _PairStatistics:
    """Aggregates the queries' events by key (an item or a group), and looks up each candidate's key.

    Args:
        queries: [M] each event's query.
        trips: [M] each event's trip, numbered across queries. A key counts once per trip.
        keys: [M] each event's key. -1 is no key.
        candidate_keys: [Q, C] each candidate's key.

    Attributes:
        events: The indices of the events that count.
    """

    def __init__(self, queries: Array, trips: Array, keys: Array, candidate_keys: Array) -> None:
        width = int(max(keys.max(initial=0), candidate_keys.max(initial=0))) + 2
        events = np.unique(trips * width + keys + 1, return_index=True)[1]
        self.events = events[keys[events] >= 0]
        codes, self._pairs = np.unique((queries * width + keys + 1)[self.events], return_inverse=True)
        candidate_codes = np.arange(len(candidate_keys))[:, None] * width + candidate_keys + 1
        slots = np.searchsorted(codes, candidate_codes)
        # The last slot belongs to the candidates without events.
        self._slots = np.where(np.append(codes, -1)[slots] == candidate_codes, slots, len(codes))
        self._slot_count = len(codes) + 1

    def compute_sum(self, values: Array) -> Array:
        """Return the [Q, C] sums of `values`, [M]."""
        return np.bincount(self._pairs, values[self.events], self._slot_count)[self._slots]

    def compute_smallest(self, values: Array, count: int = 1) -> list[Array]:
        """Return the `count` smallest distinct `values`, [M], each as [Q, C] with NaN where absent."""
        values = values[self.events].astype(float)
        results = []
        for _ in range(count):
            minima = np.full(self._slot_count, np.inf)
            np.minimum.at(minima, self._pairs, values)
            values[values == minima[self._pairs]] = np.inf
            results.append(np.where(np.isinf(minima), np.nan, minima)[self._slots])
        return results


def compute_purchase_features(history: QueryHistory, items: Array, groups: Rows, period: float) -> Rows:
    """Return the features of each user's own purchases by name, each [Q, C].

    Args:
        history: The queries' earlier clicks.
        items: [Q, C] candidates, padded with -1.
        groups: [I] the group code of each item, by the name of the attribute.
        period: The unit of ages and gaps, or 0 if times only order the clicks.
    """
    queries = np.repeat(np.arange(len(history)), history.lengths)
    starts_trip = (np.diff(queries, prepend=-1) != 0) | (np.diff(history.ages, prepend=np.nan) != 0)
    trips = np.cumsum(starts_trip) - 1
    trip_ranks = trips - trips[history.seen.offsets[queries]]
    trip_sizes = np.bincount(trips)[trips]
    ages = history.ages / period if period else trip_ranks + 1.0
    ones = np.ones(len(trips))

    def sum_over_trips(weights: Array) -> Array:
        return np.bincount(queries, weights * starts_trip, len(history))[:, None]

    def compute_share(pairs: _PairStatistics, weights: Array) -> Array:
        return pairs.compute_sum(weights) / (sum_over_trips(weights) + 1e-9)

    pairs = _PairStatistics(queries, trips, history.items, items)
    counts = pairs.compute_sum(ones)
    trip_counts = sum_over_trips(ones)
    last_age, previous_age = pairs.compute_smallest(ages, 2)
    first_age = -pairs.compute_smallest(-ages)[0]
    mean_gap = (first_age - last_age) / np.where(counts > 1, counts - 1, np.nan)
    decays = {half_life: 0.5 ** (ages / half_life) for half_life in HALF_LIVES}
    slow_decay = decays[HALF_LIVES[-1]]
    decayed_counts = pairs.compute_sum(slow_decay)
    columns = {
        "purchases(user, item)": counts,
        "share_of_trips(user, item)": counts / (trip_counts + 1),
        "share_of_trips_since_first(user, item)": (counts - 1) / (1 - pairs.compute_smallest(-trip_ranks)[0]),
        "since_purchase(user, item)": last_age,
        "since_first_purchase(user, item)": first_age,
        "trips_since_purchase(user, item)": pairs.compute_smallest(trip_ranks)[0],
        "last_gap(user, item)": previous_age - last_age,
        "mean_gap(user, item)": mean_gap,
        "since_purchase_in_gaps(user, item)": last_age / mean_gap,
        # An item that is bought on small trips is a larger fraction of a query's true items.
        "share_of_basket(user, item)": pairs.compute_sum(slow_decay / trip_sizes)
        / (sum_over_trips(slow_decay) + 1),
        "basket_size(user, item)": pairs.compute_sum(trip_sizes) / np.maximum(counts, 1),
        "relative_purchases(user, item)": decayed_counts / (decayed_counts.max(axis=1, keepdims=True) + 1e-9),
        "trips(user)": trip_counts,
        "decayed_trips(user)": sum_over_trips(decays[HALF_LIVES[0]]),
        "basket_size(user)": history.lengths[:, None] / np.maximum(trip_counts, 1),
        "since_trip(user)": history.take_latest(ages, 1, np.nan),
        "share_of_repeats(user)": np.maximum(counts - 1, 0).sum(axis=1, keepdims=True)
        / (history.lengths[:, None] + 1),
    }
    for half_life, weights in decays.items():
        columns[f"decayed_purchases(user, item, {half_life})"] = pairs.compute_sum(weights)
    for decay in TRIP_DECAYS:
        columns[f"share_of_recent_trips(user, item, {decay})"] = compute_share(pairs, decay**trip_ranks)
    for name, codes in groups.items():
        group_pairs = _PairStatistics(queries, trips, codes[history.items], codes[items])
        columns |= {
            f"share_of_trips(user, {name})": compute_share(group_pairs, slow_decay),
            f"share_in_group(user, item, {name})": decayed_counts
            / (group_pairs.compute_sum(slow_decay) + 0.5),
            f"since_purchase(user, {name})": group_pairs.compute_smallest(ages)[0],
        }
    return {name: np.broadcast_to(values, items.shape) for name, values in columns.items()}


def compute_window_features(
    history: QueryHistory, items: Array, clicks: ClickLog, length: float, k: int
) -> Rows:
    """Return features of the earlier windows, in which each user's true items are known, each [Q, C].

    Args:
        history: The queries' earlier clicks.
        items: [Q, C] candidates, padded with -1.
        clicks: The visible log.
        length: The length of a window.
        k: The list length. A metric counts at most this many true items of a query.
    """
    queries = np.repeat(np.arange(len(history)), history.lengths)
    window_ranks = np.maximum(np.ceil(history.ages / length) - 1, 0)
    starts_window = (np.diff(queries, prepend=-1) != 0) | (np.diff(window_ranks, prepend=-1) != 0)
    windows = np.cumsum(starts_window) - 1
    pairs = _PairStatistics(queries, windows, history.items, items)
    gains = 1 / np.minimum(np.bincount(windows[pairs.events])[windows], k)
    active_counts = np.bincount(queries, starts_window, len(history))[:, None]
    window_count = (clicks.time_range[1] - clicks.time_range[0]) / length + 1
    # A purchase made while the item sold unusually well, as in a promotion, is less likely to be repeated.
    window_ends = history.query_times[queries] - window_ranks * length
    sales = clicks.item_timeline.before(history.items, window_ends, within=length).count
    relative_sales = (sales + 1) / (clicks.item_counts[history.items] / window_count + 2)
    counts = pairs.compute_sum(np.ones(len(queries)))
    columns = {
        "share_of_windows(user, item)": counts / (active_counts + 1),
        "gain_per_window(user, item)": pairs.compute_sum(gains) / (active_counts + 1),
        "relative_sales(user, item)": pairs.compute_sum(np.log(relative_sales)) / (counts + 0.5),
        "purchases_by_inverse_sales(user, item)": pairs.compute_sum(1 / relative_sales),
        "share_of_windows(user)": active_counts / window_count,
        "gain_per_item(user)": np.bincount(queries, gains, len(history))[:, None]
        / (history.lengths[:, None] + 1),
    }
    return {name: np.broadcast_to(values, items.shape) for name, values in columns.items()}


def compute_repurchase_features(clicks: ClickLog, groups: Rows) -> Rows:
    """Return the features of how each item is bought again, each [I].

    Args:
        clicks: The visible log.
        groups: [I] the group code of each item, by the name of the attribute.
    """
    trips = clicks.trips
    item_count = clicks.item_count
    pairs = clicks.users.astype(np.int64) * item_count + clicks.items
    order = np.argsort(pairs, kind="stable")
    starts, _ = find_runs(pairs[order])
    first_clicks = order[starts]
    first_items = clicks.items[first_clicks]
    is_new_trip = np.diff(trips[order], prepend=-1) != 0
    is_new_trip[starts] = False
    repeats = np.add.reduceat(is_new_trip, starts, dtype=int)
    later_trips = trips[clicks.user_offsets[clicks.users[first_clicks] + 1] - 1] - trips[first_clicks]
    repeat_counts = np.bincount(first_items, repeats, item_count)
    trip_counts = np.bincount(first_items, later_trips, item_count)
    prior = PRIOR_TRIP_COUNT * repeat_counts.sum() / (trip_counts.sum() + 1)
    inverse_sizes = 1 / np.bincount(trips)[trips]
    columns = {
        "repurchase_rate(item)": (repeat_counts + prior) / (trip_counts + PRIOR_TRIP_COUNT),
        "share_of_repeats(item)": (repeat_counts + 1) / (clicks.item_counts + 5),
        "share_of_buyers(item)": np.bincount(first_items, None, item_count) / len(first_items),
        "share_of_repeat_buyers(item)": np.bincount(first_items, repeats > 0, item_count)
        / (np.bincount(first_items, None, item_count) + 3),
        "share_of_basket(item)": (
            np.bincount(clicks.items, inverse_sizes, item_count) + 3 * inverse_sizes.mean()
        )
        / (clicks.item_counts + 3),
    }
    for name, codes in groups.items():
        rates = (np.bincount(codes + 1, repeat_counts) + prior) / (
            np.bincount(codes + 1, trip_counts) + PRIOR_TRIP_COUNT
        )
        columns[f"repurchase_rate({name})"] = rates[codes + 1]
    return columns


def compute_trend_features(clicks: ClickLog, period: float) -> Rows:
    """Return each item's share of the latest `clicks` and its trend, each [I], for multiples of `period`."""
    ages = (clicks.time_range[1] - clicks.times) / period
    overall_shares = clicks.item_counts / len(clicks)
    columns = {"share_of_clicks(item)": overall_shares}
    period_count = int(np.clip(np.ceil(ages.max()), 1, PROFILE_PERIOD_COUNT))
    is_recent = ages < period_count
    cells = clicks.items[is_recent].astype(np.int64) * period_count + ages[is_recent].astype(int)
    profiles = np.bincount(cells, minlength=clicks.item_count * period_count).reshape(-1, period_count)
    columns["median_share_of_clicks(item)"] = np.median(profiles, axis=1) * period_count / len(cells)
    columns["dispersion_of_clicks(item)"] = (profiles.var(axis=1) + 1) / (profiles.mean(axis=1) + 1)
    for label, length in POPULARITY_PERIODS.items():
        recent = clicks.items[ages < length]
        counts = np.bincount(recent, None, clicks.item_count)
        columns[f"share_of_clicks(item, {label})"] = counts / len(recent)
        columns[f"trend(item, {label})"] = (counts + 2) / (overall_shares * len(recent) + 2)
    return columns
