"""The operator that proposes history-to-candidate matches as features, and prepares sequences for DIN."""

from typing import TYPE_CHECKING, override

import numpy as np

from podium.arrays import Array
from podium.examples import Examples
from podium.expressions import Column
from podium.features import Feature, FeatureSet, Operator, Proposal, Trying
from podium.settings import SettingTypes
from podium_ctr.behaviour import columns
from podium_ctr.task import CtrTask
from podium_table.candidates import CROSS_FITTED

if TYPE_CHECKING:
    from podium_ctr.behaviour.step import BehaviourStep


class BehaviourOperator(Operator):
    """Fits a `BehaviourStep` for a "ctr" task that has an event table."""

    stage = 1
    share = 0.15
    setting_types: SettingTypes = {}

    @override
    def applies(self, examples: Examples) -> bool:
        task = examples.task
        return isinstance(task, CtrTask) and any(
            table.time and not table.parent for table in task.tables.values()
        )

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        from podium_ctr.behaviour.fitting import fit_behaviour

        step = fit_behaviour(known.examples, trying.effort)
        return _build_proposal(step, known.examples) if step else Proposal([])


def _build_proposal(step: BehaviourStep, examples: Examples) -> Proposal:
    prepared = step.prepare({name: examples.columns[name] for name in step.reads})
    features = [
        Feature(
            f"{step.schema.history}: {name}", Column(columns.MATCHES, index), _get_feature_tags(step, index)
        )
        for index, name in enumerate(step.match_names)
        if _is_varying(prepared[columns.MATCHES][:, index])
    ]
    return Proposal(features, prepared, [step])


def _get_feature_tags(step: BehaviourStep, index: int) -> frozenset[str]:
    applies_by_tag = {
        "matches": index < step.summary_count,
        CROSS_FITTED: step.match_names[index] in step.cross_fitted,
    }
    return frozenset(tag for tag in applies_by_tag if applies_by_tag[tag])


def _is_varying(values: Array) -> bool:
    return bool(np.fmax.reduce(values) > np.fmin.reduce(values))
