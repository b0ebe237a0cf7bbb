"""Selects a task's operators, and runs one of them."""

from podium.effort import Effort
from podium.engine.context.feature_cache import RecordedProposal
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.context.run_context import RunContext
from podium.engine.context.split import Split
from podium.engine.features.proposal_checks import add_checked_proposal, check_steps_registered
from podium.engine.features.settings import check_model_settings, get_enabled
from podium.examples import Examples
from podium.features import FeatureSet, Operator, Proposal, Trying
from podium.isolation import isolate_failure
from podium.registry import Registry

PREPARATION_STAGE = 1
"""The `Operator.stage` of operators that add prepared columns, such as history or text."""


def get_applicable_operators(examples: Examples, registry: Registry) -> dict[str, Operator]:
    """Return the enabled operators of `registry` that apply to `examples`, by name, in running order."""
    enabled = get_enabled("operators", examples.task, registry)
    applicable = {}
    for name, operator in sorted(enabled.items(), key=lambda pair: pair[1].stage):
        with isolate_failure(registry, "operators", name):
            if operator.applies(examples):
                applicable[name] = operator
    return applicable


def run_operator(name: str, known: FeatureSet, split: Split, effort: Effort) -> Proposal:
    """Return an operator's proposal.

    Args:
        name: The operator's registered name.
        known: The features so far.
        split: Supplies the folds. The operator is given no audit row.
        effort: Its time, memory, threads and seed.
    """
    folds = [
        (split.exclude_audit_rows(fold.train), split.exclude_audit_rows(fold.valid)) for fold in split.folds
    ]
    trying = Trying(folds, known.examples.task.settings.get(name, {}), effort)
    return effort.registry.get("operators", name).propose(known, trying)


def build_first_stage(examples: Examples, split: Split, effort: Effort) -> FeatureStage:
    """Run the operators of stage 0, and check the models' settings against their features.

    Args:
        examples: The training examples.
        split: Their folds.
        effort: Shared by all of the operators.

    Raises:
        InputError: A model's setting does not apply to these examples or features.
    """
    domain = effort.registry.describe("domains", examples.task.kind)
    check_steps_registered(examples.steps, domain, effort.registry)
    known = FeatureSet(examples)
    for name, operator in get_applicable_operators(examples, effort.registry).items():
        if operator.stage == 0:
            with isolate_failure(effort.registry, "operators", name):
                proposal = run_operator(name, known, split, effort)
                known = add_checked_proposal(known, proposal, name, effort.registry)
    check_model_settings(get_enabled("models", examples.task, effort.registry), known, effort.registry)
    return FeatureStage("basic", known, RecordedLimits.from_effort(effort))


def build_next_stage(
    name: str, previous_key: str, limits: JobLimits | RecordedLimits, context: RunContext
) -> FeatureStage:
    """Run one operator as a job, or read its proposal from the feature cache.

    Args:
        name: The operator's registered name.
        previous_key: The store key of the stage that it extends.
        limits: The job's limits. A replay, which has recorded limits, does not use the cache.
        context: The run's context.
    """
    previous = context.get_stage(previous_key)

    def compute_proposal() -> RecordedProposal:
        effort = context.create_effort(limits)
        return run_operator(name, previous.known, context.split, effort), RecordedLimits.from_effort(effort)

    cache = context.feature_cache
    if cache is None or isinstance(limits, RecordedLimits):
        entry = compute_proposal()
    elif cached_entry := cache.get(name, previous.known, limits.seconds):
        entry = cached_entry
    else:
        entry = compute_proposal()
        cache.put(name, previous.known, limits.seconds, entry)
    return extend_stage(previous, name, entry, context.registry)


def extend_stage(
    previous: FeatureStage, name: str, entry: RecordedProposal, registry: Registry
) -> FeatureStage:
    """Return `previous` with the proposal in `entry`, which the operator `name` of `registry` made."""
    proposal, limits = entry
    known = add_checked_proposal(previous.known, proposal, name, registry)
    has_new_features = len(known.features) > len(previous.known.features)
    has_new_columns = has_new_features and registry.get("operators", name).stage == PREPARATION_STAGE
    return FeatureStage(name, known, limits, previous.data_version + has_new_columns)
