"""The interface of model plugins, and the data that they train on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.onnx_graph import Graph
from podium.registry import Registry
from podium.settings import FiniteFloat, Fraction, NonNegativeInt, PositiveInt, SettingTypes

Settings = Mapping[str, Any]
"""Hyperparameters, as JSON values. The engine itself applies these keys, for any model:

- "rounds": set when refitting, from `Trained.rounds` over the folds;
- "row_share", "column_share": train on a random fraction of the rows or features;
- "top_features": train on this many features, those most correlated with the target in the fold;
- "recent_share": train on the most recent fraction of the rows;
- "without": exclude features that have any of these tags;
- "power": fit a Box-Cox transform of a regression's target, where 0 is the logarithm;
- "balance": weight each class by `frequency ** -balance`, and correct the predicted odds afterwards;
- "seed": an offset that is added to the run's seed.
"""

ENGINE_SETTING_TYPES: SettingTypes = {
    "row_share": Fraction,
    "column_share": Fraction,
    "top_features": PositiveInt,
    "recent_share": Fraction,
    "without": Sequence[str],
    "power": FiniteFloat,
    "balance": FiniteFloat,
    "seed": NonNegativeInt,
}
"""The keys that a task may give to any model. A model that honours "rounds" declares it itself."""

ENGINE_SETTINGS = frozenset(["rounds", *ENGINE_SETTING_TYPES])
"""The keys that the engine applies. Remove them before passing settings to a library."""


@dataclass(frozen=True)
class Data:
    """A subset of N examples, with its feature matrix.

    Attributes:
        x: [N, F] float32 feature values. They may be NaN, but are never infinite.
        features: The F features, in column order.
        y: [N] targets: class indices or regression values. `Trained.predict` must not read them.
        weight: [N] training weights, or None for equal weights.
        rows: [N] indices into `examples`, for models that read more than the matrix.
        examples: All examples.
        initial_scores: [N, width] raw scores of another model, from which a booster starts.
    """

    x: Array
    features: Sequence[Feature]
    y: Array
    weight: Array | None
    rows: Array
    examples: Examples
    initial_scores: Array | None = None

    @classmethod
    def from_examples(cls, examples: Examples, features: Sequence[Feature], x: Array, rows: Array) -> Self:
        """Build the subset of `examples` at the indices `rows`, whose matrix of `features` is `x`."""
        weight = None if examples.fit_weight is None else examples.fit_weight[rows]
        return cls(x, features, examples.target[rows], weight, rows, examples)

    def take(self, index: Array | slice) -> Self:
        """Return the rows that `index` (integer indices, a boolean mask or a slice) selects."""
        weight = None if self.weight is None else self.weight[index]
        scores = None if self.initial_scores is None else self.initial_scores[index]
        return replace(
            self,
            x=self.x[index],
            y=self.y[index],
            weight=weight,
            rows=self.rows[index],
            initial_scores=scores,
        )


class Scorer(Protocol):
    """The exportable form of a trained model. It must unpickle without its training library."""

    def emit(self, graph: Graph, x: str) -> str:
        """Add the ONNX nodes that reproduce `Trained.predict`.

        Args:
            graph: The graph to extend. `graph.input(name)` gives any other column of `Examples.feed`.
            x: The name of the [N, F] float32 feature matrix.

        Returns:
            The name of the scores, as doubles in the shape that `Trained.predict` returns.
        """


class Trained(ABC):
    """A fitted model: the result of `Model.fit`.

    Attributes:
        rounds: The number of trees or epochs that early stopping selected. A refit receives it in `settings`.
        tolerance: The maximum difference between `predict` and the export. Use 1e-4 for float32 arithmetic.
    """

    rounds: int | None = None
    tolerance = 1e-6

    @abstractmethod
    def predict(self, data: Data) -> Array:
        """Compute raw scores. A row's scores must not depend on the other rows.

        Args:
            data: The N examples to score.

        Returns:
            [N, examples.width] logits for classification, or values for regression. Any further columns are
            latent features for the next stack level, and must have the same meaning in every fold.
        """

    @abstractmethod
    def export(self) -> Scorer:
        """Return the `Scorer` that writes this model into the bundle's ONNX graph."""

    def select_refit_rounds(self, valid: Data) -> int | None:
        """Return the rounds that score best on `valid`, for a refit. By default, it returns `rounds`.

        `valid` includes the held-out rows, so this method must not change the model.
        """
        return self.rounds


@dataclass(frozen=True)
class Recipe:
    """A preset configuration, which runs before the hyperparameter search.

    Attributes:
        settings: The settings that override `Model.defaults`.
        rank: The priority; lower runs first. Rank by expected gain per second: the baseline has 0, and
            other standard configurations 5 to 30.
        share: The maximum fraction of the time budget for all of its folds together.
        finishes: Whether it is exempt from pruning, so that it always gets a score of its own.
    """

    settings: Settings = field(default_factory=dict)
    rank: float = 50
    share: float = 0.2
    finishes: bool = False


@dataclass(frozen=True)
class Knob:
    """One dimension of the hyperparameter search space.

    Attributes:
        name: The key of the setting.
        values: The candidate values, ordered so that neighbours are similar.
        default: The value that a trial without the key is equivalent to, if `Model.defaults` has none.
        applies: Returns whether to search it for the given examples. None searches it for all.
    """

    name: str
    values: Sequence[Any]
    default: Any = None
    applies: Callable[[Examples], bool] | None = None


class Model(ABC):
    """A model family, registered with `podium_models`.

    Import the training library inside `fit`, so that only worker processes load it.

    Attributes:
        defaults: The default settings.
        setting_types: The valid keys of `[settings.NAME]` besides `ENGINE_SETTING_TYPES`, each with a type
            from `podium.settings` or any other that pydantic validates. None accepts every key.
        knobs: The search space, most important setting first.
        pilot_settings: Settings that bound its work. On large data, a first trial with them runs on a sample,
            and its time sets the row counts of later trials. None gives the model no such trial.
        scale_factors: Multipliers of settings that make a trial slower and more accurate, such as
            {"epochs": 2}. While time remains, the ensemble's members are trained again with them applied.
        default: Whether it runs when the task has no `models` key.
        requires: Optional modules, each with the extra that installs it, such as {"torch": "deep"}.
        libraries: The modules that `fit` and `export` import. A run stops before training if one fails.
        preload: Modules that workers import while the task is read. Use it only if most runs use the model.
        needs: The name of an operator that must finish before the model trains.
        distributes: Whether `fit` can train on `Effort.cluster`. Other models get a sample of the rows if
            they exceed the memory of one worker.
        is_additive: Whether its time to predict is proportional to the setting "rounds". Under a latency
            limit, such a model can be trained to imitate the ensemble.
        is_random: Whether the result depends on the seed. If not, its search ends when `knobs` is exhausted.
        averages_refits: Whether a fit without validation rows is as reliable as a fold's. In spare time, a
            member then gets such fits on all rows, with new seeds, which are averaged with its folds.
        stacks: Whether it may train on other models' scores, at the higher levels of a stack.
        supports_monotone: Whether `fit` honours the task's `monotone`, as given by
            `podium.monotone.list_directions`. Other models are not applicable to such a task.
    """

    defaults: Settings = {}
    setting_types: SettingTypes | None = None
    knobs: Sequence[Knob] = ()
    pilot_settings: Settings | None = None
    scale_factors: Mapping[str, float] = {}
    default = True
    requires: Mapping[str, str] = {}
    libraries: Sequence[str] = ()
    preload: Sequence[str] = ()
    needs: str | None = None
    distributes = False
    is_additive = False
    is_random = True
    averages_refits = False
    stacks = False
    supports_monotone = False

    def unsuitable(self, examples: Examples) -> str | None:
        """Return the reason why the model is not applicable to `examples`, or None if it is applicable."""
        return None

    def find_serving_obstacle(self, name: str, registry: Registry) -> str | None:
        """Return why no bundle can load this model, which is `name` in `registry`, or None if one can."""
        return None

    def get_setting_types(self) -> SettingTypes | None:
        """Return `setting_types`. Override it where the keys come from a library."""
        return self.setting_types

    def normalize_settings(self, settings: Settings) -> Settings:
        """Return `settings` with each alias replaced by the key that `defaults` and `knobs` use.

        Args:
            settings: A table that may hold aliases.

        Returns:
            The same settings under canonical keys, so that the search leaves them fixed.
        """
        return settings

    def check_settings(self, settings: Settings, examples: Examples) -> None:
        """Check, before any training, that the task's settings can be honoured on these examples.

        Args:
            settings: The task's `[settings.NAME]`, normalized, with valid keys and types.
            examples: The training examples.

        Raises:
            InputError: A setting does not apply. The engine adds the model's name to the message.
        """
        return

    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        """Return the preset configurations for `examples`. The default is one that uses `defaults`."""
        return [Recipe()]

    def list_stack_recipes(self, examples: Examples) -> Sequence[Recipe]:
        """Return the presets for a higher stack level, whose features are scores. See `stacks`."""
        return self.portfolio(examples)

    def accepts(self, feature: Feature, settings: Settings) -> bool:
        """Return whether the feature matrix of a trial with `settings` should include `feature`."""
        return True

    @abstractmethod
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        """Train on one fold, and return the best model so far by the deadline.

        Args:
            train: The training data.
            valid: The data for early stopping. None in a refit, where `settings["rounds"]` applies instead.
            settings: `defaults`, overridden by the trial's settings.
            effort: The deadline, thread count, memory limit and seed.

        Returns:
            The fitted model.
        """
