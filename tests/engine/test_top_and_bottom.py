import numpy as np
import pandas as pd
import pytest

from podium.engine.artifacts.top_and_bottom import build_top_and_bottom_sections


@pytest.fixture
def listings():
    """Queries of 4 rows. `demand` is constant within a query, and dominates the score."""
    query = np.repeat(np.arange(50), 4)
    features = pd.DataFrame({"demand": query * 10.0, "price": np.tile([1.0, 2, 3, 4], 50), "empty": np.nan})
    return features, (features.demand - features.price).to_numpy(), query


def test_distributions_are_compared_within_queries(listings):
    summary, chart, _ = build_top_and_bottom_sections(*listings)
    table = summary.table.set_index("feature")
    assert table.distance.to_dict() == {"price": 1, "demand": 0}
    assert table.loc["price", ["top 50%", "bottom 50%"]].tolist() == [1, 4]
    assert chart.table.to_dict("list") == {"value": [1, 4], "top": [1, 1], "bottom": [0, 1]}


def test_all_rows_are_ranked_together_without_queries(listings):
    summary, *_ = build_top_and_bottom_sections(*listings[:2], None)
    assert summary.table.set_index("feature").distance.to_dict() == {"demand": 1, "price": 0}


def test_queries_of_one_row_give_no_section(listings):
    assert build_top_and_bottom_sections(*listings[:2], np.arange(200)) == []
