"""The click networks as `Model` plugins."""

from collections.abc import Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, override

import numpy as np

from podium.arrays import Array, Rows
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Expr
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.settings import DropoutRate, PositiveInt, SettingTypes
from podium_ctr.behaviour import columns
from podium_ctr.heuristics import MULTICLASS_REASON, generate_variant_recipes, is_ctr_task
from podium_deep.settings import NETWORK_SETTING_TYPES

if TYPE_CHECKING:
    from podium_models.preprocessing.scaling import Preprocessor


class ClickNetwork(Model):
    """The base of the networks that podium_deep's loop trains. A subclass builds the module."""

    requires = MappingProxyType({"torch": "deep"})
    defaults: Settings = MappingProxyType(
        {"size": 8, "hidden": 64, "masking": 0.1, "min_count": 5}
        | {"epochs": 6, "batch_size": 256, "rate": 3e-3, "decay": 1.0, "checks": 2, "patience": 4}
    )
    setting_types: SettingTypes = {
        **NETWORK_SETTING_TYPES,
        "size": PositiveInt,
        "hidden": PositiveInt,
        "masking": DropoutRate,
    }
    knobs: Sequence[Knob] = (
        Knob("min_count", (2, 5, 12, 30)),
        Knob("rate", (1e-3, 3e-3, 8e-3)),
        Knob("masking", (0.0, 0.1, 0.25, 0.5)),
        Knob("epochs", (3, 6, 12)),
        Knob("size", (4, 8, 16)),
    )
    rank = 40

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if examples.problem == "multiclass":
            return MULTICLASS_REASON
        return None if is_ctr_task(examples) or examples.task.models else 'it is for kind = "ctr"'

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=self.rank, share=0.15), *generate_variant_recipes(examples, self.rank + 50)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return isinstance(feature.source, Expr) and "autocross" not in feature.tags

    def list_sequence_columns(self, examples: Examples) -> list[str]:
        """Return the columns of `examples` that the module takes after the feature matrix."""
        return []

    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> Any:
        """Return an untrained PyTorch module.

        Args:
            preprocessor: The fitted preprocessing of the feature matrix.
            train: The training rows.
            settings: The trial's settings.
        """
        raise NotImplementedError

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_deep.network import Network

        build = partial(self.build_module, train=train, settings=settings)
        return Network(build, train, valid, settings, effort, self.list_sequence_columns(train.examples))


class OptionalNetwork(ClickNetwork):
    """The base of the MLPs that run only in a task that names them."""

    default = False

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=self.rank, share=0.3, finishes=True)]

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> Any:
        from podium_ctr.networks.head_network import HeadNetwork

        return HeadNetwork(preprocessor, settings)


class DeepFM(ClickNetwork):
    """DeepFM: a factorisation machine and an MLP with shared embeddings."""

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> Any:
        from podium_ctr.networks import deepfm

        return deepfm.DeepFM(preprocessor, settings)


class WideDeep(ClickNetwork):
    """Wide & Deep: a linear model over AutoCross's crosses, and an MLP over the other fields."""

    needs = "autocross"
    rank = 45

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return isinstance(feature.source, Expr)

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> Any:
        from podium_ctr.networks import deepfm

        is_cross = ["autocross" in train.features[index].tags for index in preprocessor.code_columns]
        return deepfm.WideDeep(preprocessor, is_cross, settings)


class DIN(ClickNetwork):
    """Deep Interest Network. The setting `pooling = "mean"` disables its attention."""

    defaults = MappingProxyType(
        {
            **ClickNetwork.defaults,
            "pooling": "attention",
            "size": 16,
            "min_count": 100,
            "epochs": 4,
            "batch_size": 512,
            "rate": 8e-3,
            "decay": 0.1,
        }
    )
    setting_types: SettingTypes = {**ClickNetwork.setting_types, "pooling": Literal["attention", "mean"]}
    rank = 10

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if columns.HISTORY not in examples.columns:
            return "it needs a table of each user's past clicks"
        return MULTICLASS_REASON if examples.width > 1 else None

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # Without the match summaries, its errors are less correlated with those of the trees.
        return [
            Recipe({"without": ["matches"]}, self.rank, share=0.3),
            Recipe(rank=self.rank + 38, share=0.3),
        ]

    @override
    def list_sequence_columns(self, examples: Examples) -> list[str]:
        return [name for name in columns.ALL if name in examples.columns and name != columns.POSITIONS]

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> Any:
        from podium_ctr.networks import din

        return din.DIN(
            preprocessor,
            _select_columns(train.examples, self.list_sequence_columns(train.examples)),
            settings,
        )


class DPIN(ClickNetwork):
    """Deep Position-wise Interaction Network, for tasks with a `position`."""

    setting_types = DIN.setting_types
    rank = 22

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return (
            super().unsuitable(examples) if _get_position_column(examples) else "the task names no `position`"
        )

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({"position": _get_position_column(examples)}, self.rank, share=0.25)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        source = feature.source  # The item tower must not read the position.
        return (
            isinstance(source, Expr)
            and super().accepts(feature, settings)
            and settings.get("position") not in source.columns()
        )

    @override
    def list_sequence_columns(self, examples: Examples) -> list[str]:
        return [_get_position_column(examples), *(name for name in columns.ALL if name in examples.columns)]

    @override
    def build_module(self, preprocessor: Preprocessor, train: Data, settings: Settings) -> Any:
        from podium_ctr.networks import dpin

        position, *sequences = self.list_sequence_columns(train.examples)
        row_positions = train.examples.columns[position]
        return dpin.DPIN(
            preprocessor,
            row_positions,
            _find_context_features(train),
            _select_columns(train.examples, sequences),
            settings,
        )


def _get_position_column(examples: Examples) -> str:
    return getattr(examples.task, "position", None) or ""


def _select_columns(examples: Examples, names: Sequence[str]) -> Rows:
    return {name: examples.columns[name] for name in names}


def _find_context_features(train: Data) -> Array:
    """Return a mask of the features that are constant within each query, and so describe the request."""
    if train.examples.query is None:
        return np.zeros(len(train.features), bool)
    index = np.flatnonzero(np.diff(train.examples.query[train.rows]) == 0)[:10_000]
    is_same = np.isclose(train.x[index], train.x[index + 1], rtol=0, atol=0, equal_nan=True)
    return np.asarray(is_same.all(axis=0) & bool(len(index)))
