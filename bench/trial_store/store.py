"""The trial store: one directory for each table, with its targets and one .npz file for each trial."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from podium.arrays import Array
from podium.engine.context.feature_stage import FIRST_STAGE_KEY
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import SPLIT_KEY
from podium.engine.context.split import Split
from podium.examples import Examples
from podium.models import Settings

JOBS_DIRECTORY = "jobs"


@dataclass(frozen=True)
class StoredTrial:
    """The result of one candidate on one table.

    Attributes:
        model: The model's registered name.
        settings: Its overrides of the model's defaults.
        predictions: [examples, width]: out of fold for a training row, and the folds' mean for a test row.
        seconds: The CPU time of all folds.
        refit_predictions: [test rows, width] of one model of all training rows, or no row without a refit.
    """

    model: str
    settings: Settings
    predictions: Array
    seconds: float
    refit_predictions: Array

    def save(self, path: Path) -> None:
        """Write the trial to `path` atomically."""
        header = json.dumps([self.model, self.settings, self.seconds])
        with path.with_suffix(".tmp").open("wb") as file:
            np.savez(file, header=header, predictions=self.predictions, refit=self.refit_predictions)
        path.with_suffix(".tmp").replace(path)

    @classmethod
    def load(cls, path: Path) -> StoredTrial:
        """Read the trial that `save` wrote to `path`."""
        with np.load(path) as arrays:
            model, settings, seconds = json.loads(arrays["header"].item())
            return cls(model, settings, arrays["predictions"], seconds, arrays.get("refit", np.empty(0)))


@dataclass(frozen=True)
class StoredTable:
    """A table and its trials.

    Attributes:
        examples: The training rows and the test rows.
        split: The folds of the training rows. Its parity rows are the test rows.
        trials: The trials, by the name of the candidate.
    """

    examples: Examples
    split: Split
    trials: dict[str, StoredTrial]


def load_store(directory: Path) -> dict[str, StoredTable]:
    """Return the tables of the store in `directory`, by name."""
    tables = {}
    for path in sorted(directory.glob(f"*/{JOBS_DIRECTORY}/{FIRST_STAGE_KEY}")):
        jobs = JobStore(path.parent)
        trials = {file.stem: StoredTrial.load(file) for file in sorted(path.parents[1].glob("*.npz"))}
        tables[path.parents[1].name] = StoredTable(
            jobs.get(FIRST_STAGE_KEY).known.examples, jobs.get(SPLIT_KEY), trials
        )
    return tables
