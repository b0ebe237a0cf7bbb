"""Compare the optional click networks with their ablations, by cross-validated log loss.

    python bench/click_networks.py TASK_DIRECTORY [TRAINING_ONLY_COLUMN ...]

The models read only the raw numbers and category codes. Each fold stops early on half of its validation rows,
and is scored on the other half.
"""

import sys

import numpy as np
from scipy.special import expit
from sklearn.metrics import log_loss

from podium.effort import Effort
from podium.expressions import Column, Vocabulary, evaluate
from podium.features import Feature
from podium.models import Data
from podium.registry import get_installed_registry
from podium.task import load_task
from podium_ctr.domain import CtrDomain
from podium_ctr.task import CtrTask

MAX_ROWS = 9000
FOLD_COUNT = 3
LEAF_TRIALS = [("lightgbm", {}), ("fm", {}), ("deepfm", {}), ("leaf_network", {})]
TRAINING_ONLY_TRIALS = [
    ("multi_task", {"auxiliary_weight": 0.0}),
    ("multi_task", {}),
    ("privileged_student", {}),
]


def load_data(directory: str, training_only: list[str]) -> Data:
    """Return a random sample of the task in `directory`, in which `training_only` are no features."""
    task = load_task(directory)
    keys = {name: getattr(task, name) for name in task.model_fields_set}
    click_task = CtrTask(**keys | {"kind": "ctr", "training_only": training_only})
    examples = CtrDomain().load_examples(click_task, Effort())
    features = [Feature(name, Column(name)) for name in examples.named("number")]
    features += [
        Feature(name, Vocabulary(Column(name), examples.columns[name])) for name in examples.named("category")
    ]
    x = np.column_stack([evaluate(feature.source, examples.columns) for feature in features])
    rows = np.random.default_rng(0).permutation(len(examples))[:MAX_ROWS]
    return Data.from_examples(examples, features, x[rows].astype(np.float32), rows)


def main(directory: str, *training_only: str) -> None:
    """Print each trial's log loss in each fold."""
    data = load_data(directory, list(training_only))
    part_ids = np.arange(len(data.y)) % (2 * FOLD_COUNT)
    for name, settings in TRAINING_ONLY_TRIALS if training_only else LEAF_TRIALS:
        model = get_installed_registry().get("models", name)
        losses = []
        for fold in range(FOLD_COUNT):
            masks = (part_ids // 2 != fold, part_ids == 2 * fold, part_ids == 2 * fold + 1)
            train, valid, test = map(data.take, masks)
            trained = model.fit(train, valid, {**model.defaults, **settings}, Effort(seed=fold))
            losses.append(log_loss(test.y, expit(trained.predict(test)[:, 0])))
        print(f"{name} {settings}: mean {np.mean(losses):.4f}, folds {np.round(losses, 4)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
