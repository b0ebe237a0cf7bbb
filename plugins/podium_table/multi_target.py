"""Multi-output regression and multi-label classification: each row becomes one example for each target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows, take_rows
from podium.examples import SCORE
from podium.expressions import Column, Expr, Lookup, Vocabulary, evaluate
from podium.state import StateDirectory
from podium.steps import Step

# The columns that the long format adds. Released graphs read `TARGET_NAME`, so its value is fixed.
TARGET_NAME = "(target name)"
TARGET_VALUE = "(target)"
SOURCE_ROW = "(row)"


def convert_to_long_format(frame: pd.DataFrame, targets: list[str]) -> pd.DataFrame:
    """Convert a table to the long format.

    Args:
        frame: N rows.
        targets: The names of its T target columns.

    Returns:
        N * T rows: each row once per target, with the columns `TARGET_NAME`, `TARGET_VALUE` and `SOURCE_ROW`.
    """
    long_frame = frame.iloc[np.repeat(np.arange(len(frame)), len(targets))].reset_index(drop=True)
    added_columns = {
        TARGET_NAME: targets * len(frame),
        TARGET_VALUE: frame[targets].to_numpy(object).ravel(),
        SOURCE_ROW: frame.index.repeat(len(targets)),
    }
    return long_frame.assign(**added_columns)


def standardize_targets(target: Array, target_names: Array) -> tuple[Array, Expr]:
    """Scale each target to mean 0 and standard deviation 1, so that none dominates the loss.

    Args:
        target: [N] values in the long format.
        target_names: [N] the name of each value's target.

    Returns:
        The standardized values [N], and the expression of `SCORE` that inverts the scaling.
    """
    code = Vocabulary(Column(TARGET_NAME), target_names)
    codes = evaluate(code, {TARGET_NAME: target_names})
    moments = pd.Series(target).groupby(target_names).agg(["mean", "std"])
    # The last two codes are for a missing and an unknown name.
    means = np.append(moments["mean"][code.values], [0, 0])
    scales = np.append(moments["std"][code.values].where(lambda x: x > 0, 1), [1, 1])
    return (target - means[codes]) / scales[codes], SCORE * Lookup(code, scales) + Lookup(code, means)


@dataclass(frozen=True)
class MultiTargetStep(Step):
    """Repeats each request row once per target, and reshapes the outputs to [N, T].

    Attributes:
        targets: The names of the T target columns.
    """

    name = "each_target"
    targets: list[str]

    @property
    @override
    def reads(self) -> set[str]:
        return set()

    @override
    def prepare(self, rows: Rows) -> Rows:
        row_count = count_rows(rows)
        repeated = take_rows(rows, np.repeat(np.arange(row_count), len(self.targets)))
        return repeated | {TARGET_NAME: np.tile(np.array(self.targets, object), row_count)}

    @override
    def decode(self, rows: Rows, prepared: Rows, outputs: Rows) -> Rows:
        return {name: x.reshape(-1, len(self.targets), *x.shape[1:]) for name, x in outputs.items()}

    @override
    def save(self, folder: Path) -> None:
        StateDirectory(folder).write_json("targets", self.targets)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        return cls(StateDirectory(folder).read_json("targets", list[str]))
