"""The step that supplies the display position when requests have none."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self, override

import numpy as np

from podium.arrays import Rows, count_rows
from podium.errors import InputError
from podium.examples import Examples
from podium.reading import read_table
from podium.schema import find_column
from podium.state import StateDirectory, stored_as
from podium.steps import Step
from podium_ctr.task import CtrTask


@dataclass(frozen=True)
class TopPositionStep(Step):
    """Scores every row at the top position, so that position bias does not affect the ranking.

    Attributes:
        column: The position column, which this step writes.
        top: The lowest position in training.
    """

    name = "top_position"
    column: Annotated[str, stored_as("column")]
    top: Annotated[float, stored_as("top")]

    @property
    @override
    def reads(self) -> set[str]:
        return set()

    @override
    def prepare(self, rows: Rows) -> Rows:
        return rows | {self.column: np.full(count_rows(rows), self.top)}

    @override
    def narrowed(self, needed: set[str]) -> Self | None:
        return self if self.column in needed else None

    @override
    def save(self, folder: Path) -> None:
        StateDirectory(folder).write_json("position", self)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        return StateDirectory(folder).read_json("position", cls)


def add_position_step(examples: Examples, task: CtrTask) -> Examples:
    """Validate the position column, and add a `TopPositionStep` if the test has no positions.

    Args:
        examples: The training examples.
        task: Their task.

    Returns:
        The examples. With the step, the position is not an input of the bundle.

    Raises:
        InputError: The position column is not numeric.
    """
    if task.position is None:
        return examples
    if examples.roles.get(task.position) != "number":
        raise InputError(
            f"position={task.position!r} must hold positions as numbers that vary, the top one lowest, "
            f"but its role is {examples.roles.get(task.position, 'unused')!r}. "
            "Correct it, and keep it out of `categorical` and `ignore`."
        )
    if task.test is None or find_column(read_table(task.test), task.position):
        return examples
    step = TopPositionStep(task.position, float(np.nanmin(examples.columns[task.position])))
    inputs = [column for column in examples.inputs if column.name != task.position]
    return replace(examples, inputs=inputs, steps=[*examples.steps, step])
