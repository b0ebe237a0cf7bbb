"""A search on a simulated clock. Jobs advance the clock and return synthetic results, with no process."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

import podium
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job_limits import RecordedLimits
from podium.engine.context.job_store import JobStore
from podium.engine.context.run_context import RunContext
from podium.engine.context.split import Split
from podium.engine.execution.resources import ResourcePool
from podium.engine.execution.workers import Worker
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.search.leaderboard import Leaderboard
from podium.engine.search.planner import Planner
from podium.engine.search.progress import Progress
from podium.engine.search.pruner import EnsembleGainPruner
from podium.engine.search.sampler import TPESampler
from podium.engine.search.time_budget import ReservingTimeBudget
from podium.engine.training.fold_job import FoldTrainer
from podium.engine.training.trial import FoldResult, InferenceCost, Trial
from podium.examples import Examples
from podium.expressions import Column
from podium.features import Feature, FeatureSet, Proposal
from podium.folds import Fold
from podium.models import Knob, Model, Recipe
from podium.registry import Entry, Registry

FOLD_COUNT = 5
LIMITS = RecordedLimits(0, 0, 1, [])


@dataclass
class SimulatedClock:
    now: float = 0.0

    def __call__(self):
        return self.now


class FixedCostModel:
    """Every export takes 2 seconds."""

    def estimate_export_seconds(self, members):
        return 2

    def estimate_latency(self, members):
        return 0

    def profile_stage(self, stage):
        pass


class SimulatedModel(Model):
    """Predicts the sum of the columns named by the letters of `columns`, in `seconds` per fold."""

    stacks = True

    def __init__(self, rank, columns="a", seconds=1, error=None, searchable=False, byte_count=0):
        self.byte_count = byte_count
        self.rank = rank
        self.columns = columns
        self.seconds = seconds
        self.error = error
        self.knobs = [Knob("depth", range(9))] if searchable else []

    def portfolio(self, examples):
        return [Recipe(rank=self.rank)]

    def fit(self, train, valid, settings, effort):
        raise AssertionError("A simulation trains nothing.")


class Simulation:
    """A regression of `a + b + noise`; column `c` is irrelevant. `models` has SimulatedModel options."""

    def __init__(
        self,
        directory,
        models=None,
        *,
        budget=100,
        row_count=15_000,
        worker_count=1,
        memory=1e10,
        uses_refit=False,
        repeat_count=0,
        max_bytes=np.inf,
        origin="acme",
        **task_keys,
    ):
        a, b, c, noise = np.random.default_rng(0).normal(size=(4, row_count))
        target = a + b + noise
        self.examples = Examples(
            task=podium.Task(train=pd.DataFrame({"y": target}), **task_keys),
            columns={"a": a, "b": b, "c": c},
            roles={},
            problem="regression",
            metric=podium.Metric(lambda truth, guess: np.mean((truth - guess) ** 2), greater_is_better=False),
            target=target,
            truth=target,
            inputs=[],
            answer=None,
        )
        rows = np.arange(row_count)
        folds = [Fold(np.setdiff1d(rows, valid), valid) for valid in np.split(rows, FOLD_COUNT)]
        self.split = Split(
            "blocks", False, folds, rows % 4 == 0, rows[:8], repeated_folds=folds[::-1] * repeat_count
        )
        features = Proposal([Feature(name, Column(name)) for name in "abc"])
        self.stage = FeatureStage(
            "basic", FeatureSet(self.examples).add_proposal(features, "numbers"), LIMITS
        )
        entries = {
            name: Entry(SimulatedModel(rank, **options), origin)
            for rank, (name, options) in enumerate((models or {}).items())
        }
        self.context = RunContext(JobStore(directory), Registry({"models": entries}), 0)
        slot_memory = memory / (worker_count + 1)
        workers = [Worker() for _ in range(worker_count)]
        self.pool = ResourcePool(workers, worker_count, slot_memory, memory / 2, slot_memory)
        self.clock = SimulatedClock()
        self.leaderboard = Leaderboard(
            self.examples, self.split, has_latency_limit=uses_refit, max_bytes=max_bytes
        )
        self.time_budget = ReservingTimeBudget(self.leaderboard, FixedCostModel(), budget, budget, self.clock)
        self.started_jobs = []
        self.operator_starts = []
        """The number of trials that had started before each operator."""

    def create_planner(self, **parts):
        defaults = {"sampler": TPESampler(), "pruner": EnsembleGainPruner()}
        return Planner(
            self.context,
            self.leaderboard,
            FeaturePipeline(self.stage, self.context.registry),
            self.pool,
            Progress(self.clock, 0, self.time_budget.total_seconds, Console(quiet=True)),
            time_budget=self.time_budget,
            cost_model=FixedCostModel(),
            **defaults | parts,
        )

    def run_search(self, **parts):
        """Run a planner to its end, and return the trial records by name."""
        planner = self.create_planner(**parts)
        end_times = {}
        while True:
            while self.pool.idle_workers and (job := planner.get_next_job()):
                if job.label.startswith("features: "):
                    self.operator_starts.append(len(self.leaderboard.records))
                    job.on_result(replace(self.stage, name=job.label.removeprefix("features: ")))
                    continue
                if not isinstance(job.function, FoldTrainer):
                    job.on_result([])
                    continue
                worker = self.pool.idle_workers[0]
                self.pool.running_jobs[worker] = job
                self.started_jobs.append((self.clock.now, job))
                end_times[worker] = self.clock.now + self._get_model(job).seconds
            if not end_times:
                break
            worker = min(end_times, key=end_times.get)
            self.clock.now = min(end_times.pop(worker), self.time_budget.get_hard_deadline())
            if not planner.should_continue([]):
                break
            job = self.pool.running_jobs.pop(worker)
            model = self._get_model(job)
            if model.error:
                job.on_error(model.error)
            else:
                job.on_result(
                    self.build_result(
                        job.function.trial, job.function.fold, model.columns, model.seconds, model.byte_count
                    )
                )
        planner.finish_search()
        return {record.name: record for record in self.leaderboard.records.values()}

    def add_trial(self, model, columns="a", fold_count=FOLD_COUNT, seconds=1):
        """Put a trial with `fold_count` finished folds on the leaderboard, and return its record."""
        trial = Trial(model, {"seed": len(self.leaderboard.records)}, "stage", budget_fraction=0.2)
        record = self.leaderboard.add_trial(trial, self.stage, fold_time_limit=10)
        for fold in range(fold_count):
            self.leaderboard.add_result(record, self.build_result(trial, fold, columns, seconds))
        return record

    def _get_model(self, job):
        return self.context.registry.get("models", job.function.trial.model)

    def build_result(self, trial, fold, columns, seconds=1, byte_count=0):
        predictions = sum(self.examples.columns[name] for name in columns)[:, None]
        valid = predictions[self.split.get_fold(fold).valid]
        cost = InferenceCost(byte_count=byte_count)
        return FoldResult(trial, fold, valid, predictions[:8], 100, 1e-6, seconds, cost, LIMITS, None)


@pytest.fixture
def simulate(tmp_path):
    return lambda *arguments, **options: Simulation(tmp_path, *arguments, **options)
