"""The settings that the trial store evaluates on each table."""

from podium.examples import Examples
from podium.models import Settings
from podium_models.heuristics import suggest_training_settings

LEARNING_RATE = 0.07
LIGHTGBM_KEYS = ("num_leaves", "feature_fraction", "min_data_in_leaf", "lambda_l2", "bagging_fraction")
LIGHTGBM_VALUES = {
    "base": (31, 0.5, 20, 3.0, 1.0),
    "shallow": (7, 0.35, 5, 3.0, 1.0),
    "stumps": (3, 0.5, 10, 1.0, 0.7),
    "deep": (127, 0.35, 20, 3.0, 0.8),
    "dense": (6, 0.9, 15, 1.0, 0.7),
    "random": (63, 0.7, 5, 3.0, 1.0),
    "random_shallow": (8, 0.8, 3, 1.0, 0.8),
}


def list_candidates(examples: Examples) -> dict[str, tuple[str, Settings]]:
    """Return the model and the settings of each candidate for `examples`, by the candidate's name."""
    lightgbm = {
        name: dict(zip(LIGHTGBM_KEYS, values, strict=True))
        | {"learning_rate": LEARNING_RATE, "extra_trees": name.startswith("random")}
        for name, values in LIGHTGBM_VALUES.items()
    }
    skewed = {"balance": 0.7} if examples.classes else {"power": 0.4}
    per_node = {"feature_fraction": 1.0, "feature_fraction_bynode": 0.35, "bagging_fraction": 0.8}
    short = suggest_training_settings(examples)
    long = suggest_training_settings(examples, 2)
    by_model = {
        "lightgbm": lightgbm
        | {
            "node": lightgbm["base"] | per_node | {"min_data_in_leaf": 8},
            "node_shallow": lightgbm["shallow"] | per_node | {"min_data_in_leaf": 10},
            "from_linear": lightgbm["shallow"] | per_node | {"boost_from": "linear"},
            "from_mlp": lightgbm["base"] | per_node | {"boost_from": "mlp", "min_data_in_leaf": 8},
            "skewed": lightgbm["shallow"] | skewed,
            **({} if examples.classes else {"huber": lightgbm["base"] | {"loss": "huber"}}),
        },
        "catboost": {
            "base": {"learning_rate": 0.1, "trees": 700},
            "shallow": {"learning_rate": 0.1, "depth": 4, "rsm": 0.3, "trees": 700},
            "noisy": {"learning_rate": 0.1, "random_strength": 1.0, "rsm": 0.4, "trees": 700},
        },
        "xgboost": {"base": {"eta": LEARNING_RATE}},
        "extra_trees": {"base": {}},
        "random_forest": {"smooth": {"leaf_rows": 4, "feature_share": 0.4}},
        "linear": {"base": {"without": ["target_mean"]}, "ramps": {"ramps": 12}},
        "knn": {"base": {}},
        "kernel": {
            "base": {},
            "quick": {"shape": "rough", "steps": 60, "block_rows": 160},
            "axes": {"ramps": 8, "mixing": 0.0, "steps": 90, "block_rows": 200, "seed": 1},
            **({} if examples.classes else {"skewed": {"seed": 2} | skewed}),
            "smooth": {"shape": "smooth", "steps": 80, "block_rows": 160, "seed": 3},
            "small": {"steps": 90, "block_rows": 160, "seed": 4},
            "ramps": {"shape": "rough", "steps": 60, "block_rows": 160, "ramps": 4, "mixing": 0.0},
        },
        "mlp": {
            "base": short,
            "plain": short | {"ramps": 0, "decay": 1.5},
            "deep": long | {"depth": 3, "ramps": 32, "seed": 1},
            "coarse": long | {"depth": 3, "ramps": 4, "dropout": 0.0, "decay": 0.15},
            "skewed": short | skewed,
        },
    }
    return {
        f"{model}-{name}": (model, settings)
        for model, candidates in by_model.items()
        for name, settings in candidates.items()
    }
