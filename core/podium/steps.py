"""The interface of steps: the pre- and post-processing that cannot be part of the ONNX graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from podium.arrays import Array, Rows

if TYPE_CHECKING:
    import pandas as pd


class Step(ABC):
    """A stateful transform that training and serving both run, such as history aggregation or retrieval.

    Register it with `podium_steps`. Its module must import no training library. `prepare` and `decode` must
    be thread-safe, and a row's result must not depend on the other rows in the batch.

    Attributes:
        name: The registered name, which manifests store.
        version: The version of the saved state. `load` must read every released version.
    """

    name: ClassVar[str]
    version: ClassVar[int] = 1

    @property
    @abstractmethod
    def reads(self) -> set[str]:
        """The names of the columns that it needs, from the request or from earlier steps."""

    @property
    def can_save(self) -> bool:
        """Whether `save` is possible. If not, the run writes its submission but no bundle."""
        return True

    @abstractmethod
    def prepare(self, rows: Rows) -> Rows:
        """Compute the input of the next step, or of the graph.

        Args:
            rows: N rows of the request, or the result of the previous step.

        Returns:
            Every column that later steps and the graph may read: `rows` with added columns, or a different
            set of M rows, such as one per candidate item.
        """

    def decode(self, rows: Rows, prepared: Rows, outputs: Rows) -> Rows:
        """Convert outputs back to one per input row. Steps decode in reverse order.

        Args:
            rows: The N rows that `prepare` received.
            prepared: The M rows that `prepare` returned.
            outputs: The output tensors for `prepared`, each with M rows.

        Returns:
            The output tensors for `rows`, each with N rows.
        """
        return outputs

    def order_rows(self, rows: Rows) -> Array | None:
        """Return a permutation of the N `rows` that makes those with shared work adjacent, or None.

        A bundle calls it on its first step, before it splits a large request into batches.
        """
        return None

    def narrowed(self, needed: set[str]) -> Step | None:
        """Return the step reduced to the work and state for the columns `needed`, or None if unused."""
        return self

    def merged(self, later: Step) -> Step | None:
        """Return one step equivalent to this step followed by `later`, or None if they cannot merge."""
        return None

    def known(self, rows: Rows) -> Rows | None:
        """Return precomputed output tensors for `rows`, which bypass the graph, or None to run it."""
        return None

    def completed(self, score: Callable[[Rows], Rows]) -> Step:
        """Finalize the step at export, for example by precomputing the outputs that `known` returns.

        Args:
            score: Executes the exported graph on prepared rows, and returns its output tensors.

        Returns:
            The step to save.
        """
        return self

    def refreshed(self, table: str, frame: pd.DataFrame) -> Step | None:
        """Add newer rows to a table, without modifying this step.

        Args:
            table: The table's name in the task.
            frame: The rows to add.

        Returns:
            The updated step, or None if the step does not read `table`.
        """
        return None

    def refit_state(self) -> Step | None:
        """Fit any state that `refreshed` leaves out of date on all rows, without modifying this step.

        Returns:
            The updated step, or None if this kind of step defers no fit.
        """
        return None

    def preload_state(self) -> None:  # noqa: B027
        """Read any memory-mapped state of `prepare` from disk. A server calls this after `load`."""

    def build_caches(self) -> None:  # noqa: B027
        """Compute any lazy state of `prepare` and `refreshed`, so that no request or event waits for it.

        A server that accepts events calls this after `load`, and on each result of `refreshed`.
        """

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the state into the empty directory `folder`, preferably with `podium.state`.

        Use only JSON, .npy and Parquet files. Store no pickle and no absolute path.
        """

    @classmethod
    @abstractmethod
    def load(cls, folder: Path, version: int) -> Self:
        """Return the step that `save` wrote into the directory `folder` at the state version `version`."""
