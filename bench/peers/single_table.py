"""single_table.py PEER TASK BUDGET OUT: write a peer's submission and timings, in the peer's environment.

Each peer gets the task's categorical hints, dates as datetimes, and a log target for rmsle. This script
imports nothing from Podium, and must run on Python 3.11.
"""

import json
import os
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd

CORE_COUNT = len(os.sched_getaffinity(0))


def convert_datetimes_to_seconds(frame):
    """Return `frame` with its datetime columns as seconds since 1970, since LightGBM rejects datetimes."""
    names = frame.select_dtypes("datetime").columns
    return frame.assign(**{name: (frame[name] - pd.Timestamp(0)).dt.total_seconds() for name in names})


def fit_lightgbm(x, y, problem, metric, budget, output_directory):
    """Return the prediction function of five cross-validated LightGBM models. It ignores `budget`."""
    import lightgbm
    from sklearn.model_selection import KFold, StratifiedKFold

    is_regression = problem == "regression"
    estimator = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier
    splitter = KFold if is_regression else StratifiedKFold
    x = convert_datetimes_to_seconds(x)
    models = []
    for train, valid in splitter(5, shuffle=True, random_state=0).split(x, y):
        model = estimator(
            n_estimators=10_000, learning_rate=0.03, colsample_bytree=0.7, n_jobs=CORE_COUNT, verbose=-1
        )
        callbacks = [lightgbm.early_stopping(100, verbose=False)]
        models.append(
            model.fit(x.iloc[train], y[train], eval_set=[(x.iloc[valid], y[valid])], callbacks=callbacks)
        )

    def predict(rows):
        rows = convert_datetimes_to_seconds(rows)
        return np.mean(
            [model.predict(rows) if is_regression else model.predict_proba(rows) for model in models], 0
        )

    return predict


def fit_flaml(x, y, problem, metric, budget, output_directory):
    """Return the prediction function of FLAML, fitted for `budget` seconds."""
    from flaml import AutoML

    model = AutoML()
    metric_name = {"auc": "roc_auc", "logloss": "log_loss"}.get(metric, "rmse")
    task = "regression" if problem == "regression" else "classification"
    model.fit(x, y, task=task, metric=metric_name, time_budget=budget, n_jobs=CORE_COUNT, verbose=0)
    return model.predict if problem == "regression" else model.predict_proba


def fit_autogluon(x, y, problem, metric, budget, output_directory):
    """Return the prediction function of AutoGluon, fitted for `budget` seconds."""
    from autogluon.tabular import TabularPredictor

    metric_name = {"auc": "roc_auc", "logloss": "log_loss"}.get(metric, "root_mean_squared_error")
    model = TabularPredictor(
        "$target", problem, metric_name, path=str(output_directory / "autogluon"), verbosity=0
    )
    model.fit(x.assign(**{"$target": y}), presets="best_quality_v150", time_limit=budget, num_cpus=CORE_COUNT)
    model.persist()
    return lambda rows: (model.predict if problem == "regression" else model.predict_proba)(rows).to_numpy()


def convert_column(column):
    """Return a non-numeric `column` as UTC datetimes if it holds ISO 8601 dates, or else as a category."""
    try:
        return pd.to_datetime(column.astype(object), format="ISO8601", utc=True).dt.tz_localize(None)
    except ValueError:
        return column.astype("category")


def read_tables(task_directory, task):
    """Return the training features, the target, the test features and the test ids of `task`."""
    train, test = (
        pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)
        for path in (task_directory / task["train"], task_directory / task["test"])
    )
    features = pd.concat([train, test]).drop(columns=[task["id"], task["target"]])
    for name in features:
        if name in task.get("categorical", []):
            features[name] = features[name].astype("category")
        elif not pd.api.types.is_numeric_dtype(features[name]):
            features[name] = convert_column(features[name])
    return features[: len(train)], train[task["target"]], features[len(train) :], test[task["id"]]


def measure_seconds(predict, rows):
    """Return the wall time of one call of `predict` on `rows`."""
    start_time = time.perf_counter()
    predict(rows)
    return time.perf_counter() - start_time


def main(peer, task_directory, budget, output_directory):
    task = tomllib.loads((task_directory / "task.toml").read_text())
    x, target, test, ids = read_tables(task_directory, task)
    metric = task["metric"]
    if metric in ("rmse", "rmsle"):
        problem = "regression"
        y = (np.log1p(target) if metric == "rmsle" else target).to_numpy()
    else:
        classes, y = np.unique(target, return_inverse=True)
        problem = "binary" if len(classes) == 2 else "multiclass"
    output_directory.mkdir(parents=True, exist_ok=True)
    predict = PEERS[peer](x, y, problem, metric, budget, output_directory)
    predictions = predict(test)
    if problem == "binary":
        predictions = predictions[:, 1]
    elif metric == "rmsle":
        predictions = np.expm1(predictions).clip(0)
    columns = list(classes) if problem == "multiclass" else [task["target"]]
    pd.DataFrame(predictions, columns=columns).set_index(ids).to_csv(output_directory / "submission.csv")
    row_seconds = np.median([measure_seconds(predict, test[index : index + 1]) for index in range(9)])
    timings = {"predict_s": measure_seconds(predict, test), "row_ms": 1000 * row_seconds}
    (output_directory / "timings.json").write_text(json.dumps(timings))


PEERS = {"lightgbm": fit_lightgbm, "flaml": fit_flaml, "autogluon": fit_autogluon}

if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3]), Path(sys.argv[4]))
