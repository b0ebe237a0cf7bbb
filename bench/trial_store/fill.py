"""fill.py STORE TASK[:ROWS]... [--only PATTERN]: trains the missing candidates of a trial store.

Each task's training file is cut into training rows and test rows, so no answer file is read. The same command
resumes.
"""

import argparse
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import numpy as np
from candidates import list_candidates
from store import JOBS_DIRECTORY, StoredTrial

from podium.effort import Effort
from podium.engine.context.feature_stage import FIRST_STAGE_KEY
from podium.engine.context.job_limits import JobLimits
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import SPLIT_KEY, RunContext
from podium.engine.context.split import make_split
from podium.engine.features.operators import build_first_stage
from podium.engine.training.fold_job import FoldTrainer
from podium.engine.training.trial import Trial
from podium.folds import Fold
from podium.models import Settings
from podium.registry import get_installed_registry
from podium.task import load_task

MAX_TEST_ROWS = 2500
MIN_TEST_FRACTION = 0.35
LIMITS = JobLimits(seconds=3600, memory=4e9)


def prepare_table(task_path: Path, max_row_count: int, fold_count: int, context: RunContext) -> None:
    """Save a first stage and a split whose folds hold the training rows, and whose parity rows the test's.

    Args:
        task_path: A task's directory.
        max_row_count: The limit on the training rows.
        fold_count: The number of folds.
        context: Its store receives both.
    """
    task = load_task(task_path, context.registry).with_keys(folds=fold_count)
    examples = context.registry.get("domains", task.kind).load_examples(task, Effort())
    split = make_split(examples, context.registry, context.seed)
    units = examples.units
    order = np.argsort(np.random.default_rng(0).permutation(units.max() + 1)[units], kind="stable")
    row_count = min(max_row_count, int((1 - MIN_TEST_FRACTION) * len(examples)))
    is_training = np.isin(units, units[order[:row_count]])
    folds = [
        Fold(fold.train[is_training[fold.train]], fold.valid[is_training[fold.valid]]) for fold in split.folds
    ]
    test_rows = np.sort(order[~is_training[order]][:MAX_TEST_ROWS])
    split = replace(split, folds=folds, parity_rows=test_rows)
    context.store.put(SPLIT_KEY, split)
    stage = build_first_stage(examples, split, Effort())
    context.store.put(FIRST_STAGE_KEY, replace(stage, coverage_mask=is_training))


def train_candidate(model: str, settings: Settings, context: RunContext, *, refit: bool) -> StoredTrial:
    """Train each fold of `model` with `settings` on the table of `context`, and with `refit` all its rows."""
    split = context.split
    examples = context.get_stage(FIRST_STAGE_KEY).known.examples
    trial = Trial(model, settings, FIRST_STAGE_KEY, budget_fraction=1)
    predictions = np.zeros((len(examples), examples.width), np.float32)
    rounds = []
    start_time = time.process_time()
    for index, fold in enumerate(split.folds):
        result = FoldTrainer(trial, index, LIMITS, None, measures_export=False)(context)
        predictions[fold.valid] = result.valid_predictions
        predictions[split.parity_rows] += result.parity_predictions / len(split.folds)
        rounds.append((result.rounds or 0) * (len(split.validated) / len(fold.train)) ** 0.5)
    seconds = time.process_time() - start_time
    refit_predictions = np.empty((0, examples.width))
    if refit:
        trainer = FoldTrainer(trial, split.refit_fold, LIMITS, round(np.mean(rounds)), measures_export=False)
        refit_predictions = trainer(context).parity_predictions
    for index in range(split.refit_fold + 1):
        context.store.discard(trial.get_model_key(index))
    return StoredTrial(model, settings, predictions, seconds, refit_predictions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("tasks", nargs="+", help="a task's directory, and after a colon its training rows")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of the candidates' names")
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="changes the folds, but not the test rows")
    parser.add_argument("--refit", action="store_true", help="also train on all training rows")
    options = parser.parse_args()
    registry = get_installed_registry()
    for argument in options.tasks:
        path, _, row_count = argument.partition(":")
        directory = options.store / Path(path).name
        (directory / JOBS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        context = RunContext(JobStore(directory / JOBS_DIRECTORY), registry, options.seed)
        if FIRST_STAGE_KEY not in context.store:
            prepare_table(Path(path), int(row_count or 1000), options.folds, context)
        candidates = list_candidates(context.get_stage(FIRST_STAGE_KEY).known.examples)
        for name, (model, settings) in candidates.items():
            trial_path = directory / f"{name}.npz"
            if not trial_path.exists() and any(fnmatch(name, pattern) for pattern in options.only):
                trial = train_candidate(model, settings, context, refit=options.refit)
                trial.save(trial_path)
                print(f"{directory.name} {name} {trial.seconds:.2f} s", flush=True)


if __name__ == "__main__":
    main()
