import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, pipeline, preprocessing, svm

import podium
from podium_models.estimators import Estimator
from support import make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

FORESTS = Estimator(ensemble.RandomForestClassifier(8), ensemble.RandomForestRegressor(8))
BOOSTING = Estimator(
    ensemble.GradientBoostingClassifier(n_estimators=15), ensemble.GradientBoostingRegressor(n_estimators=15)
)
PIPELINES = Estimator(
    pipeline.make_pipeline(preprocessing.MinMaxScaler(), linear_model.LogisticRegression()),
    pipeline.make_pipeline(preprocessing.MinMaxScaler(), svm.SVR()),
)


@pytest.mark.parametrize("problem", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("model", [FORESTS, BOOSTING, PIPELINES], ids=["forests", "boosting", "pipelines"])
def test_estimator_fits_and_exports(model, problem, harness, rng):
    x = rng.normal(size=(300, 3))
    y = (
        x[:, 0]
        if problem == "regression"
        else np.digitize(x[:, 0], [0] if problem == "binary" else [-0.5, 0.5])
    )
    train, valid = harness.split_data(x, y, problem)
    trained = harness.fit(model, train, valid)
    assert np.corrcoef(trained.predict(valid)[:, -1], valid.y)[0, 1] > 0.65
    harness.check_export(trained, valid)


def test_estimator_runs_as_plugin_model(tmp_path):
    class Plugin:
        @podium.hookimpl
        def podium_models(self):
            return {"bagged": FORESTS}

    keys = {"models": ["bagged"], "settings": {"bagged": {"min_samples_leaf": 3}}}
    assert run_quick_task(make_customer_task(), tmp_path, plugins=[Plugin()], **keys).validation_score > 0.85
    assert pd.read_csv(tmp_path / "submission.csv")["bought"].between(0, 1).all()


def test_estimator_reports_unsuitable_problem(harness, rng):
    examples = harness.split_data(rng.normal(size=(8, 1)), np.arange(8) % 2, "binary")[0].examples
    assert Estimator(svm.SVR()).unsuitable(examples) == "it has no classifier"
    assert "CalibratedClassifierCV" in Estimator(svm.LinearSVC()).unsuitable(examples)
