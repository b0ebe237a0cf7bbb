"""Evaluates a graph's nodes in one compiled call, as a program that is traced on a single row.

onnxruntime spends one to three microseconds on each node, however small its tensors are. With a copy of the
encoders and scalers for each fold, that overhead is most of the time for one row. In a batch, most of its
time goes to copying tensors that exceed the CPU cache, so a program evaluates a few rows at a time.
"""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from podium.arrays import Rows
from podium.compiled.row_builder import (
    Operand,
    ProgramBuilder,
    UnsupportedNodeError,
    Variable,
    require_support,
)
from podium.compiled.row_instructions import Opcode
from podium.compiled.row_kernels import BLOCK_LANE_COUNT
from podium.compiled.row_operators import (
    MAX_OPERAND_SIZE,
    TRANSLATED_OPERATORS,
    read_attributes,
    translate_node,
)
from podium.compiled.row_program import Encoder, RowProgram
from podium.compiled.stages import SessionStep, Stage, iterate_inputs, serialize_stage
from podium.onnx_graph import get_tensor_type

STRING_CACHE_SIZE = 1024
MAX_CACHED_LENGTH = 100


def trace_row_steps(
    model: onnx.ModelProto,
    sample: Rows,
    create_session: Callable[[bytes], Any],
    *,
    is_batch: bool = False,
    caches_strings: bool = False,
) -> list[Callable[[Rows], None]]:
    """Return steps that add the outputs of `model` to tensors with the shapes and types of `sample`.

    Row programs alternate with sessions for the nodes that they do not support. Their kernel must be loaded.

    Args:
        model: A graph that onnxruntime has executed on `sample`.
        sample: The graph's inputs, for a single row.
        create_session: Returns an `onnxruntime.InferenceSession` for a serialized model.
        is_batch: Whether the steps take any number of rows, along the first axis of each tensor.
        caches_strings: Whether a session that reads only single strings caches its outputs.

    Raises:
        UnsupportedNodeError: A program cannot exchange one of its tensors, for example a batch's tensor
            that has no axis of rows.
    """
    tensors = dict(sample)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    initializer_names = set(constants)
    nodes = list(model.graph.node)
    string_names = _find_string_processing(nodes, sample)
    steps: list[Callable[[Rows], None]] = []

    def select_outputs(names: Collection[str]) -> list[str]:
        needed = {tensor.name for tensor in model.graph.output}.union(*map(iterate_inputs, nodes))
        return [name for name in names if name in needed]

    # The strings are processed first, so that one program can follow.
    leading_nodes, nodes = _split_leading_nodes(nodes, string_names, {*sample, *constants})
    while leading_nodes or nodes:
        tracer = _Tracer(tensors, constants, BLOCK_LANE_COUNT if is_batch else 1)
        if leading_nodes:
            session_nodes, leading_nodes = leading_nodes, []
        else:
            session_nodes, nodes = tracer.trace_nodes(nodes, string_names)
        read_names = [name for node in session_nodes for name in iterate_inputs(node)]
        shared_names = [name for name in read_names if name in constants and name not in initializer_names]
        outputs = [*select_outputs(tracer.results), *(name for name in read_names if name in tracer.results)]
        if outputs or shared_names:
            operands = {
                name: tracer.results.get(name, constants.get(name)) for name in outputs + shared_names
            }
            steps.append(RowProgram(tracer.builder, tracer.inputs, tracer.encoders, operands))
            steps[-1](tensors)
        if outputs := select_outputs([name for node in session_nodes for name in node.output]):
            inputs = {
                name: helper.make_tensor_value_info(name, get_tensor_type(tensors[name].dtype), None)
                for name in read_names
                if name in tensors
            }
            step = SessionStep(create_session(serialize_stage(model, Stage(session_nodes, outputs), inputs)))
            reads_strings = all(_is_single_string(tensors[name]) for name in step.inputs)
            steps.append(_cache_outputs(step) if reads_strings and caches_strings else step)
            steps[-1](tensors)
    return steps


def _is_single_string(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.shape == (1,) and isinstance(values[0], str)


def _cache_outputs(step: SessionStep) -> Callable[[Rows], None]:
    """Return `step`, which reads only single strings, with a cache, since most columns have few values."""

    @lru_cache(STRING_CACHE_SIZE)
    def compute_outputs(*strings: str) -> Rows:
        tensors = {name: np.array([text], object) for name, text in zip(step.inputs, strings, strict=True)}
        step(tensors)
        return {name: values for name, values in tensors.items() if name not in step.inputs}

    def add_outputs(tensors: Rows) -> None:
        inputs = [tensors[name] for name in step.inputs]
        if all(_is_single_string(values) and len(values[0]) <= MAX_CACHED_LENGTH for values in inputs):
            outputs = compute_outputs(*(values[0] for values in inputs))
            tensors.update({name: values.copy() for name, values in outputs.items()})
        else:
            step(tensors)

    return add_outputs


def _find_string_processing(nodes: list[onnx.NodeProto], sample: Rows) -> set[str]:
    """Return the outputs of the nodes that transform the strings of `sample`, and of the nodes between them.

    Those in between compute a few indices, so one session for all is faster than alternating with programs.
    """
    strings = {
        name for name, values in sample.items() if isinstance(values, np.ndarray) and values.dtype == object
    }
    descendants: set[str] = set()
    selected: set[str] = set()
    for node in nodes:
        if node.op_type != "LabelEncoder" and not strings.isdisjoint(node.input):
            selected.update(node.output)
            if node.op_type not in ("Cast", "RegexFullMatch", "Shape", "Equal"):
                strings.add(node.output[0])
        if node.output[0] in selected or not descendants.isdisjoint(node.input):
            descendants.update(node.output)
    for node in reversed(nodes):
        if not selected.isdisjoint(node.output):
            selected.update(descendants.intersection(node.input))
    return selected


def _split_leading_nodes(
    nodes: list[onnx.NodeProto], output_names: set[str], available_names: set[str]
) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Return the nodes of `output_names` that need only each other and `available_names`, and the others."""
    leading_nodes, other_nodes = [], []
    for node in nodes:
        if node.output[0] in output_names and available_names.issuperset(iterate_inputs(node)):
            leading_nodes.append(node)
            available_names.update(node.output)
        else:
            other_nodes.append(node)
    return leading_nodes, other_nodes


class _Tracer:
    """Translates as many nodes as one program can evaluate.

    Attributes:
        builder: The program so far.
        inputs: The numeric tensors that it reads, by name.
        encoders: Its string look-ups.
        results: The outputs of the translated nodes, by name.
    """

    def __init__(self, tensors: Rows, constants: Rows, lane_count: int) -> None:
        self.builder = ProgramBuilder(lane_count)
        self.inputs: dict[str, Variable] = {}
        self.encoders: list[Encoder] = []
        self._input_size = 0
        self.results: dict[str, Operand] = {}
        self._tensors = tensors
        self._constants = constants

    def trace_nodes(
        self, nodes: list[onnx.NodeProto], excluded_names: set[str]
    ) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
        """Return those of `nodes` that a session evaluates after the program, and those that remain.

        A node with an output in `excluded_names` is not translated.
        """
        session_nodes, remaining_nodes = [], []
        session_names: set[str] = set()
        pending_names: set[str] = set()
        for node in nodes:
            names = set(iterate_inputs(node))
            reads_session = not session_names.isdisjoint(names)
            # An Identity after the last session would cost one more step.
            is_translated = node.op_type in TRANSLATED_OPERATORS and not (
                reads_session and node.op_type == "Identity"
            )
            is_translated &= excluded_names.isdisjoint(node.output)
            if not pending_names.isdisjoint(names) or (is_translated and reads_session):
                remaining_nodes.append(node)
                pending_names.update(node.output)
                continue
            try:
                require_support(is_translated)
                self._trace_node(node)
            except UnsupportedNodeError:
                session_nodes.append(node)
                session_names.update(node.output)
        return session_nodes, remaining_nodes

    def _trace_node(self, node: onnx.NodeProto) -> None:
        if node.op_type == "LabelEncoder" and _is_single_string(self._tensors.get(node.input[0])):
            result: Operand = self._trace_encoder(node)
        else:
            require_support(all(node.input))
            result = translate_node(self.builder, node, list(map(self._get_operand, node.input)))
        self.results[node.output[0]] = result
        if not isinstance(result, Variable):
            self._constants[node.output[0]] = result

    def _trace_encoder(self, node: onnx.NodeProto) -> Variable:
        """Look a string up in a dict, which is faster than passing it to onnxruntime."""
        attributes = read_attributes(node)
        require_support(attributes.keys() == {"keys_tensor", "values_tensor", "default_tensor"})
        keys, values = attributes["keys_tensor"].tolist(), attributes["values_tensor"]
        codes = dict(zip(keys, values.tolist(), strict=True))
        require_support(len(codes) == len(keys))
        # The codes follow the other inputs, latest first.
        variable = self.builder.add_instruction(Opcode.LOAD, [], (1,), values.dtype, ~len(self.encoders))
        self.encoders.insert(0, (node.input[0], codes, attributes["default_tensor"].item()))
        return variable

    def _get_operand(self, name: str) -> Operand:
        for operands in (self._constants, self.results):
            if name in operands:
                return operands[name]
        if name not in self.inputs:
            values = self._tensors[name]
            require_support(values.size <= MAX_OPERAND_SIZE)
            self.inputs[name] = self.builder.add_instruction(
                Opcode.LOAD, [], values.shape, values.dtype, self._input_size
            )
            self._input_size += values.size
        return self.inputs[name]
