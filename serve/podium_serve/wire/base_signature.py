"""The tensors that a served model accepts and returns, and when one model can replace another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from podium.arrays import Rows
from podium.errors import InputError, suggest_name
from podium.manifest import Tensor
from podium_serve.wire.messages import Message
from podium_serve.wire.tensors import get_datatype


class BaseSignature(ABC):
    """The interface of a served model.

    Attributes:
        digest: A hash by which clients detect a replaced model.
        inputs: The tensors of a request.
        outputs: The tensors of a response to a request that selects no outputs.
        optional_inputs: The names of the `inputs` that a request may omit.
        optional_outputs: Further tensors, which are computed only for a request that names them.
        output_semantics: The values that give `outputs` their meaning, such as the order of the classes.
    """

    digest: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    optional_inputs: Collection[str]
    optional_outputs: Sequence[Tensor]
    output_semantics: dict[str, Any]

    @abstractmethod
    def read_request(self, request: Message, check_row_count: Callable[[int], None]) -> Rows:
        """Decode a request. Tensors that the model does not use are ignored.

        Args:
            request: A `LazyInferRequest`.
            check_row_count: Called with the row count before decoding. It raises to reject the request.

        Returns:
            The arrays to score, by input name.

        Raises:
            InputError: An input is absent, or has an invalid shape, type or value.
        """

    def get_properties(self) -> dict[str, Any]:
        """Return the JSON values that the model's metadata publishes."""
        return {"optional_outputs": _describe_tensors(self.optional_outputs)}

    def describe_tensors(self) -> dict[str, list[dict[str, Any]]]:
        """Return the `inputs` and `outputs` fields of the ModelMetadata response."""
        return {"inputs": _describe_tensors(self.inputs), "outputs": _describe_tensors(self.outputs)}

    def get_requested_outputs(self, request: Message) -> list[str]:
        """Return the output names that `request` selects, or those of `outputs` if it selects none.

        Raises:
            InputError: The model has no output of a requested name.
        """
        names = [output.name for output in self.outputs]
        if not request.outputs:
            return names
        names += [output.name for output in self.optional_outputs]
        for output in request.outputs:
            if output.name not in names:
                raise InputError(f"Unknown output {output.name!r}. {suggest_name(output.name, names)}")
        return [output.name for output in request.outputs]

    def selects_optional_output(self, output_names: Collection[str]) -> bool:
        """Return whether `output_names` includes one of `optional_outputs`."""
        return any(output.name in output_names for output in self.optional_outputs)

    def find_incompatibility(self, previous: BaseSignature) -> str | None:
        """Return why this signature would break the callers of `previous`, or None if it would not."""
        return next(self._generate_incompatibilities(previous), None)

    def _generate_incompatibilities(self, previous: BaseSignature) -> Iterator[str]:
        inputs = {tensor.name: tensor for tensor in self.inputs}
        previous_inputs = {tensor.name: tensor for tensor in previous.inputs}
        outputs = {tensor.name: tensor for tensor in self.outputs}
        for name, tensor in inputs.items():
            was_required = name in previous_inputs and name not in previous.optional_inputs
            if name not in self.optional_inputs and not was_required:
                yield f"it requires the new input {name!r}"
            if previous_inputs.get(name, tensor) != tensor:
                yield f"its input has {tensor}, expected {previous_inputs[name]}"
        for name in sorted(previous.optional_inputs):
            if name not in self.optional_inputs:
                yield f"it lacks the optional input {name!r}"
        for tensor in previous.outputs:
            if outputs.get(tensor.name) != tensor:
                yield f"it has no output with {tensor}"
        for key, value in previous.output_semantics.items():
            if self.output_semantics.get(key) != value:
                yield f"its outputs have {key}={self.output_semantics.get(key)}, expected {value}"


def _describe_tensors(tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    return [
        {"name": tensor.name, "datatype": get_datatype(tensor.dtype), "shape": tensor.shape}
        for tensor in tensors
    ]
