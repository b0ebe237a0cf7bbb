"""The sequence of feature stages, each of which an operator builds on the previous one."""

import math
from functools import partial

from podium.arrays import compute_digest
from podium.effort import Effort
from podium.engine.context.feature_stage import FIRST_STAGE_KEY, FeatureStage
from podium.engine.context.job import Job
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.context.split import Split
from podium.engine.features.operators import (
    PREPARATION_STAGE,
    build_next_stage,
    extend_stage,
    get_applicable_operators,
    run_operator,
)
from podium.isolation import isolate_failure
from podium.registry import Registry


class FeaturePipeline:
    """The stages that are built, and the operators that are still to run.

    A search or a replay advances it with `create_job`; other callers use `run_operators`.

    Args:
        first_stage: The result of `build_first_stage`.
        registry: Supplies the operators.

    Attributes:
        stages: The stages by store key, oldest first.
        latest_key: The store key of the newest stage.
        pending_operators: The operators that have not finished, by name, in running order.
        applied_operators: The names of the operators that have finished.
    """

    def __init__(self, first_stage: FeatureStage, registry: Registry) -> None:
        self.stages = {FIRST_STAGE_KEY: first_stage}
        self.latest_key = FIRST_STAGE_KEY
        operators = get_applicable_operators(first_stage.known.examples, registry)
        self.pending_operators = {name: operator for name, operator in operators.items() if operator.stage}
        self.applied_operators = operators.keys() - self.pending_operators.keys()

    @property
    def latest_stage(self) -> FeatureStage:
        """The newest stage."""
        return self.stages[self.latest_key]

    @property
    def is_preparing(self) -> bool:
        """Whether prepared columns are pending, which will make all earlier trials obsolete."""
        return any(operator.stage == PREPARATION_STAGE for operator in self.pending_operators.values())

    def compute_next_key(self, *parts: object) -> str:
        """Return the store key of the stage that `parts`, such as an operator's name, add to the newest."""
        return f"stage-{compute_digest(self.latest_key, *parts)}"

    def add_stage(self, stage: FeatureStage) -> None:
        """Append `stage`, which the pending operator `stage.name` built."""
        self.latest_key = self.compute_next_key(stage.name)
        self.stages[self.latest_key] = stage
        self.applied_operators.add(stage.name)
        del self.pending_operators[stage.name]

    def skip_operator(self, name: str) -> None:
        """Remove the pending operator `name` without running it."""
        del self.pending_operators[name]

    def create_job(self, name: str, limits: JobLimits | RecordedLimits) -> Job:
        """Return the job that runs the pending operator `name` within `limits`, and appends its stage."""
        function = partial(build_next_stage, name, self.latest_key, limits)
        key = self.compute_next_key(name)
        return Job(key, f"features: {name}", function, self.add_stage, threads=limits.threads)

    def run_operators(self, split: Split, effort: Effort, max_stage: float = math.inf) -> FeatureStage:
        """Run the pending operators in this process. One that fails is logged and skipped.

        Args:
            split: The folds of the examples.
            effort: Its remaining time is divided in proportion to `Operator.share`.
            max_stage: The highest `Operator.stage` to run.

        Returns:
            The newest stage.
        """
        fractions = {
            name: operator.share
            for name, operator in self.pending_operators.items()
            if operator.stage <= max_stage
        }
        for index, (name, fraction) in enumerate(fractions.items()):
            operator_effort = effort.share(fraction / sum(list(fractions.values())[index:]))
            with isolate_failure(effort.registry, "operators", name):
                proposal = run_operator(name, self.latest_stage.known, split, operator_effort)
                entry = proposal, RecordedLimits.from_effort(operator_effort)
                self.add_stage(extend_stage(self.latest_stage, name, entry, effort.registry))
            self.pending_operators.pop(name, None)
        return self.latest_stage
