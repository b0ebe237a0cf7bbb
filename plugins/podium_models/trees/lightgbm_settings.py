"""Checks LightGBM settings before training, so that each one takes effect or is rejected by name."""

from typing import Annotated, Any, get_args, override

from pydantic import Field

from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.models import ENGINE_SETTING_TYPES, Model, Settings
from podium.settings import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SettingTypes,
)
from podium_models.library_parameters import (
    add_alias_types,
    can_rank,
    check_single_loss,
    sample_examples,
    wrap_library_errors,
)
from podium_models.trees.boosting import BoostingLoss
from podium_models.trees.lightgbm_booster import train_booster
from podium_models.trees.lightgbm_parameters import (
    RANKING_OBJECTIVES,
    get_boosting_type,
    list_aliases,
    list_parameters,
    normalize_parameters,
    select_objective,
)

TUNED_PARAMETER_TYPES: SettingTypes = {
    "num_leaves": Annotated[int, Field(ge=2, le=131072)],
    "feature_fraction": Fraction,
    "feature_fraction_bynode": Fraction,
    "min_data_in_leaf": NonNegativeInt,
    "extra_trees": bool,
    "lambda_l2": NonNegativeFloat,
    "bagging_fraction": Fraction,
    "learning_rate": PositiveFloat,
    "max_bin": Annotated[int, Field(ge=2)],
}
"""The parameters that Podium tunes, with LightGBM's own ranges, so that checking them needs no import."""
_UNUSED_PARAMETERS = {
    # Files and the command line.
    *("task", "config", "data", "valid", "input_model", "output_model", "output_result", "header"),
    *("two_round",),
    *("label_column", "weight_column", "group_column", "ignore_column", "save_binary", "snapshot_freq"),
    *("parser_config_file", "precise_float_parser", "convert_model", "convert_model_language"),
    *("saved_feature_importance_type", "refit_decay_rate", "metric_freq", "is_provide_training_metric"),
    # Prediction, which must equal the export.
    *("start_iteration_predict", "num_iteration_predict", "predict_raw_score", "predict_leaf_index"),
    *("predict_contrib", "predict_disable_shape_check", "pred_early_stop", "pred_early_stop_freq"),
    *("pred_early_stop_margin",),
    # LightGBM's own cluster, native categories and linear leaves.
    *("num_machines", "machines", "machine_list_filename", "local_listen_port", "time_out", "pre_partition"),
    *("cat_l2", "cat_smooth", "max_cat_threshold", "max_cat_to_onehot", "min_data_per_group"),
    *("linear_lambda", "early_stopping_min_delta"),
}
"""Parameters that would have no effect on the way Podium trains and predicts."""
_REQUIRED_MODES = {
    "alpha": ("objective", ("huber", "quantile")),
    "tweedie_variance_power": ("objective", ("tweedie",)),
    "poisson_max_delta_step": ("objective", ("poisson",)),
    "fair_c": ("objective", ("fair",)),
    "reg_sqrt": ("objective", ("regression", "regression_l1", "fair", "quantile", "mape")),
    "sigmoid": ("objective", ("binary", "multiclassova", "lambdarank")),
    **dict.fromkeys(["is_unbalance", "scale_pos_weight"], ("objective", ("binary", "multiclassova"))),
    **dict.fromkeys(["pos_bagging_fraction", "neg_bagging_fraction"], ("objective", ("binary",))),
    **dict.fromkeys(["lambdarank_truncation_level", "lambdarank_norm"], ("objective", ("lambdarank",))),
    "bagging_by_query": ("objective", RANKING_OBJECTIVES),
    **dict.fromkeys(
        ["drop_rate", "max_drop", "skip_drop", "uniform_drop", "xgboost_dart_mode", "drop_seed"],
        ("boosting", ("dart",)),
    ),
    **dict.fromkeys(
        ["early_stopping_round", "metric"], ("boosting", ("gbdt", "gbrt", "goss", "rf", "random_forest"))
    ),
    **dict.fromkeys(["top_rate", "other_rate"], ("data_sample_strategy", ("goss",))),
}
"""Parameters that LightGBM ignores unless another parameter has one of the listed values."""
_BAGGING_FRACTIONS = ("bagging_fraction", "pos_bagging_fraction", "neg_bagging_fraction")
_REQUIRED_SWITCHES = {
    **dict.fromkeys(_BAGGING_FRACTIONS, "bagging_freq"),
    **dict.fromkeys(["monotone_constraints_method", "monotone_penalty"], "monotone_constraints"),
    **dict.fromkeys(
        ["num_grad_quant_bins", "quant_train_renew_leaf", "stochastic_rounding"], "use_quantized_grad"
    ),
}
"""Parameters that LightGBM ignores while another parameter is zero, false or empty."""
_PER_FEATURE_PARAMETERS = {
    *("monotone_constraints", "interaction_constraints", "feature_contri", "max_bin_by_feature"),
    *("cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled"),
    *("forcedbins_filename", "forcedsplits_filename"),
}
"""Parameters that depend on the feature count, so that only a fit on the real features can check them."""


class LightGBMParameters(Model):
    """A model that takes LightGBM's parameters and their aliases, beside its own `setting_types`.

    Importing LightGBM takes over a second, so settings that hold only declared keys are checked without it.

    Attributes:
        rounds_key: The setting that `num_iterations` and its aliases stand for.
    """

    rounds_key = "rounds"

    @override
    def get_setting_types(self) -> SettingTypes:
        types: dict[str, Any] = dict.fromkeys(list_parameters(), Any) | {self.rounds_key: PositiveInt}
        types |= {"objective": str, "boosting": str, "data_sample_strategy": str}
        types |= {"early_stopping_round": PositiveInt, **TUNED_PARAMETER_TYPES, **(self.setting_types or {})}
        return add_alias_types(types, list_aliases(self.rounds_key))

    @override
    def normalize_settings(self, settings: Settings) -> Settings:
        return settings if self._declares_keys(settings) else normalize_parameters(settings, self.rounds_key)

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        check_single_loss(settings)
        if settings.get("steady") and examples.time is None:
            raise InputError("steady = true has no effect unless the task has a `time`. Remove it.")
        if unused := sorted(settings.keys() & _UNUSED_PARAMETERS):
            raise InputError(f"{unused[0]} = {settings[unused[0]]!r} has no effect in Podium. Remove it.")
        if settings.get("num_class", examples.width) != examples.width:
            raise InputError(f"num_class = {settings['num_class']!r} must be {examples.width}. Remove it.")
        if settings.get("loss") not in get_args(BoostingLoss):  # A subclass checks its own losses.
            settings = {key: value for key, value in settings.items() if key != "loss"}
        sample = sample_examples(examples)
        objective = select_objective(sample, settings)["objective"]
        _check_prerequisites(settings, objective, examples)
        if self._declares_keys(settings) and objective not in RANKING_OBJECTIVES:  # Those restrict labels.
            return

        from lightgbm.basic import LightGBMError

        checked_keys = (list_parameters().keys() - _PER_FEATURE_PARAMETERS) | {"loss"}
        parameters = {key: value for key, value in settings.items() if key in checked_keys}
        defaults = {key: value for key, value in self.defaults.items() if key in checked_keys}
        with wrap_library_errors("LightGBM", parameters, LightGBMError):
            train_booster(sample, sample, defaults | parameters | {"rounds": 1}, Effort())

    def _declares_keys(self, settings: Settings) -> bool:
        return settings.keys() <= {*TUNED_PARAMETER_TYPES, *(self.setting_types or ()), *ENGINE_SETTING_TYPES}


def _check_prerequisites(settings: Settings, objective: str, examples: Examples) -> None:
    """Raise InputError for a parameter that no recipe's mode would use."""
    boosting = get_boosting_type(settings)
    sampling = "goss" if boosting == "goss" else settings.get("data_sample_strategy", "bagging").lower()
    modes = {"objective": [objective], "boosting": [boosting], "data_sample_strategy": [sampling]}
    if not settings.keys() & {"objective", "loss"}:  # Recipes then also train with these objectives.
        modes["objective"] += ["huber"] * (examples.problem == "regression")
        modes["objective"] += ["lambdarank"] * can_rank(examples)
    for key, value in settings.items():
        if not value or (key in _BAGGING_FRACTIONS and value == 1):
            continue
        if key in _REQUIRED_MODES:
            mode, required_values = _REQUIRED_MODES[key]
            if set(modes[mode]).isdisjoint(required_values):
                raise InputError(
                    f"{key} = {value!r} has no effect with {mode} = {modes[mode][0]!r}. "
                    f"Remove it, or set {mode} to one of: {', '.join(required_values)}."
                )
        # Podium's default bagging_freq is 1, whereas the other switches are off by default.
        if (switch := _REQUIRED_SWITCHES.get(key)) and not settings.get(switch, switch == "bagging_freq"):
            raise InputError(
                f"{key} = {value!r} has no effect while {switch} is off. Remove it, or set {switch}."
            )
