"""A served ONNX file that has no bundle."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, override

import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from podium.arrays import Rows
from podium.errors import InputError
from podium.manifest import Tensor
from podium_serve.models.batching import ResultCallback, call_or_return_error, create_deadline_error
from podium_serve.models.served_model import ServedModel
from podium_serve.wire.graph_signature import GraphSignature

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(float16)": "float16",
    "tensor(string)": "object",
    "tensor(bool)": "bool",
    **{f"tensor({kind}{bits})": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class OnnxModel(ServedModel):
    """Executes each request by itself, since an arbitrary graph may mix the rows of a batch.

    Args:
        name: The model's name.
        version: Its version, as a decimal number.
        file: Its ONNX file.
        threads: The number of threads per request.

    Raises:
        InputError: An input or an output has a type that the protocol lacks.
    """

    platform = "onnxruntime_onnx"

    def __init__(self, name: str, version: str, file: Path, threads: int) -> None:
        model = onnx.load(file)
        _remove_zip_maps(model.graph)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its error messages are not JSON lines, and may quote a request's values.
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        signature = GraphSignature(
            [_describe_argument(file, argument) for argument in self._session.get_inputs()],
            [_describe_argument(file, argument) for argument in self._session.get_outputs()],
        )
        super().__init__(name, version, signature)
        self._executor = ThreadPoolExecutor(thread_name_prefix="score")

    @override
    def submit_rows(
        self,
        rows: Rows,
        output_names: Sequence[str],
        is_active: Callable[[], bool],
        on_result: ResultCallback,
    ) -> None:
        score = partial(self._score_rows, rows, output_names, is_active)
        self._executor.submit(lambda: on_result(call_or_return_error(score)))

    def _score_rows(self, rows: Rows, output_names: Sequence[str], is_active: Callable[[], bool]) -> Rows:
        if not is_active():
            raise create_deadline_error("a request")
        try:
            return dict(zip(output_names, self._session.run(output_names, rows), strict=True))
        except InvalidArgument as error:
            raise InputError(f"Model {self.name!r} rejected its inputs: {error}") from error


def _remove_zip_maps(graph: onnx.GraphProto) -> None:
    """Return class probabilities as [N, K]. Converters wrap them in maps, which the protocol lacks."""
    outputs = {output.name: output for output in graph.output}
    for node in graph.node:
        if node.op_type == "ZipMap" and (name := node.output[0]) in outputs:
            class_count = sum(len(labels.ints) + len(labels.strings) for labels in node.attribute)
            node.CopyFrom(onnx.helper.make_node("Identity", node.input[:], [name]))
            outputs[name].CopyFrom(
                onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, class_count])
            )


def _describe_argument(file: Path, argument: Any) -> Tensor:
    if argument.type not in _DTYPES:
        raise InputError(
            f"{file}: {argument.name!r} has the type {argument.type}. Export it as a plain tensor."
        )
    shape = [size if isinstance(size, int) else -1 for size in argument.shape]
    return Tensor(name=argument.name, dtype=_DTYPES[argument.type], shape=shape)
