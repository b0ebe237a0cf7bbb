"""A pandas function as a feature operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, override

import numpy as np
import pandas as pd
from pandas.api import types

from podium.adapters.frames import FrameLayout, find_batch_dependence
from podium.arrays import Array, Rows
from podium.errors import InputError
from podium.expressions import Column, Vocabulary
from podium.features import Feature, FeatureSet, Operator, Proposal, Trying
from podium.parsing import to_seconds, to_text
from podium.python_calls import NOT_INSTALLED, CodeReference, SubmissionOnly
from podium.settings import SettingTypes
from podium.state import StateDirectory, StoredModel, stored_as
from podium.steps import Step

type FrameFunction = Callable[[pd.DataFrame], Any]

SERIES_NAME = "value"


class FunctionState(StoredModel):
    """What a bundle stores about a function.

    Attributes:
        operator: The operator's registered name.
        reference: The installed operator, or None if its plugin was passed in.
        layout: The function's argument.
        is_text_by_output: Whether each column of its result holds strings, rather than numbers.
    """

    operator: Annotated[str, stored_as("operator")]
    reference: Annotated[CodeReference | None, stored_as("reference")]
    layout: Annotated[FrameLayout, stored_as("layout")]
    is_text_by_output: Annotated[dict[str, bool], stored_as("outputs")]


@dataclass(frozen=True)
class FunctionStep(Step):
    """Adds each column of a function's result to the rows, as OPERATOR.COLUMN.

    Attributes:
        function: The plugin's function.
        state: Its argument and result.
        subject: The operator and its plugin, for messages.
    """

    name = "function"
    function: FrameFunction
    state: FunctionState
    subject: str

    @property
    @override
    def reads(self) -> set[str]:
        return set(self.state.layout.names)

    @property
    @override
    def can_save(self) -> bool:
        return self.state.reference is not None

    @override
    def prepare(self, rows: Rows) -> Rows:
        return rows | self.compute_columns(rows)

    def compute_columns(self, rows: Rows) -> Rows:
        """Return the [N] values of each output for N `rows`."""
        frame = self.state.layout.build_frame(rows)
        # An empty frame loses the types that the function relies on.
        outputs = self.state.is_text_by_output
        result = self.call_function(frame) if len(frame) else pd.DataFrame(columns=list(outputs), dtype=float)
        return self.convert_result(result)

    def call_function(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the function's result for `frame`, with the same index and with strings as column names."""
        try:
            result = self.function(frame.copy())
        except Exception as error:
            raise InputError(
                f"{self.subject} raised {error!r}. Its function receives only `columns`, which is "
                f"{list(frame)}. Fix it, or add {self.state.operator!r} to `exclude`."
            ) from error
        if isinstance(result, np.ndarray) and result.ndim in (1, 2):
            result = pd.Series(result) if result.ndim == 1 else pd.DataFrame(result)
        if isinstance(result, pd.Series):
            result = result.to_frame(SERIES_NAME)
        if not isinstance(result, pd.DataFrame) or not result.index.sort_values().equals(frame.index):
            raise InputError(
                f"{self.subject} returned a {type(result).__name__} of shape {np.shape(result)}, expected "
                f"a Series or a DataFrame with the index of its argument, which has {len(frame):,} rows."
            )
        return result.reindex(frame.index).rename(columns=str)

    def convert_result(self, result: pd.DataFrame) -> Rows:
        """Return the outputs in `result` as arrays, by the name of their feature."""
        columns = {}
        for output, is_text in self.state.is_text_by_output.items():
            if output not in result:
                raise InputError(f"{self.subject} returned no column {output!r} for {len(result):,} rows")
            column = result[output]
            columns[f"{self.state.operator}.{output}"] = to_text(column) if is_text else _to_numbers(column)
        return columns

    @override
    def narrowed(self, needed: set[str]) -> Self | None:
        names = (f"{self.state.operator}.{output}" for output in self.state.is_text_by_output)
        return None if needed.isdisjoint(names) else self

    @override
    def save(self, folder: Path) -> None:
        StateDirectory(folder).write_json("state", self.state)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        state = StateDirectory(folder).read_json("state", FunctionState)
        assert state.reference is not None, "A step whose `can_save` is false is never saved."
        subject = f"Operator {state.operator!r} of package {state.reference.package}"
        return cls(state.reference.load_component().function, state, subject)


class FunctionOperator(Operator):
    """An operator whose features are the result of a pandas function.

    The function must compute each row from that row alone, which is checked before training. For a feature
    that learns from other rows or from the target, use `TransformerOperator`.

    Args:
        function: Maps a DataFrame to a Series or a DataFrame with the same index. Strings in the result are
            categories, and input columns that it returns unchanged are ignored.
        columns: The columns of its argument: float64, `str` or naive UTC times, with NA for missing values.
    """

    setting_types: SettingTypes = {}

    def __init__(self, function: FrameFunction, columns: str | Sequence[str]) -> None:
        self.function = function
        self.columns = [columns] if isinstance(columns, str) else list(columns)

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        registry = trying.effort.registry
        name = registry.find_name("operators", self)
        layout = FrameLayout.from_examples(self.columns, known.examples, name, trying.effort)
        if layout is None:
            return Proposal([])
        reference = CodeReference.from_registry("operators", name, registry)
        state = FunctionState(operator=name, reference=reference, layout=layout, is_text_by_output={})
        step = FunctionStep(self.function, state, registry.describe("operators", name))
        rows = layout.select_columns(known.examples.columns)
        frame = layout.build_frame(rows)
        result = step.call_function(frame)
        if not result.columns.is_unique:
            raise InputError(f"{step.subject} returned the columns {list(result)}. Give each a unique name.")
        outputs = {
            output: _is_text(column)
            for output, column in result.items()
            if output not in frame or not column.equals(frame[output])
        }
        step = replace(step, state=state.model_copy(update={"is_text_by_output": outputs}))
        columns = step.convert_result(result)
        if difference := find_batch_dependence(step.compute_columns, rows, columns):
            raise InputError(
                f"{step.subject} depends on the other rows of its batch: {difference}. A row must get the "
                "same prediction in any batch. Compute each row from its own values, or learn the statistic "
                "in the `fit` of a scikit-learn transformer and register it with `TransformerOperator`."
            )
        features = [
            Feature(key, Vocabulary(Column(key), values) if values.dtype == object else Column(key))
            for key, values in columns.items()
        ]
        return Proposal(
            features, columns, [step], result=None if reference else SubmissionOnly(NOT_INSTALLED)
        )


def _is_text(column: pd.Series) -> bool:
    values = column.dropna().infer_objects()
    return len(values) > 0 and not (types.is_numeric_dtype(values) or values.dtype.kind in "mM")


def _to_numbers(column: pd.Series) -> Array:
    if column.dtype.kind == "M":
        return to_seconds(column, None)
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    return column.to_numpy(np.float64, na_value=np.nan, copy=True)
