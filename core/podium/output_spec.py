"""Output specifications: what a bundle's output tensors mean, and which submission columns they fill.

The submission builder and the server's metadata read `Manifest.output_spec`, and never branch on its type.
To add an output type, subclass `BaseOutput` here and add the class to `OutputSpec`. A domain selects it with
`Examples.output_spec`, and `podium.engine.export.graph` or a `Step.decode` produces its tensors.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, Literal, override

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, field_validator

from podium.arrays import Rows
from podium.schema import find_column

LabelType = Literal["str", "bool", "int", "float"]

_LABEL_PARSERS: dict[str, Callable[[str], object]] = {"bool": "True".__eq__, "int": int, "float": float}


class BaseOutput(BaseModel):
    """The interface of an output type. By default, the tensor `prediction` fills `columns`.

    Attributes:
        columns: The submission's column names, in the order of the tensor's second axis.
    """

    model_config = ConfigDict(frozen=True)

    columns: list[str]

    def build_frame(self, outputs: Rows) -> pd.DataFrame:
        """Return the N rows of the submission, without the id column, from the bundle's `outputs`."""
        return pd.DataFrame(outputs["prediction"], columns=self.columns)

    def convert_types(self, submission: pd.DataFrame) -> pd.DataFrame:
        """Return `submission`, which a `Format` may have reshaped, with its final column types."""
        return submission

    def get_properties(self) -> dict[str, Any]:
        """Return the JSON values that a server publishes in the model's metadata."""
        return {"columns": self.columns, "output_spec": self.model_dump(mode="json")}


class ValueOutput(BaseOutput):
    """A regression value or a ranking score: `prediction` is [N], or [N, T] for T targets."""

    kind: Literal["value"] = "value"


class ProbabilityOutput(BaseOutput):
    """Class probabilities: `prediction` is [N] for the positive class, or [N, K] for K classes or targets.

    Attributes:
        classes: The class labels in order. With two classes, [negative, positive].
    """

    kind: Literal["probabilities"] = "probabilities"
    classes: list[str]


class LabelOutput(BaseOutput):
    """The selected class: `label` is [N] or [N, T] strings, and `prediction` holds the probabilities.

    Attributes:
        classes: The class labels in order.
        label_type: The type of the labels in a submission.
    """

    kind: Literal["label"] = "label"
    classes: list[str]
    label_type: LabelType = "str"

    @override
    def build_frame(self, outputs: Rows) -> pd.DataFrame:
        return pd.DataFrame(outputs["label"], columns=self.columns)

    @override
    def convert_types(self, submission: pd.DataFrame) -> pd.DataFrame:
        if self.label_type == "str":
            return submission
        values = {label: _LABEL_PARSERS[self.label_type](label) for label in self.classes}
        # A column stays as it is if a format has renamed it or changed the spelling of its labels.
        names = filter(None, (find_column(submission, name) for name in self.columns))
        return submission.assign(
            **{name: submission[name].map(values) for name in names if submission[name].isin(values).all()}
        )


class ItemsOutput(BaseOutput):
    """A ranked list: `items` is [N, k] strings, best first and padded with "". Spaces join them."""

    kind: Literal["items"] = "items"

    @override
    def build_frame(self, outputs: Rows) -> pd.DataFrame:
        lists = [" ".join(filter(None, items)) for items in outputs["items"]]
        return pd.DataFrame(lists, columns=self.columns)


class QuantileOutput(BaseOutput):
    """A value with its quantiles: `prediction` as in `ValueOutput`, and `quantiles` as [N, Q] or [N, T, Q].

    Attributes:
        levels: The Q quantile levels, strictly increasing and in (0, 1).

    >>> QuantileOutput(columns=["sales"], levels=[0.1, 0.9]).quantile_columns
    ['sales_q0.1', 'sales_q0.9']
    """

    kind: Literal["quantiles"] = "quantiles"
    levels: list[float]

    @field_validator("levels")
    @classmethod
    def _check_levels(cls, levels: list[float]) -> list[float]:
        if not levels or not all(low < high for low, high in pairwise([0, *levels, 1])):
            raise ValueError(f"levels must be strictly increasing and in (0, 1), got {levels}")
        return levels

    @property
    def quantile_columns(self) -> list[str]:
        """The names of the T * Q columns that follow `columns`: all levels of each target in turn."""
        suffixes = [np.format_float_positional(level) for level in self.levels]
        return [f"{target}_q{suffix}" for target in self.columns for suffix in suffixes]

    @override
    def build_frame(self, outputs: Rows) -> pd.DataFrame:
        values = super().build_frame(outputs)
        names = self.quantile_columns
        return values.join(pd.DataFrame(outputs["quantiles"].reshape(len(values), len(names)), columns=names))


OutputSpec = Annotated[
    ValueOutput | ProbabilityOutput | LabelOutput | ItemsOutput | QuantileOutput, Field(discriminator="kind")
]
"""Every output type. manifest.json stores one, identified by its `kind`."""
