"""The compiled graphs and walks, checked against dense arithmetic."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from podium_recommend import graphs
from podium_recommend.data import holdout, item_content
from podium_recommend.data.click_log import ClickLog
from podium_recommend.retrieval.features import compute_user_item_features
from podium_recommend.retrieval.index import GraphWalker, ItemIndex
from podium_recommend.retrieval.rank_fusion import (
    Candidates,
    PopularityAdjustment,
    RetrievalPlan,
    compute_quotas,
)
from podium_recommend.sources import Route
from podium_recommend.sparse.csr import CsrMatrix, multiply_at_candidates, multiply_top_k

seeds = st.integers(0, 10_000)


def to_csr(matrix):
    return CsrMatrix.from_scipy(sparse.csr_array(matrix))


def to_dense(matrix, width):
    return matrix.to_scipy(width).toarray()


def generate_counts(rng, *shape):
    """Return sparse small integers, so that sums are exact and ties are frequent."""
    return rng.integers(4, size=shape) * (rng.random(shape) < 0.3)


def generate_clicks(seed, count=150, shape=(12, 25)):
    rng = np.random.default_rng(seed)
    users, items = (rng.integers(size, size=count) for size in shape)
    return ClickLog.from_arrays(users, items, rng.integers(60, size=count).astype(float), shape, 2.0)


@pytest.mark.slow
@given(seeds, st.integers(1, 45))
def test_multiply_top_k_keeps_largest_products_in_order(seed, max_count):
    rng = np.random.default_rng(seed)
    rows = generate_counts(rng, 6, 20)
    graph = generate_counts(rng, 20, 40)
    excluded = generate_counts(rng, 6, 40)
    scale = rng.choice([0.5, 1], 40).astype(np.float32)
    expected = (rows @ graph) * scale * (excluded == 0)
    items, values = multiply_top_k(
        to_csr(rows), to_csr(graph), 40, max_count, excluded=to_csr(excluded), scale=scale
    ).to_padded(45)
    best = np.pad(-np.sort(-expected, axis=1), [(0, 0), (0, 5)]) * (np.arange(45) < max_count)
    np.testing.assert_array_equal(values, best)
    np.testing.assert_array_equal(np.take_along_axis(expected, items, 1)[items >= 0], values[items >= 0])
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in items)


@pytest.mark.slow
@given(seeds)
def test_multiply_at_candidates_equals_dense_product(seed):
    rng = np.random.default_rng(seed)
    rows = generate_counts(rng, 6, 20)
    left = generate_counts(rng, 20, 20) - 1
    right = generate_counts(rng, 20, 20)
    candidates = rng.integers(-1, 20, (6, 9)).astype(np.int32)
    for others, product_matrix in (((), rows @ left), ((to_csr(right),), rows @ left @ right.T)):
        actual = multiply_at_candidates(to_csr(rows), to_csr(left), 20, candidates, *others)
        np.testing.assert_array_equal(
            actual, np.take_along_axis(product_matrix, candidates, 1) * (candidates >= 0)
        )


@pytest.mark.slow
@given(seeds)
def test_co_click_edges_weight_distance_time_and_history_length(seed):
    clicks = generate_clicks(seed)
    weights = {1: 1.0, 2: 0.5, 3: 0.25, -1: 0.75}
    expected = np.zeros((25, 25))
    for index, user in enumerate(clicks.users):
        for distance, weight in weights.items():
            if 0 <= (other := index + distance) < len(clicks) and clicks.users[other] == user:
                closeness = 0.2 + 0.8 / (1 + abs(clicks.times[other] - clicks.times[index]) / 6)
                length = np.log(1 + np.sum(clicks.users == user))
                expected[clicks.items[index], clicks.items[other]] += weight * closeness / length
    np.fill_diagonal(expected, 0)
    expected /= np.outer((clicks.item_counts + 1) ** 0.5, (clicks.item_counts + 1) ** 0.2)
    graph = graphs.CoClicks([1, 0.5, 0.25], [0.75], paces=3, length=1)(clicks)
    np.testing.assert_allclose(to_dense(graph, 25), expected, rtol=1e-5)


def test_ease_weights_equal_ridge_regression():
    clicks = generate_clicks(0)
    interactions = np.zeros(clicks.shape)
    interactions[clicks.users, clicks.items] = 1
    others = interactions[:, 1:]
    ridge = np.linalg.solve(
        others.T @ others + graphs.EASE_PENALTY * np.eye(24), others.T @ interactions[:, 0]
    )
    np.testing.assert_allclose(
        to_dense(graphs.build_ease_graph(clicks), 25)[1:, 0], np.maximum(ridge, 0), atol=1e-6
    )


def test_walk_sums_paths_through_unseen_items():
    clicks = generate_clicks(1)
    rng = np.random.default_rng(0)
    first = generate_counts(rng, 25, 25)
    second = generate_counts(rng, 25, 25)
    history = clicks.get_history(np.arange(12), np.full(12, 20.0))
    walker = GraphWalker(ItemIndex(clicks, {"click": to_csr(first), "content": to_csr(second)}, {}), history)
    unseen = to_dense(history.seen, 25) == 0
    expected = (to_dense(history.build_view("all"), 25) @ first * unseen) @ second * unseen
    actual = walker.retrieve_top_k(Route("walk", ("click", "content"), "all", True), 25, allows_repeats=False)
    np.testing.assert_allclose(to_dense(actual, 25), expected, rtol=1e-5)


def test_history_includes_only_strictly_earlier_clicks():
    clicks = ClickLog.from_arrays(np.zeros(4, int), np.arange(4), np.array([3.0, 1, 1, 2]), (1, 4), 1.0)
    history = clicks.get_history(np.array([0, 0, -1]), np.array([2, np.nan, 9]))
    assert history.take_latest(history.items, 4, -1).tolist() == [[2, 1, -1, -1], [0, 3, 2, 1], [-1] * 4]


@pytest.mark.parametrize("split", [holdout.split_by_last_clicks, holdout.split_by_time])
def test_holdout_rounds_hide_query_and_later_user_clicks(split):
    clicks = generate_clicks(2, count=600)
    actual = list(split(clicks, 40, np.random.default_rng(0)))
    assert len(actual) > 1
    for holdout_round in actual:
        for index in holdout_round.query_indices:
            assert holdout_round.hidden_mask[index : clicks.user_offsets[clicks.users[index] + 1]].all()
        kept = clicks.select_clicks(~holdout_round.hidden_mask)
        fresh = ClickLog.from_arrays(kept.users, kept.items, kept.times, kept.shape, 2.0)
        np.testing.assert_array_equal(kept.by_item, fresh.by_item)
        if split is holdout.split_by_time:
            assert kept.times.max() < clicks.times[holdout_round.query_indices].min()


def test_quotas_increase_with_recall_and_unique_hits():
    answers = np.arange(1000)
    actual = {"wide": answers < 600, "within": answers < 300, "apart": answers >= 700, "blind": answers < 0}
    quotas = compute_quotas(actual, 100)
    assert quotas["wide"] == 100 > quotas["apart"] > quotas["within"] > quotas["blind"]


@pytest.mark.parametrize("exact_items", [10_000, 100])
def test_vector_neighbors_match_exact_search(monkeypatch, exact_items):
    monkeypatch.setattr(item_content, "MAX_EXACT_ITEMS", exact_items)
    monkeypatch.setattr(item_content, "ITEMS_PER_CLUSTER", 150)
    rng = np.random.default_rng(0)
    units = np.repeat(rng.normal(size=(30, 16)), 20, axis=0) + rng.normal(0, 0.1, (600, 16))
    units = (units / np.linalg.norm(units, axis=1, keepdims=True)).astype(np.float32)
    nearest = (units @ units.T - np.eye(600)).argmax(axis=1)
    assert np.mean(to_dense(item_content.find_nearest_neighbors(units), 600).argmax(axis=1) == nearest) > 0.97


def test_timing_features_count_candidate_clicks_around_query():
    clicks = generate_clicks(3)
    items = np.tile(np.arange(25, dtype=np.int32), (2, 1))
    walker = GraphWalker(
        ItemIndex(clicks, {}, {}), clicks.get_history(np.array([0, 1]), np.array([10.5, 40.5]))
    )
    plan = RetrievalPlan([], {}, 25, 5, False, PopularityAdjustment())
    candidates = Candidates(items, 0 * items, items < 0)
    columns = compute_user_item_features(walker, plan, candidates)
    span = np.ptp(clicks.times)
    for row, (now, item) in enumerate(product([10.5, 40.5], range(25))):
        gaps = clicks.times[clicks.items == item] - now
        assert columns["clicks_before(item, 20%)"][row] == np.sum((-0.2 * span <= gaps) & (gaps < 0))
        assert columns["clicks_after(item, 6%)"][row] == np.sum((gaps >= 0) & (gaps < 0.06 * span))
        assert columns["since_click(item)"][row] == min(-gaps[gaps < 0], default=span)
        assert columns["until_click(item)"][row] == min(gaps[gaps > 0], default=span)
