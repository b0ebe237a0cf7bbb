"""Time of a fold's out-of-fold predictions in each tree library, and in the compiled kernels.

    python bench/speed/fold_predictions.py

The kernels' time includes arranging the trees for them. Converting the library's model is listed apart, since
the export needs it in any case. Everything runs on one thread and is timed in CPU seconds.
"""

import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import catboost
import numpy as np
import xgboost
from sklearn.ensemble import ExtraTreesRegressor
from trees import generate_data, get_processor_name, train_booster

from podium.compiled.loading import compile_kernels
from podium.models import Trained
from podium_models.links import OutputLink
from podium_models.preprocessing.scaling import TargetScale
from podium_models.trees.catboost import TrainedCatBoost
from podium_models.trees.forests import TrainedForest
from podium_models.trees.lightgbm_booster import TrainedLightGBM
from podium_models.trees.xgboost import TrainedXGBoost

TRAIN_ROWS, TREE_COUNT = 4000, 200
ROW_COUNTS = (250, 500, 1000, 2000, 8000, 32_000)


def train_models() -> Iterator[tuple[str, Trained, Callable[[np.ndarray], object]]]:
    """Yield each model's name, the trained model, and the library's own prediction."""
    x, y = generate_data(TRAIN_ROWS, seed=0)
    booster = train_booster(31, 1, TREE_COUNT)
    yield "lightgbm", TrainedLightGBM(booster, TREE_COUNT), partial(booster.predict, num_threads=1)
    parameters = {"nthread": 1, "max_depth": 6, "colsample_bytree": 0.3, "max_bin": 64, "eta": 0.05}
    booster = xgboost.train(parameters, xgboost.DMatrix(x, y), TREE_COUNT)
    yield "xgboost", TrainedXGBoost(booster, "regression", "reg:squarederror", 0, 1), booster.inplace_predict
    parameters = {"iterations": TREE_COUNT, "rsm": 0.3, "thread_count": 1, "allow_writing_files": False}
    booster = catboost.CatBoost(parameters).fit(x, y, silent=True)
    trained = TrainedCatBoost(booster, TargetScale(np.zeros(1), 1.0), OutputLink(), TREE_COUNT)
    yield "catboost", trained, lambda x: trained.predict(SimpleNamespace(x=x))
    classes = np.eye(5)[y.argsort().argsort() * 5 // len(y)]
    for name, targets in (("extra_trees", y), ("extra_trees, 5 classes", classes)):
        forest = ExtraTreesRegressor(32, max_features=0.4, min_samples_leaf=2).fit(x, targets)
        trees = [estimator.tree_ for estimator in forest.estimators_]
        yield name, TrainedForest(trees), lambda x, trees=trees: sum(tree.predict(x) for tree in trees)


def measure_milliseconds(function: Callable[[], object], repeat_count: int = 2) -> float:
    return 1e3 * min(timeit.repeat(function, timer=time.process_time, number=1, repeat=repeat_count))


def main() -> None:
    compile_kernels()
    print(f"{get_processor_name()}\nMilliseconds in the library / in the kernels, for {ROW_COUNTS} rows")
    x = generate_data(max(ROW_COUNTS), seed=1)[0].astype(np.float32)
    for name, trained, predict_with_library in train_models():
        conversion = measure_milliseconds(trained.export, repeat_count=1)
        scorer = trained.export()
        predict_with_kernels = getattr(
            trained, "_predict_with_kernels", getattr(scorer, "raw", scorer).sum_leaves
        )
        cells = [
            " / ".join(
                f"{measure_milliseconds(partial(function, x[:row_count])):.1f}"
                for function in (predict_with_library, predict_with_kernels)
            )
            for row_count in ROW_COUNTS
        ]
        print(
            f"{name:<24}{''.join(f'{cell:>16}' for cell in cells)}   conversion {conversion:.0f}", flush=True
        )


if __name__ == "__main__":
    main()
