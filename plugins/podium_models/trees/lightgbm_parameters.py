"""Maps a model's settings to LightGBM's parameters: aliases and objectives."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.effort import Effort
from podium.errors import InputError
from podium.models import ENGINE_SETTINGS, Data, Settings
from podium_models.library_parameters import (
    can_rank,
    check_objective,
    is_set_by_task,
    replace_aliases,
    select_directions,
)
from podium_models.losses import BOOSTING_LOSSES, resolve_loss
from podium_models.trees.boosting import EXPLICIT_LOSSES

PERIOD_COUNT = 200
"""The number of equal time periods that the setting "steady" divides the rows into."""
RANKING_OBJECTIVES = ("lambdarank", "rank_xendcg")
SHIFT_INVARIANT_OBJECTIVES = ("regression", "regression_l1", "huber", "fair", "quantile")
_OBJECTIVES = {
    "regression": (
        *SHIFT_INVARIANT_OBJECTIVES,
        *("mape", "poisson", "gamma", "tweedie", "cross_entropy", "cross_entropy_lambda"),
    ),
    "binary": ("binary", "cross_entropy"),
    "multiclass": ("multiclass", "multiclassova"),
}
# LightGBM lists its parameters' aliases through its API, but not those of their values.
_OBJECTIVE_ALIASES = {
    **dict.fromkeys(["l2", "regression_l2", "mean_squared_error", "mse"], "regression"),
    **dict.fromkeys(["l2_root", "root_mean_squared_error", "rmse"], "regression"),
    **dict.fromkeys(["l1", "mean_absolute_error", "mae"], "regression_l1"),
    **dict.fromkeys(["multiclass_ova", "ova", "ovr"], "multiclassova"),
    **dict.fromkeys(["xendcg", "xe_ndcg", "xe_ndcg_mart", "xendcg_mart"], "rank_xendcg"),
    "mean_absolute_percentage_error": "mape",
    "softmax": "multiclass",
    "xentropy": "cross_entropy",
    "xentlambda": "cross_entropy_lambda",
}
_UNEXPORTABLE_PARAMETERS = ("zero_as_missing", "linear_tree", "categorical_feature")


@cache
def list_parameters() -> dict[str, list[str]]:
    """Return all names of each LightGBM parameter, by its canonical name. This imports LightGBM."""
    from lightgbm.basic import _ConfigAliases

    return _ConfigAliases._get_all_param_aliases()


@cache
def list_aliases(rounds_key: str) -> dict[str, str]:
    """Return the canonical key of each alias, with `rounds_key` in place of `num_iterations`."""
    renamed = {"num_iterations": rounds_key}
    aliases = {alias: renamed.get(name, name) for name, names in list_parameters().items() for alias in names}
    # "loss" is LightGBM's alias of "objective", but Podium's setting of that name takes precedence.
    return {alias: name for alias, name in aliases.items() if alias not in (name, "loss")}


def normalize_parameters(settings: Settings, rounds_key: str = "rounds") -> Settings:
    """Return `settings` under LightGBM's canonical names.

    Args:
        settings: A table that may hold aliases.
        rounds_key: The key that replaces `num_iterations`.
    """
    normalized = replace_aliases(settings, list_aliases(rounds_key))
    if "goss" in (normalized.get("boosting"), normalized.get("data_sample_strategy")):
        # LightGBM rejects GOSS with bagging, which recipes and knobs would turn on.
        normalized.setdefault("bagging_fraction", 1.0)
    return normalized


def get_boosting_type(settings: Settings) -> str:
    """Return the "boosting" value of normalized `settings` in lower case, or LightGBM's default."""
    return settings.get("boosting", "gbdt").lower()


def select_objective(train: Data, settings: Settings) -> dict[str, Any]:
    """Return the canonical objective and the parameters that go with it.

    Args:
        train: The training rows.
        settings: Normalized settings. "objective" is the user's, so it overrides a recipe's "loss".
    """
    examples = train.examples
    if "objective" in settings:
        name = settings["objective"].lower()
        objective = _OBJECTIVE_ALIASES.get(name, name)
        applicable = [*_OBJECTIVES[examples.problem], *RANKING_OBJECTIVES * can_rank(examples)]
        check_objective(objective, applicable, examples)
    else:
        loss = resolve_loss(examples, settings.get("loss"), BOOSTING_LOSSES, EXPLICIT_LOSSES)
        if loss == "quantile":
            return {"objective": loss, "alpha": examples.metric.quantile_level}
        if loss == "tweedie":
            return {"objective": loss, "tweedie_variance_power": examples.metric.tweedie_power}
        if loss == "huber":
            metric = "l1" if examples.metric.loss in ("l1", "quantile") else "l2"
            return {"objective": "huber", "alpha": float(0.5 * train.y.std() + 1e-12), "metric": metric}
        objective = {"logloss": examples.problem, "rank": "lambdarank", **_OBJECTIVE_ALIASES}.get(loss, loss)
    if objective in RANKING_OBJECTIVES:
        return {"objective": objective, "eval_at": [examples.metric.k or 10]}
    return {"objective": objective, "num_class": examples.width}


def build_parameters(
    train: Data, settings: Settings, effort: Effort, has_custom_loss: bool = False
) -> dict[str, Any]:
    """Return the parameters to give LightGBM, under canonical names.

    Args:
        train: The training rows.
        settings: Normalized settings.
        effort: Gives the seed and thread count.
        has_custom_loss: Whether the caller supplies the gradients and the validation loss.

    Raises:
        InputError: The objective does not apply, or ONNX could not reproduce the trees.
    """
    for name in _UNEXPORTABLE_PARAMETERS:
        if settings.get(name):
            raise InputError(f"{name} = {settings[name]!r} cannot be exported to ONNX exactly. Remove it.")
    examples = train.examples
    objective: dict[str, Any] = (
        {"objective": "custom", "metric": "none"} if has_custom_loss else select_objective(train, settings)
    )
    if settings.get("reg_sqrt") and objective["objective"] == "huber":
        objective = {"objective": "regression"}  # A recipe's Huber loss would disable reg_sqrt.
    if settings.get("steady") and examples.time is not None:
        objective["feature_contri"] = _compute_gain_factors(train.x, examples.time[train.rows]).tolist()
    podium_keys = {
        *ENGINE_SETTINGS,
        "loss",
        "steady",
        "boost_from",
        "one_hot",
        "objective",
        "early_stopping_round",
    }
    parameters = {
        "verbosity": -1,
        "seed": effort.seed,
        "num_threads": effort.threads,
        "deterministic": True,
        # The filter would make the binned data depend on `min_data_in_leaf`, so trials could not share it.
        "feature_pre_filter": False,
        "force_col_wise": not settings.get("force_row_wise"),
        "bagging_freq": 1,
        "min_data_in_leaf": 20,
        **objective,
        **{name: value for name, value in settings.items() if name not in podium_keys},
    }
    if any(directions := select_directions(train, settings)):
        parameters["monotone_constraints"] = directions
    if not is_set_by_task(examples, parameters, "min_data_in_leaf", normalize_parameters):
        parameters["min_data_in_leaf"] = min(parameters["min_data_in_leaf"], max(1, len(train.y) // 20))
    return parameters


def _compute_gain_factors(x: Array, time: Array) -> Array:
    """Return the fraction of each column's rank variance that lies within periods, clipped to [0.05, 1]."""
    rows = sample_by_stride(np.argsort(time, kind="stable"), 50 * PERIOD_COUNT)
    ranks = pd.DataFrame(x[rows]).rank().fillna(0)
    period_means = ranks.groupby(np.arange(len(rows)) * PERIOD_COUNT // len(rows)).transform("mean")
    return (1 - period_means.var() / ranks.var()).fillna(1).clip(0.05, 1).to_numpy()
