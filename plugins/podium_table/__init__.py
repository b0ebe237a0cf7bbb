"""The table domain, with the operators, validators and metrics that every domain shares."""

from podium import hookimpl, hookspec
from podium.hooks import Registered


class _HookSpecs:
    @hookspec
    def podium_generators(self) -> Registered | None:
        """Return the `podium_table.candidates.Generator`s that feed the feature search, by name."""


def _qualify_names(module: str, **attributes: str) -> dict[str, str]:
    return {name: f"podium_table.{module}:{attribute}" for name, attribute in attributes.items()}


@hookimpl
def podium_hookspecs() -> list[object]:
    """Declare the `podium_generators` hook."""
    return [_HookSpecs]


@hookimpl
def podium_domains() -> Registered:
    """Register the domain of `kind = "table"`."""
    return _qualify_names("domain", table="TableDomain")


@hookimpl
def podium_operators() -> Registered:
    """Register the per-column operators and the feature search."""
    per_column = _qualify_names(
        "operators",
        numbers="Numbers",
        codes="Codes",
        frequency="Frequencies",
        target_mean="TargetMeans",
        missing="MissingFlags",
        calendar="Calendar",
    ) | _qualify_names("extra_means", extra_mean="ExtraMeans")
    return (
        per_column
        | _qualify_names("strings.operator", parts="Parts")
        | _qualify_names("strings.ordinals", ordinal="Ordinals")
        | _qualify_names("related_columns", time_differences="TimeDifferences")
        | _qualify_names("feature_search.operator", search="FeatureSearch")
    )


@hookimpl
def podium_models() -> Registered:
    """Register the model that extrapolates over a task's time."""
    return _qualify_names("trend", trend="Trend")


@hookimpl
def podium_generators() -> Registered:
    """Register the candidate generators for a single table."""
    return _qualify_names("related_columns", row_statistics="RowStatisticGenerator") | _qualify_names(
        "feature_search.generators",
        coordinates="CoordinateGenerator",
        arithmetic="ArithmeticGenerator",
        crosses="CrossGenerator",
        groups="GroupStatisticGenerator",
        distributions="DistributionGenerator",
        digits="DigitGenerator",
    )


@hookimpl
def podium_steps() -> Registered:
    """Register the step of multi-target tasks."""
    return _qualify_names("multi_target", each_target="MultiTargetStep")


@hookimpl
def podium_validators() -> Registered:
    """Register the built-in validators."""
    return _qualify_names(
        "validators",
        kfold="KFold",
        group_kfold="GroupKFold",
        forward="Forward",
        group_forward="GroupForward",
        last_rows="LastRows",
        purged="PurgedKFold",
    )


@hookimpl
def podium_metrics() -> Registered:
    """Register the built-in metrics."""
    names_by_module = {
        "metrics": "auc logloss accuracy f1 rmse rmsle mae mape smape ndcg@k",
        "class_metrics": (
            "qwk mcc balanced_accuracy f1_macro f1_micro f1_weighted average_precision gini brier"
        ),
        "value_metrics": "mse r2 median_absolute_error wmae pinball poisson tweedie pearson spearman",
        "survival": "concordance",
    }
    return {
        name: f"podium_table.{module}:{name.removesuffix('@k').upper()}"
        for module, names in names_by_module.items()
        for name in names.split()
    } | {"map@k": "podium_table.class_metrics:QUERY_OR_LABEL_MAP"}
