"""The operators that propose graph features to tabular models."""

from typing import override

import numpy as np

from podium.examples import Examples
from podium.expressions import Column
from podium.features import Feature, FeatureSet, Operator, Proposal, Trying
from podium.settings import SettingTypes
from podium_graph.data.nodes import ATTRIBUTES, DIFFUSED, STRUCTURE
from podium_graph.examples import NodeExamples, require_node_examples
from podium_graph.features.label_propagation import PropagationConfig

MAX_DIFFUSED_FEATURES = 32


class GraphOperator(Operator):
    """An operator without settings that applies only to graph tasks."""

    setting_types: SettingTypes = {}

    @override
    def applies(self, examples: Examples) -> bool:
        return isinstance(examples, NodeExamples)


def _build_features(examples: NodeExamples, block: str) -> list[Feature]:
    return [Feature(name, Column(block, index)) for index, name in enumerate(examples.column_names[block])]


class Structure(GraphOperator):
    """Proposes a node's own features, degrees and spectral embedding, and aggregates over its neighbors."""

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        examples = require_node_examples(known.examples)
        return Proposal([*_build_features(examples, ATTRIBUTES), *_build_features(examples, STRUCTURE)])


class Diffusion(GraphOperator):
    """Proposes features diffused over many hops, if the graph is homophilous. Otherwise they are noise."""

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        examples = require_node_examples(known.examples)
        if not examples.is_homophilous(np.union1d(*trying.folds[0])):
            return Proposal([])
        return Proposal(_build_features(examples, DIFFUSED)[:MAX_DIFFUSED_FEATURES])


class LabelPropagation(GraphOperator):
    """Proposes the class fractions around each node, which are fitted inside each fold."""

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        examples = require_node_examples(known.examples)
        return Proposal(PropagationConfig.from_examples(examples).build_features(examples.classes))
