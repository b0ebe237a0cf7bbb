"""The keys of `kind = "ctr"`."""

from typing import Self

from pydantic import Field, model_validator

from podium.errors import suggest_name
from podium.task import Names
from podium_table.domain import TableTask


class CtrTask(TableTask):
    """A table task whose rows are impressions.

    Attributes:
        position: The column with each impression's display position. The top position is the lowest.
        multi_valued: Columns whose cells hold space-separated tokens with optional values: "sport news:0.5".
        negative_share: The fraction of negative rows to train on. They are weighted by its inverse.
        history: The side table of past clicks. None infers it.
        item: The item column that the rows and the history share. None infers it.
        history_length: How many of a user's latest clicks a row reads. None selects 4 to 16.
        coordinates: The latitude and longitude columns, in degrees. None infers them from their names.
        training_only: Columns that are known only after the impression, such as a dwell time. They are never
            features. The models "multi_task" and "privileged_student" learn from them.
    """

    position: str | None = None
    multi_valued: Names = Field(default_factory=list)
    negative_share: float = Field(1.0, gt=0, le=1)
    history: str | None = None
    item: str | None = None
    history_length: int | None = Field(None, ge=1, le=500)
    coordinates: tuple[str, str] | None = None
    training_only: Names = Field(default_factory=list)

    @model_validator(mode="after")
    def _check_training_only(self) -> Self:
        join_keys = [key for table in self.tables.values() if not table.parent for key in table.on]
        reserved = [*self.target, self.time, self.time_per, self.position, self.item, *self.multi_valued]
        reserved += [*join_keys, *(name for pair in self.text_pairs for name in pair)]
        if conflicts := [name for name in self.training_only if name in reserved]:
            raise ValueError(
                f"training_only names {conflicts}, which the task also uses as a target or an input. "
                "Remove them from `training_only`."
            )
        return self

    @model_validator(mode="after")
    def _check_history(self) -> Self:
        event_tables = [name for name, table in self.tables.items() if table.time and not table.parent]
        if self.history and self.history not in event_tables:
            hint = suggest_name(self.history, event_tables) if event_tables else "Add one."
            raise ValueError(f"history {self.history!r} is no table with a `time` and no `parent`. {hint}")
        return self
