"""The state that the main process sends to every job."""

import time
from dataclasses import dataclass

from podium.decisions import Clock
from podium.effort import Effort, MapFunction
from podium.engine.context.feature_cache import FeatureCache
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.context.job_store import JobStore
from podium.engine.context.split import Split
from podium.registry import Registry

SPLIT_KEY = "split"


@dataclass(frozen=True)
class RunContext:
    """What every job of a run shares. It is small, because the data stays in `store`.

    Attributes:
        store: The split, the feature stages and the results of finished jobs.
        registry: The plugins of the run.
        seed: The run's random seed.
        map_function: `map`, distributed across the cluster if there is one.
        feature_cache: The --cache directory, if any.
    """

    store: JobStore
    registry: Registry
    seed: int
    map_function: MapFunction = map
    feature_cache: FeatureCache | None = None

    @property
    def split(self) -> Split:
        """The run's fold assignment."""
        return self.store.get_cached(SPLIT_KEY)

    def get_stage(self, key: str) -> FeatureStage:
        """Return the feature stage that is stored under `key`."""
        return self.store.get_cached(key)

    def create_effort(self, limits: JobLimits | RecordedLimits, seed: int | None = None) -> Effort:
        """Return the `Effort` of a job that starts now.

        Args:
            limits: New limits, or those of a recorded job, whose decisions are then replayed.
            seed: The job's seed. By default, the run's.
        """
        if isinstance(limits, RecordedLimits):
            deadline = limits.deadline
            clock = Clock(limits.ticks, limits.decisions)
            cluster = None
        else:
            deadline = min(time.time() + limits.seconds, limits.max_deadline)
            clock = Clock()
            cluster = limits.cluster
        seed = self.seed if seed is None else seed
        return Effort(
            deadline, limits.threads, seed, self.registry, limits.memory, clock, self.map_function, cluster
        )
