import pickle

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import podium
from podium_workbench.estimators import PodiumClassifier, PodiumRegressor
from support import COSTLY_OPERATORS, generate_customers

pytestmark = pytest.mark.slow

FAST_PARAMETERS = {
    "n_jobs": 1,
    "keys": {"models": ["linear"], "trials": 1, "folds": 2, "exclude": COSTLY_OPERATORS},
}


@parametrize_with_checks([PodiumClassifier(**FAST_PARAMETERS), PodiumRegressor(**FAST_PARAMETERS)])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_classifier_keeps_column_types_and_pickles(tmp_path):
    train = generate_customers()
    test = generate_customers(200, seed=1)
    columns = ["age", "city", "joined"]
    model = PodiumClassifier(metric="f1", **FAST_PARAMETERS).fit(train[columns], train["bought"])
    assert pickle.loads(pickle.dumps(model)).score(test[columns], test["bought"]) > 0.85
    assert model.result_.roles == {"age": "number", "city": "category", "joined": "time"}
    model.save(tmp_path / "model")
    assert podium.load(tmp_path / "model").manifest.metric == "f1"
    with pytest.raises(ValueError, match="cannot use the metric 'rmse'"):
        model.set_params(metric="rmse").fit(train[columns], train["bought"])


def test_probabilities_follow_classes_when_the_first_class_is_positive():
    train = generate_customers(200)
    labels = (train["age"] > 48).map({True: "fraud", False: "legit"})
    model = PodiumClassifier(metric="f1", **FAST_PARAMETERS).fit(train[["age"]], labels)
    assert model.packed_.bundle.manifest.classes == ["1", "0"]
    assert model.score(train[["age"]], labels) > 0.9
    assert (model.classes_[model.predict_proba(train[["age"]]).argmax(axis=1)] == labels).mean() > 0.9
