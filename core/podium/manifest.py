"""The schema of manifest.json: a bundle's inputs, outputs and steps. Field names are stored keys."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from podium.output_spec import (
    ItemsOutput,
    LabelOutput,
    LabelType,
    OutputSpec,
    ProbabilityOutput,
    ValueOutput,
)
from podium.schema import ColumnType

__all__ = ["FORMAT_VERSION", "Answer", "Input", "LabelType", "Manifest", "StepEntry", "Tensor"]

FORMAT_VERSION = 1


class Input(ColumnType):
    """A column of a request.

    Attributes:
        is_list: Whether each row holds an array. List columns are optional in a request.
    """

    is_list: bool = False


class Answer(BaseModel):
    """The layout of a submission.

    Attributes:
        id: The request column that is copied as the first column, or None.
        columns: The names of the predicted columns.
        output: The output tensor that fills `columns`.
        format: The name of a registered `Format`, which reshapes the submission.
        layout: The result of that format's `layout`.
        header: Whether the submission file has a header line.
        keeps_empty_rows: Whether a row of empty cells gets a prediction, for matching by row index.
        label_type: The type of the labels in a submission. The tensor `label` always holds strings.
    """

    id: str | None
    columns: list[str]
    output: Literal["prediction", "label", "items"] = "prediction"
    format: str | None = None
    layout: dict[str, Any] = {}
    header: bool = True
    keeps_empty_rows: bool = False
    label_type: LabelType = "str"

    def derive_output_spec(self, classes: list[str]) -> OutputSpec:
        """Return the output specification that this layout implies, given the class labels `classes`."""
        if self.output == "items":
            return ItemsOutput(columns=self.columns)
        if self.output == "label":
            return LabelOutput(columns=self.columns, classes=classes, label_type=self.label_type)
        if classes:
            return ProbabilityOutput(columns=self.columns, classes=classes)
        return ValueOutput(columns=self.columns)


class StepEntry(BaseModel):
    """A step of a bundle. Its state is in the directory steps/INDEX.

    Attributes:
        name: The name registered with `podium_steps`.
        version: The `Step.version` that wrote the state.
        package: The distribution whose plugin registered the step, if it was installed.
    """

    name: str
    version: int
    package: str | None = None


class Tensor(BaseModel):
    """The description of an input or output array.

    Attributes:
        name: The tensor's name.
        dtype: A NumPy type name, or "object" for strings.
        shape: The size of each axis, with -1 for a variable size.
    """

    name: str
    dtype: str
    shape: list[int]


class Manifest(BaseModel):
    """The contents of manifest.json.

    Attributes:
        format_version: The version of the bundle format.
        podium_version: The version of Podium that wrote the bundle.
        kind: The task's `kind`.
        metric: The name of the task's metric.
        classes: The class labels. With two, [negative, positive].
        inputs: The columns of a request.
        graph_inputs: The inputs of the ONNX graph, after the steps have prepared the request.
        outputs: The output tensors, after the steps have decoded them.
        steps: The steps, in the order of `Step.prepare`.
        answer: The layout of the submission.
        batch_rows: The maximum number of request rows that are scored in one call.
        output_spec: What `outputs` mean. If absent, it is derived from `answer` and `classes`.
    """

    format_version: int = FORMAT_VERSION
    podium_version: str
    kind: str
    metric: str
    classes: list[str]
    inputs: list[Input]
    graph_inputs: list[Tensor]
    outputs: list[Tensor]
    steps: list[StepEntry]
    answer: Answer
    batch_rows: int
    output_spec: OutputSpec = Field(
        default_factory=lambda fields: fields["answer"].derive_output_spec(fields["classes"])
    )
