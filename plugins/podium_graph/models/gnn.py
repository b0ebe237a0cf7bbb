"""The graph networks as models: each family alone, and the hierarchical ensemble of the best families."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal, cast, override

from pydantic import Field

from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.settings import (
    DropoutRate,
    Fraction,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    PositiveInts,
    SettingTypes,
)
from podium_graph.architectures import (
    FAMILIES,
    REQUIRES,
    TOP_FAMILY_COUNT,
    Candidate,
    compute_max_networks,
    find_unsuitable_reason,
    select_settings,
)
from podium_graph.data.nodes import DENSE
from podium_graph.examples import require_node_examples

DEFAULTS: Settings = {"members": 3, "weights": "adaptive", "smooth": True}
DEEP_SETTINGS: Settings = {"structure": False}
"""A deep network computes its own neighborhood statistics, and overfits the precomputed ones."""
SHALLOW_SETTINGS: Settings = {"structure": True, "depths": [3, 2, 4], "epochs": 80}
MAX_DEGREE_FOR_DEPTH = 20
"""With a higher mean degree, a few hops reach most of the graph, and further layers only cost time."""
TRAINING_TIME_FRACTION = 0.85
"""Of a fold's time. The rest is for correct-and-smooth and export."""


class NetworkModel(Model):
    """A weighted ensemble of graph networks. Subclasses select the candidate families."""

    requires = REQUIRES
    preload = ("podium_graph.networks.ensemble_search",)
    defaults = DEFAULTS
    setting_types: SettingTypes = {
        "weights": Literal["adaptive", "gradient"],
        "members": PositiveInt,
        "smooth": bool,
        "structure": bool,
        "width": PositiveInt,
        "epochs": PositiveInt,
        "rate": PositiveFloat,
        "decay": NonNegativeFloat,
        "dropout": DropoutRate,
        "input_dropout": DropoutRate,
        "consistency": NonNegativeFloat,
        "restart": Annotated[float, Field(ge=0, le=1)],
    }

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        """Accept no feature: networks read all nodes from the graph, and the matrix has only labeled ones."""
        return False

    @abstractmethod
    def select_candidates(self, train: Data, settings: Settings) -> Sequence[Candidate]:
        """Return the families to fit on the fold `train` under the trial's `settings`, best first."""

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_graph.networks.ensemble_search import (
            fit_adaptive_ensemble,
            fit_gradient_ensemble,
            schedule_members,
        )
        from podium_graph.networks.training import Labels, TrainingData, get_full_graph
        from podium_graph.networks.weighted_ensemble import TrainedEnsemble

        examples = require_node_examples(train.examples)
        data = TrainingData(
            graph=get_full_graph(examples.nodes),
            class_count=len(examples.classes),
            train=Labels.from_examples(examples, train.rows),
            valid=Labels.from_examples(examples, valid.rows) if valid and len(valid.rows) else None,
        )
        candidates = [
            replace(candidate, settings={**candidate.settings, **settings})
            for candidate in self.select_candidates(train, settings)
        ]
        max_networks = compute_max_networks(examples, candidates[0].family)
        member_count = min(settings["members"] * len(candidates), max_networks)
        fit_ensemble = fit_adaptive_ensemble if settings["weights"] == "adaptive" else fit_gradient_ensemble
        ensemble = fit_ensemble(
            data, schedule_members(candidates, member_count), effort.share(TRAINING_TIME_FRACTION)
        )
        return TrainedEnsemble(ensemble, data, settings["smooth"], effort)


class SelfEnsemble(NetworkModel):
    """An ensemble of one family over seeds and depths.

    Args:
        family: A key of `FAMILIES`.
    """

    default = False
    setting_types: SettingTypes = {**NetworkModel.setting_types, "depths": PositiveInts}
    knobs = (
        Knob("decay", (6e-5, 2e-4, 6e-4, 2e-3, 6e-3)),
        Knob("dropout", (0.1, 0.3, 0.6, 0.8)),
        Knob("width", (16, 32, 64, 128)),
    )

    def __init__(self, family: str) -> None:
        self.family = family

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return find_unsuitable_reason(examples, self.family)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=20, share=0.4)]

    @override
    def select_candidates(self, train: Data, settings: Settings) -> Sequence[Candidate]:
        depths = tuple(settings.get("depths", FAMILIES[self.family].depths))
        defaults = select_settings(require_node_examples(train.examples), train.rows, self.family)
        return [Candidate(self.family, depths, defaults)]


class DeepSelfEnsemble(SelfEnsemble):
    """An ensemble of deep residual networks, which runs by default and does not wait for the proxy."""

    default = True
    setting_types: SettingTypes = {**SelfEnsemble.setting_types, "label_dropout": Fraction}
    knobs = (
        Knob("width", (16, 24, 32, 64), default=16),
        Knob("dropout", (0.0, 0.1, 0.3), default=0.0),
        Knob("label_dropout", (0.15, 0.3, 0.5, 1.0), default=0.3),
    )

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # A narrow network without dropout suits dense features. Other graphs try it in spare time.
        nodes = require_node_examples(examples).nodes
        if not nodes.columns[DENSE].shape[1]:
            return [Recipe(SHALLOW_SETTINGS, rank=65, share=0.3)]
        if nodes.edges.degree.mean() > MAX_DEGREE_FOR_DEPTH:
            return [Recipe(SHALLOW_SETTINGS, rank=2, share=0.25), Recipe(DEEP_SETTINGS, rank=65, share=0.4)]
        return [Recipe(DEEP_SETTINGS, rank=2, share=0.4), Recipe(SHALLOW_SETTINGS, rank=40, share=0.25)]


class Hierarchy(NetworkModel):
    """A weighted ensemble of the self-ensembles of the families that the `proxy` operator ranks highest."""

    needs = "proxy"
    setting_types: SettingTypes = {**NetworkModel.setting_types, "families": PositiveInt}

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return find_unsuitable_reason(examples)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # With pruning, the first folds would run one at a time, and the rest would miss the deadline.
        return [
            Recipe(rank=3, share=0.5, finishes=True),
            Recipe({"weights": "gradient", "members": 1}, rank=45, share=0.4),
        ]

    @override
    def select_candidates(self, train: Data, settings: Settings) -> Sequence[Candidate]:
        ranking = cast(list[Candidate], train.examples.operator_results[self.needs])
        return ranking[: settings.get("families", TOP_FAMILY_COUNT)]


gcn, gat, appnp, tagcn, dna, sage, graphmix, grand, gcnii = map(
    SelfEnsemble, ["gcn", "gat", "appnp", "tagcn", "dna", "sage", "graphmix", "grand", "gcnii"]
)
resgnn = DeepSelfEnsemble("resgnn")
