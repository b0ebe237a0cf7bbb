"""The fixture of the conformance checks: a task prepared as the engine prepares it."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from podium.arrays import Array
from podium.decisions import Clock
from podium.effort import Effort
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.split import Split, make_split
from podium.engine.features.operators import build_first_stage, run_operator
from podium.engine.features.pipeline import FeaturePipeline
from podium.examples import Examples
from podium.features import FeatureSet
from podium.registry import Registry
from podium.task import Task, load_task

DEFAULT_BUDGET_SECONDS = 1.0
PREPARATION_SECONDS = 3.0
GRACE_SECONDS = 4.0


class ConformanceError(AssertionError):
    """A plugin component violates its contract. The message gives the remedy."""


def require_condition(condition: object, message: str) -> None:
    """Raise `ConformanceError` with `message` unless `condition` is true."""
    if not condition:
        raise ConformanceError(message)


def are_close(first: Array, second: Array, tolerance: float = 1e-6) -> bool:
    """Return whether `first` and `second` match in shape and within `tolerance`, with NaN equal to NaN."""
    return first.shape == second.shape and np.allclose(first, second, tolerance, tolerance, equal_nan=True)


class TaskFixture:
    """A task with its examples, split and features, each computed on first use.

    Args:
        task: A small task.
        registry: The plugins, including the one under test.
    """

    def __init__(self, task: Task, registry: Registry) -> None:
        self.task = task
        self.registry = registry

    @cached_property
    def examples(self) -> Examples:
        """The task's examples."""
        task = load_task(self.task, self.registry)
        return self.registry.get("domains", task.kind).load_examples(task, self.create_effort(30))

    @cached_property
    def split(self) -> Split:
        """The folds and the held-out rows, for seed 0."""
        return make_split(self.examples, self.registry, 0)

    @cached_property
    def base_features(self) -> FeatureSet:
        """The features of the stage 0 operators."""
        return self._first_stage.known

    @cached_property
    def _first_stage(self) -> FeatureStage:
        return build_first_stage(self.examples, self.split, self.create_effort())

    @cached_property
    def prepared_features(self) -> FeatureSet:
        """The features of stages 0 and 1, which add the columns from side tables and text."""
        pipeline = FeaturePipeline(self._first_stage, self.registry)
        return pipeline.run_operators(self.split, self.create_effort(PREPARATION_SECONDS), max_stage=1).known

    @property
    def train_rows(self) -> Array:
        """The training indices of the last fold, without the held-out rows."""
        return self.split.exclude_audit_rows(self.split.folds[-1].train)

    @property
    def held_out_rows(self) -> Array:
        """The held-out indices of the last fold. No component may read their targets."""
        valid = self.split.folds[-1].valid
        return valid[self.split.audit[valid]]

    def apply_operator(self, feature_set: FeatureSet, operator: str) -> FeatureSet:
        """Return `feature_set` extended by the proposal of the operator named `operator`."""
        return feature_set.add_proposal(
            run_operator(operator, feature_set, self.split, self.create_effort()), operator
        )

    def create_effort(self, seconds: float = DEFAULT_BUDGET_SECONDS) -> Effort:
        """Return an `Effort` whose deadline is `seconds` from now."""
        return Effort(time.time() + seconds, registry=self.registry)

    def corrupt_held_out_targets(self, examples: Examples) -> Examples:
        """Return a copy of `examples` in which the held-out targets are changed."""
        corrupted = (
            (examples.target + 1) % len(examples.classes) if examples.classes else examples.target[::-1]
        )
        return replace_targets(examples, np.where(self.split.audit, corrupted, examples.target))


def replace_targets(examples: Examples, target: Array) -> Examples:
    """Return a copy of `examples` with the [N] values `target`, and with `truth` changed to match."""
    return replace(examples, target=target, truth=np.where(target == examples.target, examples.truth, target))


def create_replay_effort(effort: Effort) -> Effort:
    """Return a copy of `effort` that replays its clock readings and decisions."""
    return replace(effort, now=Clock(effort.now.ticks, effort.now.decisions))


def require_deadline(name: str, job: Callable[[Effort], object], fixture: TaskFixture) -> None:
    """Run `job` with a 0.1 s budget from `fixture`, and fail the component `name` if it overruns."""
    effort = fixture.create_effort(0.1)
    job(effort)
    require_condition(
        (overrun_seconds := time.time() - effort.deadline) < GRACE_SECONDS,
        f"{name} ran {overrun_seconds:.1f} s past its deadline, expected less than {GRACE_SECONDS:g} s. "
        "Call `effort.should_stop` in its loops, and return the best result so far.",
    )
