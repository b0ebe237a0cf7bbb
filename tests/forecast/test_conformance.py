"""The plugin's registered components."""

from typing import get_args

import pytest

import podium_forecast
from podium.registry import get_installed_registry
from podium.testing import conformance
from podium_forecast.task import Family


@pytest.mark.slow
def test_registered_components_pass_the_conformance_checks(stations):
    keys = {"features": list(get_args(Family)), "settings": {"long_context": {"steps": 60}}}
    checks = conformance(podium_forecast, stations.build_task(max_examples=2000, **keys))
    assert {check.part for check in checks} == {
        "forecast",
        *("seasonal_naive", "seasonal_median", "autoregression", "global_lightgbm", "global_xgboost"),
        *("gated", "seq2seq", "long_context", "sliding", "following_days", "day_folds", "combined_days"),
        *("ets", "theta", "pretrained"),
        *("mase", "rmsse", "wql"),
    }
    for check in checks:
        # "pretrained" needs a downloaded checkpoint. test_members.py checks its export and its batches.
        if check.part != "pretrained":
            check()


def test_both_boosters_are_default_models():
    models = get_installed_registry().all("models", "forecast")
    assert models["global_lightgbm"].default and models["global_xgboost"].default
