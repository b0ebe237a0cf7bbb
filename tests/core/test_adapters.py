"""pandas functions, scikit-learn transformers and Python models, from proposal to submission and bundle."""

import os
import zipfile
from io import BytesIO

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler, TargetEncoder

import podium
from podium.adapters import FunctionOperator, PythonModel, TransformerOperator
from podium.adapters.estimator_state import load_estimator, save_estimator
from podium.expressions import Column
from podium.features import Feature, Operator, Proposal, encode_features
from podium.hooks import make_plugin
from podium.registry import discover
from podium.steps import Step
from podium.testing.fixture import TaskFixture
from podium_serve.client import Client
from podium_serve.local import serving
from support import generate_customers, make_customer_task, run_cli, run_quick_task, write_task

PLUGIN_SOURCE = """
import numpy as np
import podium
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import TargetEncoder
from podium.adapters import FunctionOperator, PythonModel, TransformerOperator

class Logistic(PythonModel):
    def fit_state(self, train, valid, settings, effort):
        mean, scale = np.nanmean(train.x, axis=0), np.nanstd(train.x, axis=0) + 1e-9
        model = LogisticRegression().fit(np.nan_to_num((train.x - mean) / scale), train.y)
        return {"mean": mean, "weights": model.coef_[0].astype(float) / scale}

    def predict(self, state, x):
        return 1 / (1 + np.exp(-np.nan_to_num(x - state["mean"]) @ state["weights"]))

    def save_state(self, state):
        return state

@podium.hookimpl
def podium_operators():
    return {
        "decades": FunctionOperator(lambda frame: frame["age"] / 10, "age"),
        "encoded": TransformerOperator(TargetEncoder(), "city"),
    }

@podium.hookimpl
def podium_models():
    return {"logistic": Logistic}
"""


def build_features(operator, **columns):
    """Return the fixture of a task whose only operator is `operator`, with its features built."""
    task = make_customer_task(operators="mine", models="linear", folds=3)
    task = task.with_keys(train=task.train.assign(**columns), test=None)
    fixture = TaskFixture(task, discover([make_plugin("acme", operators={"mine": operator})]))
    known = fixture.base_features
    train, valid = fixture.train_rows, fixture.held_out_rows
    return known, train, encode_features(known.features, known.examples, train, valid)[1]


def make_operator(build_proposal):
    class Mine(Operator):
        def propose(self, known, trying):
            return build_proposal(known.examples)

    return Mine


def test_function_receives_typed_columns_and_may_reorder_rows():
    def derive(frame):
        derived = frame.assign(
            year=frame["joined"].dt.year, digit=frame["city"].str[-1], age=frame["age"].fillna(-1)
        )
        return derived.sort_values("year")

    known, rows, matrix = build_features(FunctionOperator(derive, ["age", "city", "joined"]))
    customers = generate_customers().iloc[rows]
    assert [feature.name for feature in known.features] == ["mine.age", "mine.year", "mine.digit"]
    np.testing.assert_array_equal(matrix[:, 0], customers["age"].fillna(-1))
    np.testing.assert_array_equal(matrix[:, 1], customers["joined"].dt.year)
    np.testing.assert_array_equal(matrix[:, 2], customers["city"].str[-1].astype(int))


@pytest.mark.parametrize(
    "function",
    [
        lambda frame: frame["age"].rank(),
        lambda frame: frame.groupby("city")["age"].transform("mean"),
        lambda frame: frame["age"].shift(),
        lambda frame: frame["age"].fillna(frame["age"].median()),
        lambda frame: pd.get_dummies(frame["city"]),
    ],
)
def test_function_that_depends_on_the_batch_is_refused(function):
    with pytest.raises(podium.InputError, match=r"'mine' of plugin acme.*other rows of its batch"):
        build_features(FunctionOperator(function, ["age", "city"]))


def test_transformer_that_depends_on_the_batch_is_refused():
    with pytest.raises(podium.InputError, match="other rows of its batch"):
        build_features(TransformerOperator(FunctionTransformer(pd.DataFrame.rank)))


def test_supervised_transformer_does_not_leak_a_training_rows_target():
    # Two rows share each key, so an in-sample target mean correlates at 0.7 or more.
    operator = TransformerOperator(make_pipeline(TargetEncoder(smooth=0.0), StandardScaler()), "key")
    known, rows, matrix = build_features(operator, key=[f"key {index // 2}" for index in range(600)])
    assert matrix.std() > 0.1
    assert abs(np.corrcoef(matrix[:, 0], known.examples.target[rows])[0, 1]) < 0.25


def test_transformer_is_fitted_on_the_training_rows_of_the_fold():
    matrix = build_features(TransformerOperator(StandardScaler(), "noise"))[2]
    assert abs(matrix.mean()) < 1e-6


def test_fitted_pipeline_is_restored_from_plain_arrays():
    prototype = make_column_transformer(
        (make_pipeline(SimpleImputer(), FunctionTransformer(np.abs), PCA(1)), ["age", "noise"]),
        (OneHotEncoder(), ["tier"]),
        (make_pipeline(TfidfVectorizer(), TruncatedSVD(2)), "city"),
    )
    customers = generate_customers(100)
    fitted = clone(prototype).fit(customers)
    arrays = save_estimator(fitted, prototype)
    assert all(array.dtype != object for array in arrays.values())
    restored = load_estimator(arrays, prototype)
    np.testing.assert_array_equal(restored.transform(customers), fitted.transform(customers))


class UnregisteredStep(Step):
    name = "unregistered"
    reads = frozenset(["age"])
    prepare = save = load = None


class FailingLearner:
    def fit(self, examples, rows, evaluate):
        return 1 / 0


@pytest.mark.parametrize(
    ("build_proposal", "expected"),
    [
        (
            lambda examples: Proposal([Feature("f", examples.columns["age"])]),
            "'f'.*ndarray.*FunctionOperator",
        ),
        (lambda examples: Proposal([Feature("f", np.log)]), "'f'.*ufunc.*FunctionOperator"),
        (lambda examples: Proposal([Feature("f", Column("agee") + 1)]), "'f'.*'agee'.*Did you mean 'age'"),
        (lambda examples: Proposal([Feature("f", Column("city"))]), "'f'.*Vocabulary"),
        (lambda examples: Proposal([Feature("f", FailingLearner())]), "'f'.*ZeroDivisionError"),
        (lambda examples: Proposal([], {"c": examples.columns["age"]}), r"\['c'\] with no step"),
        (lambda examples: Proposal([], steps=[UnregisteredStep()]), "'unregistered'.*podium_steps"),
        (lambda examples: [Feature("f", Column("age"))], "expected Proposal"),
    ],
)
def test_invalid_proposal_names_the_plugin_the_operator_and_the_cause(build_proposal, expected):
    with pytest.raises(podium.InputError, match=f"Operator 'mine' of plugin acme.*{expected}"):
        build_features(make_operator(build_proposal))


@pytest.mark.slow
def test_code_that_is_not_installed_gives_a_submission_only(tmp_path, caplog):
    class LeastSquares(PythonModel):
        def fit_state(self, train, valid, settings, effort):
            return np.linalg.lstsq(np.c_[np.nan_to_num(train.x), np.ones(len(train.x))], train.y)[0]

        def predict(self, state, x):
            return np.nan_to_num(x) @ state[:-1] + state[-1]

    def make_frame(seed):
        # The all-distinct `ticket` holds one term of the target.
        first, second = np.random.default_rng(seed).integers(100, size=(2, 200))
        tickets = [f"T{value}/{seed}x{index}" for index, value in enumerate(first)]
        return pd.DataFrame({"ticket": tickets, "size": second, "y": first + 2.0 * second})

    operators = {
        "number": FunctionOperator(
            lambda frame: frame["ticket"].str.extract(r"T(\d+)").astype(float), "ticket"
        ),
        "scaled": TransformerOperator(StandardScaler()),
    }
    plugin = make_plugin("acme", operators=operators, models={"least_squares": LeastSquares})
    task = podium.Task(train=make_frame(0), test=make_frame(1).drop(columns="y"), target="y", metric="rmse")
    result = run_quick_task(
        task, tmp_path, plugins=[plugin], operators=list(operators), models="least_squares"
    )
    assert result.roles["ticket"] == "id"
    np.testing.assert_allclose(pd.read_csv(tmp_path / "submission.csv")["y"], make_frame(1)["y"], atol=1e-2)
    assert not (tmp_path / "model").exists()
    notices = [warning for warning in result.warnings if "submission only" in warning]
    assert len(notices) == 3 and caplog.messages[:3] == notices


@pytest.mark.slow
def test_installed_code_is_served_and_its_absence_names_the_package(tmp_path):
    (info := tmp_path / "site" / "acme_ideas-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-ideas\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[podium]\nacme = acme_ideas\n")
    (info.parent / "acme_ideas.py").write_text(PLUGIN_SOURCE)
    paths = [str(info.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    task = make_customer_task(operators=["decades", "encoded"], models="logistic", trials=1, folds=2)
    run = tmp_path / "run"
    options = ["--budget", 300, "--cores", 1, "--out", run]
    process = run_cli("run", write_task(task, tmp_path / "task"), *options, env=env)
    assert process.returncode == 0, process.stderr
    assert podium.Result.read(run).validation_score > 0.9

    expected = pd.read_csv(run / "submission.csv")["bought"]
    with serving(run, env=env) as server, Client(server.address, "run") as client:
        np.testing.assert_allclose(client.predict(task.test)["bought"], expected, rtol=1e-6)
        np.testing.assert_allclose(client.predict(task.test[7:8])["bought"], expected[7], rtol=1e-6)

    attributes = [a for node in onnx.load(run / "model/model.onnx").graph.node for a in node.attribute]
    states = [zipfile.ZipFile(BytesIO(a.s)).namelist() for a in attributes if a.name == "state"]
    assert len(states) == 4 and all(name.endswith(".npy") for names in states for name in names)
    with pytest.raises(podium.InputError, match=r"^The bundle needs .* Install the package acme-ideas"):
        podium.load(run)
