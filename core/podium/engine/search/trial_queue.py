"""Orders the untried trials: the models' portfolios by priority, and then the sampler's proposals."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import copy
from dataclasses import replace
from importlib.util import find_spec
from operator import itemgetter

from podium.engine.context.feature_stage import FeatureStage
from podium.engine.features.settings import get_enabled
from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.engine.training.transforms import choose_features
from podium.engine.training.trial import Trial
from podium.errors import InputError, format_install_hint
from podium.examples import Examples
from podium.isolation import isolate_failure
from podium.models import Model, Recipe, Settings
from podium.registry import Registry
from podium.samplers import Sampler

BASELINE_PRIORITY = 6
"""Recipes up to this priority run before a feature search that would take the only core."""
PRUNING_PENALTY = 25
"""Added to the priority of a model's recipes for each of its dropped trials."""
SAMPLER_PRIORITY = 150
"""Recipes above this priority run after the sampler's proposals."""
SCALING_PRIORITY = 70
"""The priority of training a member again with its model's `scale_factors`."""
SCALING_TIME_MARGIN = 1.5
"""A member is scaled up only if this multiple of the new trial's expected time remains."""
MIN_SCALED_WEIGHT = 0.1
SCALED_SEED_OFFSET = 1000
MIN_SCALING_RATIO = 1.2
MAX_PROMOTION = 0.7
"""The priority of a model's recipes is lowered by this fraction of itself, times the model's weight."""
MIN_PROMOTED_PRIORITY = BASELINE_PRIORITY + 2
MIN_COMPARED_MODELS = 3
"""The weights say little about a model until this many models have ended a trial."""
RETRIED_TRIAL_COUNT = 3


class TrialQueue:
    """The candidate trials on one feature stage. A lower priority value, from `Recipe.rank`, runs first.

    Call `set_stage` before any other method.

    Args:
        leaderboard: The trials so far. The queue only reads it.
        registry: Supplies the models.
        sampler: Proposes settings beyond the portfolios, unless the task names another.

    Attributes:
        stage_key: The store key of `stage`.
        stage: The stage of new trials.
        models: The applicable models, by name.
        inapplicable_models: The reason that each other enabled model cannot run, by name.
        portfolio: The name of the model, and the recipe, for all recipes of `models`.
    """

    stage_key: str
    stage: FeatureStage

    def __init__(self, leaderboard: Leaderboard, registry: Registry, sampler: Sampler) -> None:
        self.models: dict[str, Model] = {}
        self.inapplicable_models: dict[str, str] = {}
        self.portfolio: list[tuple[str, Recipe]] = []
        self._leaderboard = leaderboard
        self._registry = registry
        self._task = leaderboard.examples.task
        self._sampler = sampler
        self._retries: list[Trial] = []
        self._proposals: dict[str, tuple[object, Settings | None]] = {}

    def set_stage(self, stage_key: str, stage: FeatureStage, applied_operators: Collection[str]) -> None:
        """Direct new trials to a stage.

        Args:
            stage_key: Its store key.
            stage: The stage.
            applied_operators: The names of the finished operators, for `Model.needs`.

        Raises:
            InputError: A model that the task names needs an extra that is not installed.
        """
        self.stage_key = stage_key
        self.stage = stage
        self.models = {}
        self.portfolio = []
        for name, model in self._get_enabled_models().items():
            recipes: list[Recipe] = []
            with isolate_failure(self._registry, "models", name):
                try:
                    reason = _find_unmet_requirement(name, model, stage.known.examples, applied_operators)
                    list_recipes = model.portfolio if stage.level == 1 else model.list_stack_recipes
                    recipes = [] if reason else list(list_recipes(stage.known.examples))
                except Exception as error:
                    reason = f"it failed: {error!r}"
                    raise
            if reason:
                self.inapplicable_models[name] = reason
                continue
            self.inapplicable_models.pop(name, None)
            self.models[name] = model
            self.portfolio += [(name, recipe) for recipe in recipes]

    def retry_top_trials(self) -> None:
        """Queue the settings of the ensemble's main members on the current stage, after the baselines."""
        self._retries = [
            record.trial
            for record in self._leaderboard.get_top_trials()[:RETRIED_TRIAL_COUNT]
            if not record.trial.is_pilot
        ]

    def iterate_trials(self, available_seconds: float) -> Iterator[Trial]:
        """Yield the untried trials in order of priority, given `available_seconds` for each fold."""
        untried = sorted([*self._list_untried(), *self._scale_members(available_seconds)], key=itemgetter(0))
        yield from (trial for priority, trial in untried if priority <= SAMPLER_PRIORITY)
        yield from self._sample_trials()
        yield from (trial for priority, trial in untried if priority > SAMPLER_PRIORITY)

    def has_recipes(self, max_priority: float = SAMPLER_PRIORITY) -> bool:
        """Return whether an untried recipe has a priority of at most `max_priority`."""
        return any(priority <= max_priority for priority, _ in self._list_untried())

    def get_history(self, model: str) -> list[TrialRecord]:
        """Return the trials of `model` that have the current stack level and data version."""
        return [
            record
            for record in self._leaderboard.records.values()
            if record.trial.model == model
            and record.stage.level == self.stage.level
            and record.stage.data_version == self.stage.data_version
        ]

    def _list_untried(self) -> list[tuple[float, Trial]]:
        candidates = [
            (BASELINE_PRIORITY + 1.0, replace(trial, stage_key=self.stage_key))
            for trial in self._retries
            if trial.model in self.models
        ]
        weight_by_model = self._sum_model_weights()
        for name, recipe in self.portfolio:
            settings = {**recipe.settings, **self._get_fixed_settings(name)}
            trial = Trial(name, settings, self.stage_key, recipe.share, recipe.finishes)
            priority = _promote_rank(recipe.rank, weight_by_model[name]) + self._compute_penalty(trial)
            candidates.append((priority, trial))
        return [
            (priority, trial)
            for priority, trial in sorted(candidates, key=itemgetter(0))
            if self._is_reliable(trial.model) and not (self._is_redundant(trial) or self._is_duplicate(trial))
        ]

    def _sum_model_weights(self) -> defaultdict[str, float]:
        """Return each model's weight in the ensemble, or zeros where it must not affect the order."""
        weights: defaultdict[str, float] = defaultdict(float)
        compared_count = sum(
            any(record.status != "unfinished" for record in self.get_history(name)) for name in self.models
        )
        # With `trials`, the order must not depend on which trials have finished.
        if compared_count >= MIN_COMPARED_MODELS and self._task.trials is None:
            for record, weight in self._leaderboard.weights.items():
                weights[record.trial.model] += weight
        return weights

    def _get_enabled_models(self) -> dict[str, Model]:
        if self.stage.level == 1:
            return get_enabled("models", self._task, self._registry)
        models = self._registry.all("models", self._task.kind)
        return {
            name: model for name, model in models.items() if model.stacks and name not in self._task.exclude
        }

    def _get_fixed_settings(self, name: str) -> Settings:
        """Return the task's settings for the model `name`, with library aliases resolved."""
        return self.models[name].normalize_settings(self._task.settings.get(name, {}))

    def _is_redundant(self, trial: Trial) -> bool:
        """Return whether `trial` already ran on this feature set, or got zero weight on an earlier one."""
        model = self.models[trial.model]

        def count_features(stage: FeatureStage) -> int:
            return len(choose_features(stage.known.features, model, {**model.defaults, **trial.settings}, 0))

        return any(
            (record.status != "unfinished" and record not in self._leaderboard.weights)
            or count_features(record.stage) == count_features(self.stage)
            for record in self.get_history(trial.model)
            if record.trial.recipe_hash == trial.recipe_hash
        )

    def _is_duplicate(self, trial: Trial) -> bool:
        """Return whether a stack trial differs from an earlier one only in tags that exclude no feature."""
        model = self.models[trial.model]

        def resolve_tags(settings: Settings) -> Settings:
            settings = {**model.defaults, **settings}
            return {**settings, "without": choose_features(self.stage.known.features, model, settings, 0)}

        return self.stage.level > 1 and any(
            resolve_tags(record.trial.settings) == resolve_tags(trial.settings)
            for record in self.get_history(trial.model)
        )

    def _is_reliable(self, model: str) -> bool:
        statuses = [record.status for record in self.get_history(model)]
        return statuses.count("failed") <= statuses.count("done")

    def _compute_penalty(self, trial: Trial) -> int:
        history = self.get_history(trial.model)
        is_repeat = any(record.trial.recipe_hash == trial.recipe_hash for record in history)
        return PRUNING_PENALTY * (sum(record.status == "dropped" for record in history) + is_repeat)

    def _scale_members(self, available_seconds: float) -> Iterator[tuple[float, Trial]]:
        """Yield slower and more accurate versions of the members, each after its priority."""
        if self._task.trials is not None or self.stage.level > 1:
            return
        for record in self._leaderboard.get_top_trials():
            name = record.trial.model
            if (
                record.trial.is_pilot
                or name not in self.models
                or self._leaderboard.weights.get(record, 0) < MIN_SCALED_WEIGHT
            ):
                continue
            model = self.models[name]
            fixed = self._get_fixed_settings(name)
            scaled, cost_ratio = _scale_settings(model, record.trial.settings, fixed)
            seconds = SCALING_TIME_MARGIN * cost_ratio * record.fold_seconds
            settings = {**record.trial.settings, **scaled}
            if model.is_random and "seed" not in fixed:
                settings["seed"] = settings.get("seed", 0) + SCALED_SEED_OFFSET
            trial = Trial(name, settings, record.trial.stage_key, budget_fraction=0.5)
            is_current = record in self.get_history(name) and self._is_reliable(name)
            if (
                scaled
                and is_current
                and seconds < available_seconds
                and trial.key not in self._leaderboard.records
            ):
                yield _promote_rank(SCALING_PRIORITY, self._sum_model_weights()[name]), trial

    def _sample_trials(self) -> Iterator[Trial]:
        """Yield one proposal per model, ordered so that models get time in proportion to their weight."""

        def compute_seconds_per_weight(name: str) -> float:
            history = self.get_history(name)
            weight = sum(self._leaderboard.weights.get(record, 0) for record in history)
            return sum(record.fold_seconds * len(record.started_folds) for record in history) / (
                weight + 0.03
            )

        for name in sorted(filter(self._is_reliable, self.models), key=compute_seconds_per_weight):
            history = [record for record in self.get_history(name) if not record.trial.is_pilot]
            if self.models[name].knobs and (
                scored := [record for record in history if record.relative_loss < math.inf]
            ):
                best = min(scored, key=lambda record: record.relative_loss).trial
                # An idle worker asks again at every poll, so a proposal is kept until the history changes.
                state = [(record.trial.key, record.relative_loss) for record in history]
                if self._proposals.get(name, (None,))[0] != state:
                    self._proposals[name] = state, self._sample_settings(name, history)
                if (settings := self._proposals[name][1]) is not None:
                    yield Trial(name, settings, self.stage_key, best.budget_fraction)

    def _sample_settings(self, name: str, history: list[TrialRecord]) -> Settings | None:
        """Return the sampler's proposal for the model `name`, given its trials `history`."""
        model = self.models[name]
        knobs = [knob for knob in model.knobs if not knob.applies or knob.applies(self.stage.known.examples)]
        if len(knobs) < len(model.knobs):
            model = copy(model)
            model.knobs = knobs
        tried = [record.trial.settings for record in history]
        losses = [record.relative_loss for record in history]
        fixed = self._get_fixed_settings(name)
        if self._task.sampler is None:
            return self._sampler.sample_settings(model, tried, losses, fixed)
        with isolate_failure(self._registry, "samplers", self._task.sampler):
            sampler = self._registry.get("samplers", self._task.sampler)
            if (proposal := sampler.sample_settings(model, tried, losses, fixed)) is not None:
                # plan.json stores the settings, so NumPy's scalars become JSON values.
                text = json.dumps({**proposal, **fixed}, default=lambda value: value.tolist())
                # A repeat would start a fold of a finished trial.
                return None if (settings := json.loads(text)) in tried else settings
        return None


def _promote_rank(rank: float, weight: float) -> float:
    """Return the priority of a trial with `rank`, whose model has `weight` in the ensemble."""
    return min(rank, max(rank * (1 - MAX_PROMOTION * weight), MIN_PROMOTED_PRIORITY))


def _scale_settings(model: Model, settings: Settings, fixed: Settings) -> tuple[Settings, float]:
    """Return the values that `model.scale_factors` changes, and the ratio by which they raise the cost.

    A value stays within the range of its knob, and one that is `fixed` is unchanged.
    """
    current = {**model.defaults, **settings}
    values_by_knob = {knob.name: knob.values for knob in model.knobs}
    scaled = {}
    cost_ratio = 1.0
    for name, factor in model.scale_factors.items():
        if name in fixed or not current.get(name):
            continue
        value = current[name] * factor
        if values := values_by_knob.get(name):
            value = min(value, max(values)) if factor > 1 else max(value, min(values))
        ratio = value / current[name] if factor > 1 else current[name] / value
        if ratio >= MIN_SCALING_RATIO:
            scaled[name] = round(value) if isinstance(current[name], int) else float(f"{value:.3g}")
            cost_ratio += ratio - 1  # Each setting lengthens another part of the fit.
    return scaled, cost_ratio


def _find_unmet_requirement(
    name: str, model: Model, examples: Examples, applied_operators: Collection[str]
) -> str | None:
    if examples.task.monotone and not model.supports_monotone:
        return "it cannot keep the constraints of `monotone`"
    for module, extra in model.requires.items():
        if find_spec(module) is None:
            if name in (examples.task.models or ()):
                raise InputError(f"Model {name!r} in `models` needs {module}: {format_install_hint(extra)}.")
            return f"it needs {module}: {format_install_hint(extra)}"
    if model.needs and model.needs not in applied_operators:
        return f"it needs the features of operator {model.needs!r}"
    return model.unsuitable(examples)
