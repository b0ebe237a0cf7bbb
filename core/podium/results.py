"""The schema of result.json, whose field names are stored keys, and the sections of the report."""

from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from podium.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

RESULT_VERSION = 1


@dataclass(frozen=True)
class Section:
    """A section of the report.

    Attributes:
        title: The heading.
        text: A plain-text paragraph.
        table: The data to show.
        chart: How to plot the other columns of `table` against its first. None shows the table. "strip"
            takes three columns: a point's strip, its position, and its shade from 0 to 1 or NaN.
        band: The columns of `table` with the lower and upper edge of an area to shade in a "line" chart.
        chapter: Where the section goes. Those from `Examples.describe` always go under "Predictions".
    """

    title: str
    text: str = ""
    table: pd.DataFrame | None = None
    chart: Literal["line", "bar", "scatter", "strip"] | None = None
    band: tuple[str, str] | None = None
    chapter: Literal["Predictions", "Features"] = "Features"


class LeaderboardRow(BaseModel):
    """The result of one trial.

    Attributes:
        name: The trial's name, such as "lightgbm-1".
        model: The registered name of its model.
        settings: Its hyperparameters.
        features: The name of the feature set that it trained on.
        status: How it ended. "dropped" means that it was pruned.
        note: The reason for `status`.
        score: The metric over all out-of-fold predictions. It guided the search, so it is optimistic.
        fold_scores: The metric in each finished fold.
        weight: Its weight in the ensemble.
        seconds: Its training time, summed over the folds.
        latency_ms: The milliseconds to score one row with all of its fold models that would be exported.
    """

    name: str
    model: str
    settings: dict[str, Any]
    features: str
    status: Literal["done", "dropped", "unfinished", "failed", "not applicable"]
    note: str = ""
    score: float | None = None
    fold_scores: list[float] = []
    weight: float = 0.0
    seconds: float = 0.0
    latency_ms: float | None = None


class Result(BaseModel):
    """The result of a run.

    Attributes:
        format_version: The version of the result.json format.
        kind: The task's `kind`.
        metric: The name of the metric.
        greater_is_better: Whether a higher score is better.
        validation_score: The metric on the held-out rows, which influenced no stopping round, feature,
            setting or blend weight. NaN if the metric is undefined on them.
        validation_standard_error: The sampling error of `validation_score`, or None with too few rows.
        validation_row_count: The number of held-out examples.
        out_of_fold_score: The metric on all validated rows. It is optimistic, because most of them guided
            early stopping and the blend.
        fold_scores: The ensemble's metric in each fold.
        seconds: The duration of the run.
        budget: The time budget, in seconds.
        seed: The run's seed.
        interrupted: Whether the search was interrupted.
        data_hash: A hash of the training data.
        validator: The name of the validator.
        blend: The name of the blending method.
        latency_ms: The bundle's median milliseconds for one row, or None for a blend that has no bundle.
        task: The task keys that were set, except the main tables.
        test_file: The path of the test file, if there is one.
        warnings: The messages of the data checks.
        roles: The inferred role of each column.
        features: The names of the features.
        leaderboard: One row per trial.
        timings: The seconds spent in each phase.
        folder: The run directory. It is not stored.
    """

    # An undefined score must be read back as NaN, not as None.
    model_config = ConfigDict(ser_json_inf_nan="strings")

    format_version: int = RESULT_VERSION
    kind: str
    metric: str
    greater_is_better: bool
    validation_score: float
    validation_standard_error: float | None = None
    validation_row_count: int | None = None
    out_of_fold_score: float
    fold_scores: list[float]
    seconds: float = 0.0
    budget: float
    seed: int
    interrupted: bool = False
    data_hash: str
    validator: str
    blend: str
    latency_ms: float | None
    task: dict[str, Any]
    test_file: str | None
    warnings: list[str] = []
    roles: dict[str, str]
    features: list[str]
    leaderboard: list[LeaderboardRow]
    timings: dict[str, float] = {}
    folder: Path = Field(default=Path(), exclude=True)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the result stored in the run directory `folder`.

        Raises:
            InputError: result.json is absent, invalid, or has a newer format version.
        """
        path = folder / "result.json"
        if not path.is_file():
            raise InputError(f"{folder} holds no finished run: result.json is missing. Give a run directory.")
        try:
            result = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {str(error)[:300]}. Repeat the run.") from error
        if result.format_version > RESULT_VERSION:
            raise InputError(
                f"{path} has format_version {result.format_version}, from a newer Podium; "
                f"expected at most {RESULT_VERSION}. Upgrade Podium."
            )
        return result.model_copy(update={"folder": folder})

    def format_uncertainty(self) -> str:
        """Return a phrase such as "standard error 0.012, 250 held-out rows", or "" if none is recorded."""
        if self.validation_row_count is None:
            return ""
        error = self.validation_standard_error
        error_text = "unknown" if error is None else f"{error:.2g}"
        return f"standard error {error_text}, {self.validation_row_count:,} held-out rows"

    def format_score(self) -> str:
        """Return the headline score with its uncertainty, as the log and the report show it."""
        suffix = f" ({uncertainty})" if (uncertainty := self.format_uncertainty()) else ""
        return f"Validation {self.metric}: {self.validation_score:.5g}{suffix}"

    def __str__(self) -> str:
        return f"{self.format_score()}, in {self.seconds:.1f} s"

    def __repr__(self) -> str:
        return f"<Result of {self.folder}. {self}>"

    def _repr_html_(self) -> str:
        """Return the summary and the ensemble's members, for notebooks."""
        import pandas as pd

        columns = {"name", "weight", "score", "seconds", "latency_ms"}
        table = pd.DataFrame(row.model_dump(include=columns) for row in self.leaderboard if row.weight)
        lines = [str(self), *self.warnings, f"The report is {self.folder / 'report.html'}"]
        return "".join(f"<p>{escape(line)}</p>" for line in lines) + table.to_html(index=False)
