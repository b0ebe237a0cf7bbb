"""The interfaces of domains, which convert a task to examples, and of contest file formats."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import pandas as pd

from podium.effort import Effort
from podium.reading import read_table
from podium.registry import Registry
from podium.search_defaults import SearchDefaults

if TYPE_CHECKING:
    from podium.examples import Examples
    from podium.task import Task


class Domain(ABC):
    """A `kind` of task, registered with `podium_domains`.

    A domain reads the data. The engine does the splitting, search, blending, export and serving.

    Attributes:
        task_type: The subclass of `DomainTask` that declares the domain's task keys.
        is_explainable: Whether a request row stays meaningful when some of its columns are replaced with
            another row's. `Bundle.explain` needs this.
    """

    task_type: type[Task]
    is_explainable = True

    @abstractmethod
    def examples(self, task: Any, effort: Effort) -> Examples:
        """Read the task's data. No model trains until this method returns.

        Args:
            task: The validated task, an instance of `task_type`.
            effort: The deadline, thread count, memory limit and seed of the whole run.

        Returns:
            The training examples.

        Raises:
            InputError: The task or its data is invalid.
        """

    def get_search_defaults(self, examples: Any, registry: Registry) -> SearchDefaults:
        """Return the domain's defaults for models, operators, settings and folds.

        Args:
            examples: What `examples` returned.
            registry: The installed plugins.
        """
        return SearchDefaults()

    @final
    def load_examples(self, task: Any, effort: Effort) -> Examples:
        """Return `examples(task, effort)`, with the search defaults applied to its task."""
        examples = self.examples(task, effort)
        examples.task = self.get_search_defaults(examples, effort.registry).apply(examples.task)
        return examples

    def test_rows(self, task: Any) -> pd.DataFrame | None:
        """Return the rows of `task` that the submission predicts, or None if it has no test set."""
        return None if task.test is None else read_table(task.test)

    def grade(self, task: Any, submission: pd.DataFrame, answers: pd.DataFrame) -> tuple[str, float] | None:
        """Score a submission that does not consist of one column per target.

        Args:
            task: The validated task.
            submission: The contents of the submission file.
            answers: The ground truth for the test rows.

        Returns:
            The metric's name and the score, or None to use the default column-by-column scoring.
        """
        return None


class Format:
    """A contest's directory layout, its submission format, or both. Register it with `podium_formats`.

    Attributes:
        is_fallback: Whether `recognise` uses general heuristics. Such formats are tried last.
        header: Whether the submission file has a header line.
        gathers: Whether a submission line may depend on several rows, so that `shape` needs all rows.
        filename: The file name that the contest requires. A run also writes its submission there.
    """

    is_fallback = False
    header = True
    gathers = True
    filename: str | None = None

    def recognise(self, folder: Path) -> Task | None:
        """Return the task in the directory `folder`, or None if the directory is not in this format."""
        return None

    def read(self, source: pd.DataFrame | Path | str) -> pd.DataFrame:
        """Return the rows to predict from `source`, a DataFrame or a file like the contest's test file."""
        return read_table(source)

    def layout(self, examples: Examples, test: pd.DataFrame | None) -> dict[str, Any]:
        """Compute what `shape` needs to know about the task. It is called before training.

        Args:
            examples: The training examples.
            test: The test rows, or None if the task has none.

        Returns:
            JSON values, which the manifest stores.
        """
        return {}

    def needs_all_rows(self, layout: dict[str, Any]) -> bool:
        """Return whether `shape` must get all rows in one call. Override it where `layout` decides that."""
        return self.gathers

    def shape(self, answers: pd.DataFrame, rows: pd.DataFrame, layout: dict[str, Any]) -> pd.DataFrame:
        """Convert Podium's submission to the contest's format.

        Args:
            answers: The id column and the predicted columns, with one row for each of `rows`.
            rows: The rows that were predicted.
            layout: The result of `layout`.

        Returns:
            The table to write.
        """
        return answers
