"""parity.py TASK RUN: check that the server reproduces the run's submission on the first test rows."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from podium.reading import read_table
from podium.task import load_task
from podium_serve.local import serving

ROW_COUNT = 300
RELATIVE_TOLERANCE = 1e-4
"""The precision of float32 networks, which most ensembles contain."""


def has_serving_parity(task: Path, run_directory: Path) -> bool:
    """Return whether a server for `run_directory` reproduces its submission on the test rows of `task`."""
    test = load_task(task).test
    assert test is not None
    with serving(run_directory) as server, server.client() as client:
        served = client.predict(read_table(test)[:ROW_COUNT])
    submitted = pd.read_csv(run_directory / "submission.csv", dtype=str, nrows=ROW_COUNT)
    return all(
        np.allclose(values, submitted[name].astype(float), RELATIVE_TOLERANCE, 0)
        if values.dtype == float
        else values.astype(str).tolist() == submitted[name].tolist()
        for name, values in served.items()
    )


if __name__ == "__main__":
    if not has_serving_parity(*map(Path, sys.argv[1:])):
        sys.exit(
            f"Run {sys.argv[2]}: the server differs from the submission beyond rtol={RELATIVE_TOLERANCE}."
        )
