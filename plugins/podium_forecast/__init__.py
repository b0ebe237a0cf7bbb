"""The forecast domain, with its features, validators, models and contest formats.

`domain` runs the data flow: `data` loads the tables into a `SeriesStore`, `preprocessing` selects the
seasons, `origin_sampling` draws past origins, `features` computes their columns, `examples` adds targets and
weights, and `models` are fitted on the result.
"""

from podium import hookimpl
from podium.hooks import Registered

PODIUM_KINDS = ("forecast",)


@hookimpl
def podium_domains() -> Registered:
    """Register the domain of `kind = "forecast"`."""
    return {"forecast": "podium_forecast.domain:ForecastDomain"}


@hookimpl
def podium_steps() -> Registered:
    """Register the steps that compute features from the stored history."""
    return {
        "forecast": "podium_forecast.features.step:ForecastStep",
        "reconciled_forecast": "podium_forecast.features.reconciled_step:ReconciledStep",
    }


@hookimpl
def podium_operators() -> Registered:
    """Register the operator that exposes the step's columns as features."""
    return {"forecast": "podium_forecast.operator:ForecastFeatures"}


@hookimpl
def podium_validators() -> Registered:
    """Register the backtest validators."""
    return {
        "sliding": "podium_forecast.validators:SlidingWindows",
        "following_days": "podium_forecast.validators:FollowingDays",
        "day_folds": "podium_forecast.validators:DayFolds",
        "combined_days": "podium_forecast.validators:CombinedDays",
    }


@hookimpl
def podium_models() -> Registered:
    """Register the forecasting models."""
    return {
        "seasonal_naive": "podium_forecast.models.forecasters:SeasonalNaive",
        "seasonal_median": "podium_forecast.models.forecasters:SeasonalMedian",
        "ets": "podium_forecast.models.forecasters:ExponentialSmoothing",
        "theta": "podium_forecast.models.forecasters:Theta",
        "autoregression": "podium_forecast.models.forecasters:Autoregression",
        "global_lightgbm": "podium_forecast.models.forecasters:GlobalLightGBM",
        "global_xgboost": "podium_forecast.models.forecasters:GlobalXGBoost",
        "gated": "podium_forecast.models.forecasters:GatedNetwork",
        "seq2seq": "podium_forecast.models.forecasters:Seq2Seq",
        "long_context": "podium_forecast.models.context_forecasters:LongContext",
        "pretrained": "podium_forecast.models.context_forecasters:Pretrained",
    }


@hookimpl
def podium_metrics() -> Registered:
    """Register the scale-free forecast metrics."""
    return {name: f"podium_forecast.metrics:{name.upper()}" for name in ("mase", "rmsse", "wql")}


@hookimpl
def podium_formats() -> Registered:
    """Register the submission formats."""
    return {
        "forecast": "podium_forecast.formats:KeyedFormat",
        "fresh_air": "podium_forecast.formats:FreshAirFormat",
        "tollgate": "podium_forecast.formats:TollgateFormat",
    }
