"""Validates what a third-party operator proposes, so that a mistake is not reported as a model's failure."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from podium.arrays import Rows, take_rows
from podium.errors import InputError, suggest_name
from podium.examples import Examples
from podium.expressions import Expr, evaluate
from podium.features import Feature, FeatureSet, Proposal
from podium.manifest import Input
from podium.monotone import drop_derived_features
from podium.registry import Registry
from podium.steps import Step

SAMPLE_ROWS = 8


def add_checked_proposal(known: FeatureSet, proposal: Proposal, name: str, registry: Registry) -> FeatureSet:
    """Return `known` with `proposal`, which the operator `name` of `registry` made.

    Features that would break the task's `monotone` constraints are left out.

    Raises:
        InputError: A third-party operator's features cannot be trained on, or cannot be served.
    """
    if registry.entries["operators"][name].is_built_in:
        return known.add_proposal(drop_derived_features(proposal, known.examples), name)
    subject = registry.describe("operators", name)
    if not isinstance(proposal, Proposal) or not all(isinstance(f, Feature) for f in proposal.features):
        raise InputError(f"{subject} returned {proposal!r:.80}, expected Proposal([Feature(...), ...]).")
    check_steps_registered(proposal.steps, subject, registry)
    _check_columns(proposal, known.examples, subject)
    sample = take_rows(known.examples.columns | proposal.columns, slice(SAMPLE_ROWS))
    for feature in proposal.features:
        _check_feature(feature, sample, f"{subject}, feature {feature.name!r}")
    examples = _add_inputs(known.examples, proposal, subject, registry.get("operators", name).stage)
    features = [replace(feature, origin=subject) for feature in proposal.features]
    proposal = drop_derived_features(replace(proposal, features=features), examples)
    return replace(known, examples=examples).add_proposal(proposal, name)


def check_steps_registered(steps: Iterable[Step], subject: str, registry: Registry) -> None:
    """Raise InputError unless `registry` has each of `steps`, which `subject` created."""
    for step in steps:
        if (name := getattr(step, "name", None)) not in registry.get_names("steps"):
            step_type = type(step).__name__
            raise InputError(
                f"{subject} uses the step {step_type} with name={name!r}, which is not registered, so its "
                f"bundle could not be loaded. Return {{{step_type}.name: {step_type}}} from `podium_steps`."
            )


def _check_columns(proposal: Proposal, examples: Examples, subject: str) -> None:
    for name, values in proposal.columns.items():
        if not isinstance(values, np.ndarray) or values.shape[:1] != (len(examples),):
            raise InputError(
                f"{subject} gives column {name!r} as a {type(values).__name__} of shape {np.shape(values)}, "
                f"expected a NumPy array with {len(examples):,} rows."
            )
    if proposal.columns and not proposal.steps:
        raise InputError(
            f"{subject} adds the columns {list(proposal.columns)} with no step that computes them for new "
            "rows. Add a `Step` to `Proposal.steps`, or use `podium.adapters.FunctionOperator`."
        )
    available = {*examples.columns, *proposal.columns, *(column.name for column in examples.inputs)}
    for step in proposal.steps:
        for name in sorted(step.reads - available):
            raise InputError(
                f"{subject}, step {step.name!r}, reads {name!r}, which is not an input column. "
                f"{suggest_name(name, available)}"
            )


def _check_feature(feature: Feature, sample: Rows, subject: str) -> None:
    source = feature.source
    if not isinstance(source, Expr):
        if hasattr(source, "fit") and not (isinstance(source, type) or hasattr(source, "get_params")):
            return
        raise InputError(
            f"{subject}, has a source of type {type(source).__name__}, expected an expression such as "
            '`Column("a") / Column("b")` or a `Learner`. For pandas code, use '
            "`podium.adapters.FunctionOperator`, and for a transformer `TransformerOperator`."
        )
    for name in sorted(source.columns() - sample.keys()):
        raise InputError(
            f"{subject}, reads {name!r}, which is not an input column. {suggest_name(name, sample)}"
        )
    remedy = "A column of strings must be encoded with `Vocabulary`."
    try:
        values = evaluate(source, sample)
    except Exception as error:
        raise InputError(f"{subject}, cannot be computed: {error!r}. {remedy}") from error
    if values.dtype == object or values.ndim > 1:
        raise InputError(
            f"{subject}, gives {values.dtype} values of shape {values.shape}, expected one number for each "
            f"row. {remedy}"
        )


def _add_inputs(examples: Examples, proposal: Proposal, subject: str, stage: int) -> Examples:
    """Add to the request the all-distinct and constant columns that `proposal` reads."""
    names = set().union(*(step.reads for step in proposal.steps))
    for feature in proposal.features:
        names |= feature.source.columns() if isinstance(feature.source, Expr) else feature.reads
    added = []
    for name in sorted(names - {column.name for column in examples.inputs}):
        if name == examples.task.id:
            raise InputError(
                f"{subject} reads {name!r}, the task's `id`, which is never a feature. "
                "Copy the column under another name."
            )
        if (role := examples.roles.get(name)) in ("id", "constant"):
            if stage:
                # The test rows have been read by now, without this column.
                raise InputError(
                    f"{subject} reads {name!r}, which requests omit because its role is {role!r}. "
                    "Add it to the task's `categorical`, or set the operator's `stage` to 0."
                )
            added.append(Input(name=name, role=role))
    return replace(examples, inputs=[*examples.inputs, *added])
