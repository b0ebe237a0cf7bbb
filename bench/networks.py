"""networks.py SETTINGS.json TASK...: compare models' settings on the first fold of each task's training data.

SETTINGS.json maps a label to settings, whose key "model" names the model. Each error is the validation log
loss or RMSE, printed as a ratio to that of the first label. The networks train on a GPU if there is one.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from podium.effort import Effort
from podium.features import encode_features
from podium.models import Data
from podium.registry import get_installed_registry
from podium.testing.fixture import TaskFixture
from podium_models.losses import compute_validation_loss

MAX_TRAINING_ROWS = 6000


def load_first_fold(task_directory: Path) -> tuple[Data, Data]:
    """Return a sample of the first fold's training data, and its validation data."""
    fixture = TaskFixture(task_directory, get_installed_registry())
    features, examples = fixture.base_features.features, fixture.base_features.examples
    fold = fixture.split.folds[0]
    rows = fold.train[np.sort(np.random.default_rng(0).permutation(len(fold.train))[:MAX_TRAINING_ROWS])]
    _, train_x, valid_x = encode_features(features, examples, rows, fold.valid)
    return (
        Data.from_examples(examples, features, train_x, rows),
        Data.from_examples(examples, features, valid_x, fold.valid),
    )


def measure_settings(settings: dict[str, object], train: Data, valid: Data) -> dict[str, float]:
    """Train the model that `settings` names, and return its validation error and CPU seconds."""
    model = get_installed_registry().get("models", str(settings["model"]))
    start = time.process_time()
    trained = model.fit(train, valid, {**model.defaults, **settings}, Effort())
    loss = compute_validation_loss(valid, trained.predict(valid))
    error = loss**0.5 if train.examples.problem == "regression" else loss
    return {"error": error, "seconds": time.process_time() - start}


def main() -> None:
    """Print one row for each label."""
    settings_by_label = json.loads(Path(sys.argv[1]).read_text())
    folds = {Path(task).name: load_first_fold(Path(task)) for task in sys.argv[2:]}
    results = pd.DataFrame(
        {"label": label, "task": task, **measure_settings(settings, *fold)}
        for label, settings in settings_by_label.items()
        for task, fold in folds.items()
    )
    errors = results.pivot_table("error", "label", "task", sort=False)
    ratios = errors / errors.iloc[0]
    seconds = results.groupby("label")["seconds"].sum()
    print(ratios.assign(mean=np.exp(np.log(ratios).mean(axis=1)), seconds=seconds).round(3).to_string())


if __name__ == "__main__":
    main()
