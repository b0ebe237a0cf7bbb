"""A plugin's sampler, blend method and listener take part in a run, and MLflow tracks it."""

import os

import numpy as np
import pytest

import podium
from podium.blending import fit_plugin_weights
from podium.events import Listener, RunStart, open_events
from podium.hooks import make_plugin
from podium.models import Knob
from podium.registry import discover
from podium_models.linear import Linear
from support import make_customer_task, run_quick_task


@pytest.mark.slow
def test_run_uses_the_sampler_the_blend_and_the_listeners(tmp_path, monkeypatch, caplog):
    # Local classes are pickled by value, since workers cannot import this module.
    class Tunable(Linear):
        knobs = (Knob("row_share", (0.5, 1)),)

        def portfolio(self, examples):
            return super().portfolio(examples)[:1]

    class Halving:
        def sample_settings(self, model, tried, losses, fixed):
            return {"row_share": np.float32(0.5) ** len(losses)}

    class Uniform:
        def fit_weights(self, predictions, target, loss):
            return np.full(len(predictions), 7)

    class Faulty(Listener):
        def on_trial_end(self, event):
            raise OSError("disk full")

    store = (tmp_path / "store").as_uri()
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_TRACKING_URI": store})
    os.environ.pop("MLFLOW_DISABLE_TELEMETRY", None)
    plugin = make_plugin(
        "acme",
        models={"tunable": Tunable},
        samplers={"halving": Halving},
        blends={"uniform": Uniform},
        listeners={"faulty": Faulty},
    )
    keys = {"sampler": "halving", "blend": "uniform", "listeners": ["faulty", "mlflow"]}
    result = run_quick_task(
        make_customer_task(), tmp_path / "run", plugins=[plugin], models="tunable", trials=3, **keys
    )
    assert {row.settings.get("row_share") for row in result.leaderboard} == {None, 0.5, 0.25}
    assert result.blend == "uniform" and len({row.weight for row in result.leaderboard if row.weight}) == 1
    assert sum("Listener 'faulty' of plugin acme" in message for message in caplog.messages) == 3
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"

    from mlflow import MlflowClient

    client = MlflowClient(store)
    (tracked,) = client.search_runs([client.get_experiment_by_name("podium").experiment_id])
    assert tracked.info.status == "FINISHED" and tracked.data.params["task.sampler"] == "halving"
    assert tracked.data.metrics["validation_score"] == result.validation_score
    assert len(client.get_metric_history(tracked.info.run_id, "trial_score")) == 3


def test_listener_receives_the_error_that_stops_a_run(tmp_path):
    errors = []

    class Recorder(Listener):
        on_run_error = errors.append

    registry = discover([make_plugin("acme", listeners={"recorder": Recorder})])
    start = RunStart(make_customer_task(listeners="recorder"), tmp_path, 0, 60)
    with pytest.raises(KeyboardInterrupt) as caught, open_events(start, registry):
        raise KeyboardInterrupt
    assert errors == [caught.value]


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1], [np.nan, 1]])
def test_invalid_blend_weights_name_the_plugin(weights):
    class Fixed:
        def fit_weights(self, predictions, target, loss):
            return weights

    registry = discover([make_plugin("acme", blends={"fixed": Fixed})])
    with pytest.raises(podium.InputError, match=r"Blend 'fixed' of plugin acme.*expected 2 finite"):
        fit_plugin_weights("fixed", registry, np.zeros((2, 5, 1)), np.zeros(5), np.mean)
