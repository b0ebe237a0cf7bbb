"""Resolves the name that a task gives as its `metric`, in Podium's or in scikit-learn's spelling."""

from podium.metrics import Metric, find_metric
from podium.registry import Registry
from podium.task import Task

_ALIASES_BY_NAME = {
    "auc": ("roc_auc", "roc_auc_ovr"),
    "logloss": ("log_loss",),
    "qwk": ("quadratic_weighted_kappa", "quadratic_kappa"),
    "mcc": ("matthews_corrcoef",),
    "f1_macro": ("macro_f1",),
    "f1_micro": ("micro_f1",),
    "f1_weighted": ("weighted_f1",),
    "average_precision": ("pr_auc",),
    "gini": ("normalized_gini",),
    "brier": ("brier_score_loss",),
    "rmse": ("root_mean_squared_error",),
    "rmsle": ("root_mean_squared_log_error",),
    "mse": ("mean_squared_error",),
    "mae": ("mean_absolute_error",),
    "mape": ("mean_absolute_percentage_error",),
    "median_absolute_error": ("medae", "median_ae"),
    "wmae": ("weighted_mae",),
    "pinball": ("mean_pinball_loss", "pinball_loss"),
    "poisson": ("mean_poisson_deviance", "poisson_deviance"),
    "tweedie": ("mean_tweedie_deviance", "tweedie_deviance"),
    "pearson": ("pearsonr",),
    "spearman": ("spearmanr",),
    "concordance": ("concordance_index", "c_index"),
}
_NAME_BY_ALIAS = {alias: name for name, aliases in _ALIASES_BY_NAME.items() for alias in aliases}


def find_task_metric(name: str, task: Task, registry: Registry) -> Metric:
    """Look up a metric by its registered name or by an alias.

    Args:
        name: Such as "auc", "roc_auc_score", "neg_log_loss" or "pinball@0.9". A plugin's name takes
            precedence over an alias.
        task: Its `query` selects the meaning of "map@k", and a single level in `quantiles` that of "pinball".
        registry: The installed plugins.

    Raises:
        InputError: No metric has that name.
    """
    base_name, separator, parameter = name.lower().partition("@")
    registered = registry.get_names("metrics")
    if base_name not in registered:
        stem = base_name.removeprefix("neg_").removesuffix("_score")
        base_name = stem if stem in registered else _NAME_BY_ALIAS.get(stem, base_name)
    name = base_name + separator + parameter
    metric = find_metric(name, registry, has_query=task.query is not None)
    if metric.loss == "quantile" and metric.quantile is None and len(task.quantiles) == 1:
        # The level goes into the name, which is all that a bundle records of its metric.
        return find_metric(f"{name}@{task.quantiles[0]:.12g}", registry)
    return metric
