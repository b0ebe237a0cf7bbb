"""Run an ONNX graph with its trees and kernel expansions compiled, and its other nodes in onnxruntime."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import onnx
from onnx import TensorProto, helper

from podium.arrays import Rows
from podium.compiled.expansion_parsing import Expansion, parse_expansions
from podium.compiled.gathers import replace_gathers
from podium.compiled.parsing import (
    TreeEnsemble,
    UnsupportedTreesError,
    count_trees,
    merge_ensembles,
    parse_tree_ensemble,
)
from podium.compiled.stages import (
    CompiledStep,
    SessionStep,
    Stage,
    map_sources,
    plan_stages,
    serialize_stage,
)
from podium.compiled.traced_stages import BatchStage, RowStage

MIN_TREE_COUNT = 16
"""For fewer trees, moving one row out of onnxruntime and back costs more than the kernels save."""
MIN_EVALUATION_COUNT = 1500
"""With fewer kernel values in a graph, onnxruntime is fast enough, and the outputs keep every bit."""
MIN_PROGRAM_ROWS = 4096
"""A program repays its tracing on about this many rows."""
EVALUATIONS_PER_TREE = 3
SAVED_TREE_ROWS_PER_SPLIT = 25
TREES_PER_SAVED_TREE_ROW = 40


def count_compilable_trees(model: onnx.ModelProto) -> int:
    """Return the number of trees that the kernels would evaluate. Kernel expansions count as equivalents."""
    tree_count = sum(count for node in model.graph.node if (count := count_trees(node)) >= MIN_TREE_COUNT)
    expansions = _select_expansions(model.graph, MIN_EVALUATION_COUNT).values()
    return tree_count + sum(expansion.evaluation_count for expansion in expansions) // EVALUATIONS_PER_TREE


def estimate_load_savings(model: onnx.ModelProto) -> int:
    """Return the time that the kernels save in loading `model`, as tree-rows scored by onnxruntime.

    onnxruntime's time to load a node grows with its trees times its splits: 12 seconds for 20,000 trees of
    30 splits, which the kernels load in 0.4 seconds.
    """
    return sum(
        len(attribute.ints) * (SAVED_TREE_ROWS_PER_SPLIT + tree_count // TREES_PER_SAVED_TREE_ROW)
        for node in model.graph.node
        if (tree_count := count_trees(node)) >= MIN_TREE_COUNT
        for attribute in node.attribute
        if attribute.name == "nodes_featureids"
    )


class CompiledRuntime:
    """The `Runtime` that matches onnxruntime: bit for bit on trees, and up to rounding on kernel expansions.

    Row programs also evaluate most other nodes, up to rounding. The first call that needs them traces
    them, if their kernel is loaded or cached. Construction calls `compile_kernels` if a node needs them.

    Args:
        model: The graph. It is not modified or retained.
        create_session: Returns an `onnxruntime.InferenceSession` for a serialized model.
        min_tree_count: Tree nodes with fewer trees stay in onnxruntime.
        min_evaluation_count: Kernel expansions stay in onnxruntime if a row has fewer kernel values in all.
        min_program_rows: A batch with fewer rows does not use row programs.
        caches_strings: Whether to cache the parts of a single row's strings. A run must not, since it
            measures latency by repeating one row.

    Attributes:
        compiled_node_count: The number of nodes that the kernels evaluate.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        create_session: Callable[[bytes], Any],
        min_tree_count: int = MIN_TREE_COUNT,
        min_evaluation_count: int = MIN_EVALUATION_COUNT,
        min_program_rows: int = MIN_PROGRAM_ROWS,
        caches_strings: bool = False,
    ) -> None:
        graph = model.graph
        compiled = [
            *_compile_tree_nodes(graph, max(min_tree_count, 1)),
            *_compile_loops(graph, min_evaluation_count),
        ]
        steps = {name: step for step in compiled for name in step.outputs}
        # An Identity after the last trees would cost one more session.
        aliases = map_sources(graph, lambda node: node.op_type == "Identity" and node.input[0] in steps)
        constants = {tensor.name for tensor in graph.initializer}
        available = {tensor.name: tensor for tensor in graph.input if tensor.name not in constants}
        self._inputs = list(available)
        self._outputs = {
            tensor.name.removeprefix("$"): aliases.get(tensor.name, tensor.name) for tensor in graph.output
        }
        self._stage_outputs = [name for name in self._outputs.values() if name not in steps]
        self._steps: list[Callable[[Rows], None]] = []
        self._row_steps: list[Callable[[Rows], None]] = []
        self._released_names: list[list[str]] = []
        self.compiled_node_count = len(steps)

        held_names = set(available)
        for stage in plan_stages(graph, steps, self._outputs.values()):
            if stage.outputs:
                serialized = serialize_stage(model, stage, available)
                session = create_session(replace_gathers(serialized))
                arguments = (serialized, SessionStep(session), create_session)
                self._steps.append(BatchStage(*arguments, min_program_rows))
                self._row_steps.append(RowStage(*arguments, caches_strings))
                available |= {tensor.name: _describe_tensor(tensor) for tensor in session.get_outputs()}
                held_names.update(stage.outputs)
                self._release_tensors(held_names, stage, stage.steps)
            for index, step in enumerate(stage.steps):
                self._steps.append(step)
                self._row_steps.append(step)
                for name in step.outputs:
                    available[name] = helper.make_tensor_value_info(name, TensorProto.DOUBLE, [None, None])
                held_names.update(step.outputs)
                self._release_tensors(held_names, stage, stage.steps[index + 1 :])

    def __call__(self, feed: Rows, /) -> Rows:
        """Return the graph's outputs, named without a `$` prefix. Extra keys in `feed` are ignored."""
        tensors = {name: feed[name] for name in self._inputs}
        if self._inputs and tensors[self._inputs[0]].shape[:1] == (1,):
            for step in self._row_steps:
                step(tensors)
        else:
            for step, released_names in zip(self._steps, self._released_names, strict=True):
                step(tensors)
                for name in released_names:
                    del tensors[name]
        # A row program's outputs are views of a buffer that is large, or that its next call overwrites.
        for name in self._stage_outputs:
            tensors[name] = tensors[name].copy()
        return {public: tensors[name] for public, name in self._outputs.items()}

    def _release_tensors(self, held_names: set[str], stage: Stage, later_steps: list[CompiledStep]) -> None:
        """After the latest step, free the tensors that neither `later_steps` nor later stages read."""
        names = held_names - stage.live_names - {name for step in later_steps for name in step.inputs}
        self._released_names.append(list(names))
        held_names -= names


class _TreeStep:
    """All compiled nodes that read one matrix, as one forest, so that the matrix is binned once."""

    def __init__(self, matrix: str, ensembles: dict[str, TreeEnsemble]) -> None:
        # Importing numba takes longer than a graph without trees takes to load.
        from podium.compiled.forest import CompiledForest

        self.inputs = [matrix]
        self.outputs = list(ensembles)
        self._score_matrix = CompiledForest(merge_ensembles(list(ensembles.values()))).score_matrix
        self._columns: dict[str, slice] = {}
        start = 0
        for name, ensemble in ensembles.items():
            self._columns[name] = slice(start, start + ensemble.target_count)
            start += ensemble.target_count

    def __call__(self, tensors: Rows) -> None:
        scores = self._score_matrix(tensors[self.inputs[0]])
        if len(self.outputs) == 1:
            tensors[self.outputs[0]] = scores
        else:
            for name, columns in self._columns.items():
                tensors[name] = scores[:, columns]


def _compile_tree_nodes(graph: onnx.GraphProto, min_tree_count: int) -> list[CompiledStep]:
    """Return a step for each matrix that supported tree nodes read."""
    constants = {tensor.name for tensor in graph.initializer}
    # All matrices of a stage are in memory at once, so each stays float32 until its forest converts it.
    uncast_names = map_sources(graph, _is_cast_to_double)
    nodes: defaultdict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in graph.node:
        if count_trees(node) >= min_tree_count:
            matrix = uncast_names.get(node.input[0], node.input[0])
            if matrix not in constants:
                nodes[matrix].append(node)
    steps: list[CompiledStep] = []
    for matrix, readers in nodes.items():
        ensembles = {}
        for node in readers:
            with suppress(UnsupportedTreesError):
                ensembles[node.output[0]] = parse_tree_ensemble(node)
        if ensembles:
            with suppress(UnsupportedTreesError):
                steps.append(_TreeStep(matrix, ensembles))
    return steps


def _select_expansions(graph: onnx.GraphProto, min_evaluation_count: int) -> dict[str, Expansion]:
    """Return all kernel expansions, or none if they are too small together."""
    expansions = parse_expansions(graph)
    evaluation_count = sum(expansion.evaluation_count for expansion in expansions.values())
    return expansions if evaluation_count >= min_evaluation_count else {}


def _compile_loops(graph: onnx.GraphProto, min_evaluation_count: int) -> list[CompiledStep]:
    """Return a step for each selected kernel expansion."""
    if not (expansions := _select_expansions(graph, min_evaluation_count)):
        return []
    from podium.compiled.expansion import ExpansionStep

    return [ExpansionStep(output, expansion) for output, expansion in expansions.items()]


def _is_cast_to_double(node: onnx.NodeProto) -> bool:
    return node.op_type == "Cast" and any(
        (attribute.name, attribute.i) == ("to", TensorProto.DOUBLE) for attribute in node.attribute
    )


def _describe_tensor(output: Any) -> onnx.ValueInfoProto:
    """Convert a session's output, whose type is a string such as `tensor(float)`, to a graph input."""
    is_sequence = output.type.startswith("seq(")
    element_type = TensorProto.DataType.Value(output.type.rpartition("(")[2].rstrip(")").upper())
    describe = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
    return describe(output.name, element_type, None)
