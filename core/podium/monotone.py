"""The task key `monotone`: which features a model constrains, and which it must not see.

A prediction is monotone in a column if the model is monotone in that column's own feature, and no other
feature depends on the column. Every later stage (links, fold means, blends) is non-decreasing.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from podium.arrays import sample_by_stride
from podium.examples import Examples
from podium.expressions import Column, Evaluator
from podium.features import Feature, Proposal

MAX_PROBE_ROWS = 1000


def list_directions(features: Sequence[Feature], examples: Examples) -> list[int]:
    """Return the constraint of each of `features` in the task of `examples`: 1, -1, or 0 for none."""
    return [
        examples.task.monotone.get(feature.source.name, 0) if isinstance(feature.source, Column) else 0
        for feature in features
    ]


def drop_derived_features(proposal: Proposal, examples: Examples) -> Proposal:
    """Return `proposal` without the features that derive from a constrained column.

    Args:
        proposal: An operator's result.
        examples: The examples that the operator received.
    """
    constrained = set(examples.task.monotone)
    if not constrained:
        return proposal
    if any(step.reads & constrained for step in proposal.steps):
        constrained |= proposal.columns.keys()
    examples = replace(examples, columns=examples.columns | proposal.columns)
    evaluator = Evaluator(examples.columns)
    # Only its fitted expression shows which columns a learner reads. The fitted values are discarded.
    rows = sample_by_stride(np.arange(len(examples)), MAX_PROBE_ROWS)
    features = [
        feature
        for feature, direction in zip(
            proposal.features, list_directions(proposal.features, examples), strict=True
        )
        if direction or constrained.isdisjoint(feature.fit(examples, rows, evaluator).expr.columns())
    ]
    return replace(proposal, features=features)
