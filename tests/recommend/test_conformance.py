import pytest

import podium_recommend
from podium.testing import conformance
from recommend.click_logs import build_task, generate_walks


@pytest.mark.slow
def test_rankers_and_validator_pass_conformance_checks():
    keys = {"allow_seen": True, "settings": {"din_ranker": {}}, "candidates": 15, "time_per": "user"}
    task = build_task(*generate_walks(users=150, items=80), **keys)
    checks = conformance(podium_recommend, task)
    assert {check.part for check in checks} >= {"listwise", "lambdarank", "item_pairs", "last_clicks"}
    for check in checks:
        check()
