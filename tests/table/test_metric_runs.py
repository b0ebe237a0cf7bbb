"""The loss and post-processing of each metric reach the submission, and `monotone` holds in the bundle."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import podium
from podium.bundle.probabilities import predict_probabilities
from podium.effort import Effort
from podium.errors import InputError
from podium.expressions import Bin, Column, sin
from podium.features import Feature, Operator, Proposal
from podium.models import Data
from podium.registry import get_installed_registry
from podium.task import load_task
from podium_serve.local import serving
from podium_table.domain import TableDomain
from podium_table.encoders import TargetMean
from podium_table.survival import concordance
from podium_workbench.submission_score import grade_submission
from support import run_quick_task, write_task

pytestmark = pytest.mark.slow


def generate_rows(seed, row_count=900):
    rng = np.random.default_rng(seed)
    x, z, noise = rng.normal(size=(3, row_count))
    lifetime = np.exp(x + 0.5 * noise)
    censoring_time = np.exp(z - 0.5)
    return pd.DataFrame(
        {
            "id": np.arange(row_count),
            "x": x,
            "z": z,
            "value": x + noise * np.exp(z / 2),
            "wave": np.sin(3 * x) - x + z + 0.1 * noise,
            "count": rng.poisson(np.exp(x - 1)),
            "grade": 3 + np.digitize(x + 1.5 * noise, [-3, -1.5, 1.5, 3]),
            "time": np.minimum(lifetime, censoring_time),
            "observed": lifetime <= censoring_time,
        }
    )


TRAIN, TEST = generate_rows(0), generate_rows(1)


def make_task(target, metric, **keys):
    columns = ["id", "x", "z"]
    train = TRAIN[[*columns, target, *filter(None, [keys.get("event")])]]
    return podium.Task(train=train, test=TEST[columns], id="id", target=target, metric=metric, **keys)


def build_examples(task):
    return TableDomain().examples(load_task(task), Effort())


def fit_and_predict(model_name, task, x):
    examples = build_examples(task)
    features = [Feature(name, Column(name)) for name in ("x", "z")]
    data = Data.from_examples(
        examples, features, TRAIN[["x", "z"]].to_numpy(np.float32), TRAIN.index.to_numpy()
    )
    model = get_installed_registry().get("models", model_name)
    settings = {**model.defaults, **model.portfolio(examples)[0].settings}
    trained = model.fit(data.take(slice(600)), data.take(slice(600, None)), settings, Effort())
    rows = np.zeros(len(x), int)
    return trained.predict(Data.from_examples(examples, features, np.asarray(x, np.float32), rows))[:, 0]


def test_kappa_cut_points_beat_most_probable_class(tmp_path):
    run_quick_task(make_task("grade", "qwk"), tmp_path)
    bundle = podium.load(tmp_path)
    probabilities = bundle.predict_probabilities(TEST).set_index("id")
    assert list(probabilities) == ["3", "4", "5", "6", "7"] and np.allclose(probabilities.sum(axis=1), 1)
    tuned, most_probable = (
        metrics.cohen_kappa_score(TEST["grade"], labels, weights="quadratic")
        for labels in (bundle.predict(TEST)["grade"], probabilities.idxmax(axis=1).astype(int))
    )
    assert tuned > most_probable + 0.1


def test_map_over_labels_submits_most_probable_labels(tmp_path):
    task = make_task("grade", "map@3")
    result = run_quick_task(task, tmp_path)
    probabilities = podium.load(tmp_path).predict_probabilities(TEST).set_index("id")
    expected = [" ".join(row.nlargest(3).index) for _, row in probabilities.iterrows()]
    assert pd.read_csv(tmp_path / "submission.csv")["grade"].tolist() == expected
    with serving(tmp_path) as server, server.client() as client:
        assert client.predict(TEST)["grade"].tolist() == expected
        pd.testing.assert_frame_equal(predict_probabilities(client, TEST).set_index("id"), probabilities)
    TEST.to_csv(tmp_path / "answers.csv", index=False)
    _, score = grade_submission(task, tmp_path / "submission.csv", tmp_path / "answers.csv")
    assert score == pytest.approx(result.validation_score, abs=0.08)


def test_task_file_names_pinball_function(tmp_path):
    directory = write_task(make_task("value", "rmse"), tmp_path / "task")
    path = directory / "task.toml"
    path.write_text(path.read_text().replace('"rmse"', '"scoring:upper"'))
    with pytest.raises(InputError, match=r"'scoring:upper' cannot be imported.*scoring\.py"):
        load_task(directory)
    (directory / "scoring.py").write_text(
        "import numpy as np\ndef upper(y, p):\n    return np.maximum(0.9 * (y - p), 0.1 * (p - y)).mean()\n"
    )
    result = run_quick_task(load_task(directory), tmp_path / "run")
    prediction = podium.load(tmp_path / "run").predict(TEST)["value"]
    assert result.metric == "upper" and (TEST["value"] < prediction).mean() == pytest.approx(0.9, abs=0.03)


def test_postprocess_function_is_fitted_and_exported(tmp_path):
    def match_variance(prediction, truth, out_of_fold):
        return prediction * float(truth.std() / out_of_fold.std())

    run_quick_task(
        make_task("value", podium.Metric(metrics.mean_squared_error, postprocess=match_variance)), tmp_path
    )
    assert podium.load(tmp_path).predict(TEST)["value"].std() == pytest.approx(TEST["value"].std(), rel=0.15)


def test_concordance_is_not_misled_by_censoring(tmp_path):
    result = run_quick_task(make_task("time", "concordance", event="observed"), tmp_path)
    prediction = podium.load(tmp_path).predict(TEST)["time"].to_numpy()
    times, event = TEST["time"].to_numpy(), TEST["observed"].to_numpy()
    optimum = concordance(times, TEST["x"].to_numpy(), event)
    assert concordance(times, prediction, event) > optimum - 0.04
    assert result.validation_score == pytest.approx(optimum, abs=0.08)


@pytest.mark.parametrize("model", ["lightgbm", "xgboost", "catboost", "mlp"])
def test_model_trains_on_quantile_of_metric(model):
    prediction = fit_and_predict(model, make_task("value", "pinball@0.9"), TEST[["x", "z"]])
    assert (TEST["value"] < prediction).mean() == pytest.approx(0.9, abs=0.07)


@pytest.mark.parametrize(
    ("model", "metric", "power"),
    [("lightgbm", "tweedie@1.3", 1.3), ("xgboost", "poisson", 1), ("catboost", "tweedie", 1.5)],
)
def test_booster_trains_on_deviance_of_metric(tmp_path, model, metric, power):
    run_quick_task(make_task("count", metric), tmp_path, models=[model], folds=2)
    prediction = podium.load(tmp_path).predict(TEST)["count"]
    actual, optimum = (
        metrics.mean_tweedie_deviance(TEST["count"], means, power=power)
        for means in (prediction, np.exp(TEST["x"] - 1))
    )
    # The squared error gives negative means, which end at the lower bound of the post-processing.
    assert actual < 1.25 * optimum and prediction.min() > 0.005


def build_grid():
    """Return 20 runs of 60 rows, in each of which only `x` changes and ascends."""
    return pd.DataFrame(
        {"x": np.tile(np.linspace(-3, 3, 60), 20), "z": np.repeat(np.linspace(-2, 2, 20), 60)}
    )


@pytest.mark.parametrize("metric", ["rmse", "mae"])
@pytest.mark.parametrize("model", ["lightgbm", "xgboost", "catboost"])
def test_booster_keeps_monotone_constraint(model, metric):
    prediction = fit_and_predict(model, make_task("wave", metric, monotone={"x": -1}), build_grid())
    steps = np.diff(prediction.reshape(20, 60))
    assert steps.max() < 1e-6 and steps.sum(axis=1).max() < -1


def test_bundle_keeps_monotone_constraint(tmp_path):
    class DerivedFeatures(Operator):
        def propose(self, known, trying):
            x = Column("x")
            return Proposal(
                [Feature("wave", sin(3 * x)), Feature("mean", TargetMean(Bin(x, np.arange(-2, 2, 0.3))))]
            )

    class DerivedFeaturesPlugin:
        @podium.hookimpl
        def podium_operators(self):
            return {"derived": DerivedFeatures}

    task = make_task("wave", "rmse", monotone={"x": -1}, models=["lightgbm", "linear"])
    result = run_quick_task(task, tmp_path, plugins=[DerivedFeaturesPlugin()], trials=2)
    steps = np.diff(podium.load(tmp_path).predict(build_grid())["wave"].to_numpy().reshape(20, 60))
    assert steps.max() < 1e-9 and steps.min() < -0.1
    assert [row.status for row in result.leaderboard if row.model == "linear"] == ["not applicable"]


@pytest.mark.parametrize(
    ("target", "metric", "keys", "message"),
    [
        ("grade", "logloss", {"monotone": {"x": 1}}, "multiclass"),
        ("value", "rmse", {"monotone": {"id": 1}}, "column 'id'"),
        ("value", "rmse", {"monotone": {"y": 1}}, "'y'"),
        ("value", "poisson", {}, "poisson needs targets of 0 or more"),
        ("value", "wmae", {}, "`weight` is not set"),
        ("time", "rmse", {"event": "observed"}, "does not read it"),
        ("time", "concordance", {"event": "grade"}, "column 'grade' holds"),
    ],
)
def test_inconsistent_task_is_rejected(target, metric, keys, message):
    with pytest.raises(InputError, match=message):
        build_examples(make_task(target, metric, **keys))
