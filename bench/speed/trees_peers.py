"""The peers' side of trees.py, which runs this in each peer's own interpreter. Prints seconds per row."""

import sys
import time
import timeit
from pathlib import Path

import lightgbm
import numpy as np

REPEATS = 5


def measure_seconds(function) -> float:
    return min(timeit.repeat(function, timer=time.process_time, number=1, repeat=REPEATS))


def load_onedal(booster: lightgbm.Booster, x: np.ndarray, directory: Path):
    import daal4py

    daal4py.daalinit(1)
    model = daal4py.mb.convert_model(booster)
    predict = model.predict_proba if booster.num_model_per_iteration() > 1 else model.predict
    return lambda: predict(x)


def load_tl2cgen(booster: lightgbm.Booster, x: np.ndarray, directory: Path):
    import tl2cgen
    import treelite

    library = directory / "model.so"
    model = treelite.frontend.from_lightgbm(booster)
    tl2cgen.export_lib(model, "gcc", library, params={"quantize": 1, "parallel_comp": 8}, nthread=1)
    predictor, matrix = tl2cgen.Predictor(library, nthread=1), tl2cgen.DMatrix(x)
    return lambda: predictor.predict(matrix)


def load_ydf(booster: lightgbm.Booster, x: np.ndarray, directory: Path):
    """Copy the trees into a YDF model. Its fast engines replace a missing value by the feature's mean."""
    import ydf

    ydf.verbose(0)
    width, columns = (
        booster.num_model_per_iteration(),
        {f"f{i:03}": c.astype(np.float32) for i, c in enumerate(x.T)},
    )
    task = ydf.Task.CLASSIFICATION if width > 1 else ydf.Task.REGRESSION
    learner = ydf.GradientBoostedTreesLearner(
        "y", task=task, num_trees=1, validation_ratio=0.0, num_threads=1
    )
    model = learner.train(columns | {"y": np.arange(len(x)) % width})
    specs = {
        column.name: (index, column.numerical.mean) for index, column in enumerate(model.data_spec().columns)
    }

    def convert_node(node: dict):
        if "leaf_value" in node:
            return ydf.tree.Leaf(ydf.tree.RegressionValue(value=node["leaf_value"], num_examples=1.0))
        (attribute, mean), threshold = specs[f"f{node['split_feature']:03}"], min(node["threshold"], 1e30)
        condition = ydf.tree.NumericalHigherThanCondition(mean >= threshold, 0.0, attribute, threshold)
        left, right = convert_node(node["left_child"]), convert_node(node["right_child"])
        return ydf.tree.NonLeaf(condition=condition, pos_child=right, neg_child=left)

    for _ in range(model.num_trees()):
        model.remove_tree(0)
    for tree in booster.dump_model()["tree_info"]:
        model.add_tree(ydf.tree.Tree(convert_node(tree["tree_structure"])))
    model.set_initial_predictions([0.0] * width)
    return lambda: model.predict(columns, num_threads=1)


def main() -> None:
    peer, directory = sys.argv[1], Path(sys.argv[2])
    booster, x = lightgbm.Booster(model_file=directory / "model.txt"), np.load(directory / "x.npy")
    predict = {"onedal": load_onedal, "tl2cgen": load_tl2cgen, "ydf": load_ydf}[peer](booster, x, directory)
    # Peers that round thresholds to float32 or impute missing values differ on some rows.
    is_complete = ~np.isnan(x).any(axis=1)
    expected = booster.predict(x[is_complete], num_threads=1).ravel()
    assert np.isclose(np.ravel(predict()[is_complete]), expected, atol=1e-4).mean() > 0.9
    print(measure_seconds(predict) / len(x))


if __name__ == "__main__":
    main()
