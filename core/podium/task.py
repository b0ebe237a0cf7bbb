"""The task file: which tables to read, and what to predict."""

import tomllib
from collections.abc import Callable, Iterator
from numbers import Integral, Real
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, runtime_checkable

import pandas as pd
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from podium.errors import InputError, suggest_name
from podium.importing import import_reference
from podium.metrics import Metric, import_metric
from podium.registry import Registry, get_installed_registry

MAX_TASK_BYTES = 1 << 20


def _resolve_source(value: object, info: ValidationInfo) -> Any:
    if isinstance(value, pd.DataFrame):
        return value
    if not isinstance(value, str | Path):
        raise ValueError(f"expected a path or a DataFrame, got {value!r}")
    path = (info.context or Path()) / Path(value).expanduser()
    if not path.exists():
        raise ValueError(f"{path} does not exist. Paths are relative to the task file")
    return path.absolute()


Source = Annotated[Path | pd.DataFrame, PlainValidator(_resolve_source)]
"""A file, relative to the task file, or a DataFrame."""


def _resolve_metric(value: object, info: ValidationInfo) -> object:
    return import_metric(value, info.context or Path()) if isinstance(value, str) and ":" in value else value


def _resolve_validator(value: object, info: ValidationInfo) -> object:
    return (
        import_reference(value, info.context or Path()) if isinstance(value, str) and ":" in value else value
    )


def _format_integer_name(value: object) -> object:
    """Return an integer as text: `target = 3` names the column "3", as in a DataFrame without a header."""
    return str(value) if isinstance(value, Integral) and not isinstance(value, bool) else value


Name = Annotated[str, BeforeValidator(_format_integer_name)]
"""A column's name."""

Names = Annotated[
    list[Name], BeforeValidator(lambda value: [value] if isinstance(value, str | Integral) else value)
]
"""One name or several."""


def _sort_quantile_levels(levels: list[float]) -> list[float]:
    if not all(0 < level < 1 for level in levels):
        raise ValueError(f"expected levels between 0 and 1 exclusive, such as [0.1, 0.5, 0.9], got {levels}")
    return sorted(set(levels))


QuantileLevels = Annotated[
    list[float],
    BeforeValidator(lambda value: [value] if isinstance(value, Real) else value),
    AfterValidator(_sort_quantile_levels),
]
"""One quantile level or several, which become distinct and ascending."""


@runtime_checkable
class Splitter(Protocol):
    """An object with a `split` method: a `podium.folds.Validator`, or a scikit-learn splitter."""

    split: Callable[..., Any]


class StrictModel(BaseModel):
    """A group of task keys, in which an unknown key is an error that suggests the closest name."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and cls.model_config["extra"] == "forbid":
            for key in sorted(keys.keys() - cls.model_fields.keys()):
                raise ValueError(f"unknown key {key!r}. {suggest_name(key, cls.model_fields)}")
        return keys


class SideTable(StrictModel):
    """A `[tables.NAME]` section: a table of attributes or events that is joined to the examples.

    Attributes:
        path: The table's file, or a DataFrame.
        on: The join columns, which have the same names in this table and in its parent.
        time: The column with the time at which each row became known. An example sees only earlier rows.
        parent: The name of the side table that this one joins. None joins the main table.
        undated: Whether all rows were known before every example's time, although the table has a date
            column. It excludes `time`.
    """

    path: Source
    on: Names
    time: Name | None = None
    parent: str | None = None
    undated: bool = False

    @model_validator(mode="after")
    def _reject_undated_with_time(self) -> Self:
        if self.undated and self.time:
            raise ValueError(f"`undated` is true and `time` is {self.time!r}. Set only one of them")
        return self


class Task(StrictModel):
    """What to predict, from which tables, and how to search. The keys are those of `task.toml`.

    A domain declares its own keys on a subclass of `DomainTask`; they are validated when the task is run.
    A key that takes a list of names also takes a single name.

    Attributes:
        kind: The domain: "table", "ctr", "recommend", "forecast", "graph" or a plugin's.
        train: The training table: a path, relative to the task file, or a DataFrame.
        test: The table to predict for the submission.
        id: The column that is copied into the submission. It is never a feature.
        target: The column to predict, or several columns that are scored by the mean of their scores.
        metric: A registered name, a `Metric`, a function of `(truth, prediction)`, or "module:function".
            It determines whether the task is a regression or a classification. None selects it from the
            target.
        time: A date or number column: each row's cutoff, and the order for validation.
        time_per: A column, such as the user, within whose values alone times are comparable.
        group: A column whose rows stay in one fold. It is not a feature.
        query: A column whose rows are ranked together. It is not a feature.
        weight: A column of row weights. It is not a feature.
        event: For the metric "concordance", a column that is 1 where the target is the time of an observed
            event, and 0 where it is censored. It is not a feature.
        monotone: By number column, 1 if the prediction may only rise with it, or -1 if it may only fall.
        positive_label: For two classes, the label whose probability is predicted. None infers it.
        quantiles: For regression and forecasts, the quantile levels to predict, each in (0, 1). They are
            sorted, and each adds a column such as `TARGET_q0.1`.
        categorical: Columns to treat as categories, whatever their values.
        ignore: Columns to leave out.
        text_pairs: Pairs of text columns to compare.
        date_formats: A `strptime` format, or "serial" for spreadsheet dates, by column name.
        tables: Side tables by name.
        extra_train: More labelled rows, which are trained on and never validated on.
        extra_weight: The training weight of a row of `extra_train`. With 0, it gives only statistics.
        pseudo_labels: A submission for `test`, whose rows the final refit also trains on.
        pseudo_label_confidence: The least class probability with which a row of `pseudo_labels` is used.
        format: The registered name of a contest's file format.
        sample_submission: A table whose header, row order and label spelling the submission follows.
        notes: Lines to log when the run starts.
        budget: The run's time limit in seconds, unless the caller gives one. None means 60.
        validator: A registered name, "module:class", a `Validator` or a scikit-learn splitter. None selects
            it from `time`, `group` and `query`.
        validator_settings: The keyword arguments of the validator's class.
        fold_column: A column that gives each row's validation fold. It is not a feature.
        folds: The number of folds, from 2 to 100. None leaves it to the validator.
        repeats: How many times k-fold validation is repeated with a new shuffle, from 1 to 20.
        models: The only models to train. None trains all that suit the task.
        operators: The only feature operators to run. None runs all that apply.
        exclude: Models, operators and feature generators to leave out.
        settings: Fixed settings, by the name of a model or an operator.
        trials: The number of trials, each run in full. With enough budget, the result is then reproducible.
            None searches until the budget ends.
        stack: The number of levels, from 1 to 4, counting the final blend. None leaves it to the search.
        sampler: The registered name of the hyperparameter sampler. None uses the built-in local search.
        listeners: The registered names of the listeners that receive the run's events, such as "mlflow".
        blend: The name of the blending method. None leaves it to the search.
        test_prior: For two classes, the known fraction of positive rows in the test. The predicted odds are
            shifted to it.
    """

    model_config = ConfigDict(extra="allow")

    kind: str = "table"
    train: Source
    test: Source | None = None
    id: Name | None = None
    target: Names = []
    metric: Annotated[
        str | InstanceOf[Metric] | Callable[..., float] | None, BeforeValidator(_resolve_metric)
    ] = None
    time: Name | None = None
    time_per: Name | None = None
    group: Name | None = None
    query: Name | None = None
    weight: Name | None = None
    event: Name | None = None
    monotone: dict[Name, Literal[-1, 1]] = {}
    positive_label: str | bool | int | float | None = None
    quantiles: QuantileLevels = []
    categorical: Names = []
    ignore: Names = []
    text_pairs: list[tuple[Name, Name]] = []
    date_formats: dict[Name, str] = {}
    tables: dict[str, SideTable] = {}
    extra_train: Source | None = None
    extra_weight: float = Field(default=1, ge=0, allow_inf_nan=False)
    pseudo_labels: Source | None = None
    pseudo_label_confidence: float = Field(default=0.9, ge=0, le=1)
    format: str | None = None
    sample_submission: Source | None = None
    notes: Names = []

    budget: float | None = Field(default=None, gt=0)
    validator: Annotated[str | InstanceOf[Splitter] | None, BeforeValidator(_resolve_validator)] = None
    validator_settings: dict[str, Any] = {}
    fold_column: Name | None = None
    folds: int | None = Field(default=None, ge=2, le=100)
    repeats: int = Field(default=1, ge=1, le=20)
    models: Names | None = None
    operators: Names | None = None
    exclude: Names = []
    settings: dict[str, dict[str, Any]] = {}
    trials: int | None = Field(default=None, ge=1)
    stack: int | None = Field(default=None, ge=1, le=4)
    sampler: str | None = None
    listeners: Names = []
    blend: str | None = None
    test_prior: float | None = Field(default=None, gt=0, lt=1)

    @model_validator(mode="after")
    def _check_table_keys(self) -> Self:
        for key in ("event", "monotone"):
            if getattr(self, key) and self.kind != "table":
                raise ValueError(f"`{key}` needs kind = 'table', got {self.kind!r}. Remove `{key}`")
        if self.monotone and (self.stack or 1) > 1:
            raise ValueError(
                f"stack = {self.stack} cannot keep the constraints of `monotone`. Remove `stack`"
            )
        return self

    def iterate_sources(self) -> Iterator[Any]:
        """Yield every file and DataFrame that the task names, side tables included."""
        yield from (value for _, value in self if isinstance(value, Path | pd.DataFrame))
        yield from (table.path for table in self.tables.values())

    def with_keys(self, **keys: Any) -> Self:
        """Return a validated copy of the task in which `keys` replace the current values."""
        return type(self)(**{**{name: getattr(self, name) for name in self.model_fields_set}, **keys})


class DomainTask(Task):
    """The base of a domain's task type: it declares the domain's keys, and rejects any other."""

    model_config = ConfigDict(extra="forbid")


def load_task(source: Task | Path | str, registry: Registry | None = None) -> Task:
    """Load a task and validate it against its domain's keys.

    Args:
        source: A `Task`, a task file, a directory with a task.toml, or a contest's download.
        registry: The plugins that provide domains and formats. None uses the installed ones.

    Returns:
        An instance of the domain's `task_type`, with absolute paths.

    Raises:
        InputError: No task is found, or a key is unknown or invalid.
    """
    registry = registry or get_installed_registry()
    if isinstance(source, Task):
        return _validate_task(
            {name: getattr(source, name) for name in source.model_fields_set}, None, registry
        )
    path = Path(source)
    if path.is_dir() and not (path / "task.toml").exists():
        return load_task(_detect_contest_task(path, registry), registry)
    path = path / "task.toml" if path.is_dir() else path
    return _validate_task(_read_keys(path), path, registry)


def _detect_contest_task(directory: Path, registry: Registry) -> Task:
    for contest_format in sorted(
        registry.all("formats").values(), key=lambda contest_format: contest_format.is_fallback
    ):
        if task := contest_format.recognise(directory):
            return task
    raise InputError(f"{directory} has no task.toml and matches no contest format. Write a task file.")


def _read_keys(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TASK_BYTES:
            raise InputError(
                f"{path} exceeds a task file's limit of 1 MiB. Give a task.toml or its directory."
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeDecodeError, RecursionError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path} cannot be read as a task file: {error}") from error


def _validate_task(keys: dict[str, Any], path: Path | None, registry: Registry) -> Task:
    task_type = registry.get("domains", str(keys.get("kind", "table"))).task_type
    try:
        return task_type.model_validate(keys, context=path.parent if path else None)
    except ValidationError as error:
        messages = [
            ": ".join([*map(str, detail["loc"]), detail["msg"].removeprefix("Value error, ")])
            for detail in error.errors()
        ]
        raise InputError(f"{path or 'task'}: {'; '.join(messages)}") from error
