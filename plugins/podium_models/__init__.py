"""The models of the base install: boosted trees, forests, k-NN, kernel ridge, a linear model and an MLP.

`trees` takes the feature matrix as it is. `linear`, `estimators`, `neural` and `kernels` first pass it
through `preprocessing`. Every trained model exports a `Scorer` that needs no training library.
"""

from podium import hookimpl


@hookimpl
def podium_models() -> dict[str, str]:
    """Return the import path of each model, by its registered name."""
    return {
        "lightgbm": "podium_models.trees.lightgbm:LightGBM",
        "xgboost": "podium_models.trees.xgboost:XGBoost",
        "catboost": "podium_models.trees.catboost:CatBoost",
        "extra_trees": "podium_models.trees.forests:ExtraTrees",
        "random_forest": "podium_models.trees.forests:RandomForest",
        "linear": "podium_models.linear:Linear",
        "mlp": "podium_models.neural.mlp:MLP",
        "kernel": "podium_models.kernels.kernel_ridge:KernelRidge",
        "knn": "podium_models.kernels.knn:NearestNeighbors",
    }
