"""Maps a model's settings to XGBoost's parameters: aliases, types and objectives."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from podium.models import Data, Settings
from podium.settings import PositiveInt, SettingTypes
from podium_models.library_parameters import can_rank, check_objective
from podium_models.links import LinkFunction
from podium_models.losses import BOOSTING_LOSSES, resolve_loss
from podium_models.trees.boosting import EXPLICIT_LOSSES

ALIASES = {
    "learning_rate": "eta",
    "reg_lambda": "lambda",
    "reg_alpha": "alpha",
    "min_split_loss": "gamma",
    "n_estimators": "rounds",
    "num_boost_round": "rounds",
    "num_round": "rounds",
    "random_state": "seed",
    "n_jobs": "nthread",
}
"""The canonical key of each alias. XGBoost has no API that lists them."""
SHIFT_INVARIANT_OBJECTIVES = (
    "reg:squarederror",
    "reg:linear",
    "reg:absoluteerror",
    "reg:pseudohubererror",
    "reg:quantileerror",
    "reg:expectileerror",
)
LINK_FUNCTIONS: Mapping[str, LinkFunction] = {
    "count:poisson": "exp",
    "reg:gamma": "exp",
    "reg:tweedie": "exp",
    "reg:logistic": "sigmoid",
    "binary:logistic": "sigmoid",
}
"""Each objective's map from margins to predictions. Other supported objectives have none, or the softmax."""
_RANKING_OBJECTIVES = ("rank:ndcg", "rank:pairwise", "rank:map")
_OBJECTIVES = {
    "regression": (
        *SHIFT_INVARIANT_OBJECTIVES,
        *("reg:squaredlogerror", "count:poisson", "reg:gamma", "reg:tweedie", "reg:logistic"),
    ),
    "binary": ("binary:logistic", "binary:logitraw", "reg:logistic"),
    "multiclass": ("multi:softprob", "multi:softmax"),
}
_OBJECTIVE_BY_LOSS = {
    "l2": "reg:squarederror",
    "l1": "reg:absoluteerror",
    "huber": "reg:pseudohubererror",
    "rank": "rank:ndcg",
}
_NATIVE_PARAMETERS = (
    *("rate_drop", "skip_drop", "one_drop", "sample_type", "normalize_type", "max_cached_hist_node"),
    *("huber_slope", "quantile_alpha", "expectile_alpha", "tweedie_variance_power", "seed_per_iteration"),
    *("lambdarank_pair_method", "lambdarank_num_pair_per_sample", "lambdarank_normalization"),
    *("lambdarank_score_normalization", "lambdarank_unbiased", "lambdarank_bias_norm", "ndcg_exp_gain"),
)
"""Parameters that the scikit-learn interface takes only as keyword arguments, and so does not list."""
_UNUSED = ("max_cat_threshold", "max_cat_to_onehot", "validate_parameters")
_MAXIMIZED_METRICS = ("auc", "aucpr", "pre", "map", "ndcg", "ams")


def list_parameter_types() -> SettingTypes:
    """Return XGBoost's parameters, under canonical names. The library checks those of type Any."""
    from xgboost import XGBModel

    names = [ALIASES.get(name, name) for name in XGBModel().get_params() if name not in _UNUSED]
    return {
        **dict.fromkeys([*names, *_NATIVE_PARAMETERS], Any),
        "objective": str,
        "booster": Literal["gbtree", "dart"],
        "multi_strategy": Literal["one_output_per_tree"],
        "rounds": PositiveInt,
        "early_stopping_rounds": PositiveInt,
    }


def select_objective(train: Data, settings: Settings) -> dict[str, Any]:
    """Return the objective and the parameters that go with it.

    Args:
        train: The training rows.
        settings: Normalized settings. "objective" is the user's, so it overrides a recipe's "loss".
    """
    examples = train.examples
    if "objective" in settings:
        applicable = [*_OBJECTIVES[examples.problem], *_RANKING_OBJECTIVES * can_rank(examples)]
        check_objective(settings["objective"], applicable, examples)
    if examples.width > 1:
        # "multi:softmax" trains the same trees, but predicts only the label.
        return {"objective": "multi:softprob", "num_class": examples.width, "base_score": 0.0}
    if "objective" in settings:
        return {"objective": settings["objective"]}
    loss = resolve_loss(examples, settings.get("loss"), BOOSTING_LOSSES, EXPLICIT_LOSSES)
    if loss == "quantile":
        return {"objective": "reg:quantileerror", "quantile_alpha": examples.metric.quantile_level}
    if loss == "poisson":
        return {"objective": "count:poisson"}
    if loss == "tweedie":
        return {"objective": "reg:tweedie", "tweedie_variance_power": examples.metric.tweedie_power}
    if loss == "logloss":
        return {"objective": "binary:logistic", "base_score": float(np.clip(train.y.mean(), 1e-3, 1 - 1e-3))}
    return {"objective": _OBJECTIVE_BY_LOSS[loss], "base_score": 0.0}


def parse_validation_loss(evaluation: str) -> float:
    """Return the last metric in `evaluation`, the output of `Booster.eval`, negated if higher is better."""
    label, value = evaluation.rsplit("\t", 1)[1].rsplit(":", 1)
    metric = label.removeprefix("eval-").partition("@")[0].rstrip("-")
    return -float(value) if metric in _MAXIMIZED_METRICS else float(value)
