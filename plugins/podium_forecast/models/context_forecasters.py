"""The registered models that read only the context: a network, and a pretrained checkpoint."""

from collections.abc import Sequence
from typing import Annotated, override

from pydantic import Field

from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.features import Feature
from podium.model_files import require_module
from podium.models import Data, Knob, Recipe, Settings, Trained
from podium.settings import DropoutRate, NonNegativeFloat, PositiveFloat, PositiveInt, SettingTypes
from podium_forecast.examples import ForecastExamples
from podium_forecast.models.forecasters import ForecastModel
from podium_forecast.models.losses import ForecastLoss


class ContextForecaster(ForecastModel):
    """The base of models whose input is the context."""

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        # The engine needs a feature matrix with at least one column.
        return feature.name == "lead"


class LongContext(ContextForecaster):
    """A network that maps a long history to the whole horizon. "steps" is the number of updates."""

    requires = {"torch": "deep"}
    setting_types: SettingTypes = {
        "steps": PositiveInt,
        "batch_size": PositiveInt,
        "width": Annotated[int, Field(ge=2)],
        "dropout": DropoutRate,
        "rate": PositiveFloat,
        "decay": NonNegativeFloat,
        "clip": NonNegativeFloat,
        "loss": ForecastLoss,
    }
    defaults: Settings = {
        "steps": 600,
        "batch_size": 128,
        "width": 96,
        "dropout": 0.1,
        "rate": 0.003,
        "decay": 0.01,
        "clip": 1.0,
    }
    knobs = (
        Knob("steps", [300, 600, 1200, 2400, 4800]),
        Knob("width", [32, 64, 128, 256]),
        Knob("dropout", [0.0, 0.1, 0.3]),
        Knob("rate", [0.001, 0.003, 0.006]),
    )
    scale_factors = {"steps": 2}

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if isinstance(examples, ForecastExamples) and not examples.config.context_length:
            return "for daily or undated series, it runs only if `models` names it"
        return super().unsuitable(examples)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=15, share=0.15, finishes=True)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_forecast.models.long_context import ContextNetwork

        return ContextNetwork(train, settings, effort)


class Pretrained(ContextForecaster):
    """The Chronos-Bolt or Chronos-2 checkpoint that the setting "model" names, without further training."""

    default = False
    is_random = False
    setting_types: SettingTypes = {"model": Annotated[str, Field(min_length=1)], "revision": str}

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if isinstance(examples, ForecastExamples) and not examples.task.settings.get("pretrained"):
            return "it requires `model` in [settings.pretrained]"
        return super().unsuitable(examples)

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        from podium_forecast.models.pretrained import load_checkpoint

        assert isinstance(examples, ForecastExamples)
        if "model" not in settings:
            raise InputError("`model` is missing. Give a directory, or a name on the Hugging Face Hub.")
        require_module("safetensors", "The model", "pretrained")
        load_checkpoint(examples, settings, is_cached=False)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # It cannot stop early, so any smaller share would only discard its work.
        return [Recipe(rank=4, share=1, finishes=True)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_forecast.models.pretrained import PretrainedForecaster

        assert isinstance(train.examples, ForecastExamples)
        return PretrainedForecaster(train.examples, settings, effort)
