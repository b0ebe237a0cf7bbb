"""The DataFrames that a plugin's code receives, and the check that it treats each row separately."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Self

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows, take_rows
from podium.effort import Effort
from podium.errors import InputError, suggest_name
from podium.examples import Examples
from podium.state import StoredModel, stored_as

MAX_SINGLE_ROWS = 24
BATCH_TOLERANCE = 1e-5
"""Relative. Matrix products round differently in batches of different sizes."""


class FrameLayout(StoredModel):
    """The columns of a DataFrame.

    Attributes:
        names: The column names, in order.
        time_names: Those that hold times.
    """

    names: Annotated[list[str], stored_as("columns")]
    time_names: Annotated[list[str], stored_as("times")]

    @classmethod
    def from_examples(
        cls, names: Sequence[str], examples: Examples, operator: str, effort: Effort
    ) -> Self | None:
        """Return the layout of the columns that an operator reads.

        Args:
            names: The operator's `columns`.
            examples: The training examples.
            operator: The operator's registered name.
            effort: Supplies the registry.

        Returns:
            The layout, or None if a column is absent and the operator runs only because it is installed.

        Raises:
            InputError: A column is absent, and the operator was passed in or is named by the task.
        """
        for name in names:
            if name in examples.columns:
                continue
            is_named = operator in (examples.task.operators or ())
            if effort.registry.get_package("operators", operator) and not is_named:
                return None
            raise InputError(
                f"{effort.registry.describe('operators', operator)} has {name!r} in `columns`, which is not "
                f"an input column of this task. {suggest_name(name, examples.columns)}"
            )
        return cls(names=list(names), time_names=[n for n in names if examples.roles.get(n) == "time"])

    def select_columns(self, rows: Rows) -> Rows:
        """Return the columns of `rows` that the layout has."""
        return {name: rows[name] for name in self.names}

    def build_frame(self, rows: Rows) -> pd.DataFrame:
        """Return a copy of `rows` with float64, `str` and naive UTC columns, whose missing values are NA."""

        def convert_column(name: str, values: Array) -> pd.Series:
            if values.dtype == object:
                return pd.Series(values, dtype="str").mask(values == "")
            if name in self.time_names:
                return pd.Series(pd.to_datetime(np.round(values * 1e6), unit="us").as_unit("us"))
            return pd.Series(values, dtype=np.float64, copy=True)

        return pd.DataFrame({name: convert_column(name, rows[name]) for name in self.names})


def find_batch_dependence(
    compute: Callable[[Rows], Rows], rows: Rows, expected: Rows, tolerance: float = BATCH_TOLERANCE
) -> str | None:
    """Compute the same rows in other batches, and describe the first difference.

    Args:
        compute: Maps input columns to output columns.
        rows: N input rows.
        expected: The result of `compute(rows)`.
        tolerance: The allowed error, relative to a value's magnitude plus the output's mean magnitude.

    Returns:
        A clause that names the output and both of its values, or None if every batch agrees.
    """
    for indexes in _generate_batches(rows):
        context = f"in a batch of {len(indexes):,} of the {count_rows(rows):,} rows"
        try:
            actual = compute(take_rows(rows, indexes))
        except Exception as error:
            return f"{context}, it raises {error.__cause__ or error!r}"
        for name, values in expected.items():
            reference = values[indexes]
            if values.dtype == object:
                matches = actual[name] == reference
            else:
                scale = np.abs(np.nan_to_num(values, posinf=0, neginf=0)).mean()
                matches = np.isclose(actual[name], reference, tolerance, tolerance * scale, equal_nan=True)
            if not matches.all():
                row = matches.argmin()
                return f"{context}, a row's {name} is {actual[name][row]} instead of {reference[row]}"
    return None


def _generate_batches(rows: Rows) -> Iterator[Array]:
    """Yield single rows, and then all rows in two shuffled parts."""
    order = np.random.default_rng(0).permutation(count_rows(rows))
    single_rows = order[:3].tolist()
    # Imputing or clipping by a statistic of the batch changes only missing or extreme values.
    for values in rows.values():
        if values.dtype == object:
            single_rows.append(int((values == "").argmax()))
        elif values.ndim == 1:
            finite = np.nan_to_num(values)
            single_rows += [int(np.isnan(values).argmax()), int(finite.argmin()), int(finite.argmax())]
    yield from (np.array([row]) for row in list(dict.fromkeys(single_rows))[:MAX_SINGLE_ROWS])
    yield from (part for part in np.split(order, [len(order) // 3]) if len(part))
