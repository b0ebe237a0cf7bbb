"""A version of the run's feature set."""

from dataclasses import dataclass, field

from podium.arrays import Array, Rows
from podium.engine.context.job_limits import RecordedLimits
from podium.engine.context.split import Split
from podium.features import FeatureSet
from podium.folds import Fold

FIRST_STAGE_KEY = "stage-basic"


@dataclass(frozen=True)
class FeatureStage:
    """A feature set that trials train on.

    Attributes:
        name: "basic", the name of the operator that built it, or "level N" in a stack.
        known: The features and their examples.
        limits: The record of the job that built it.
        data_version: Incremented when prepared columns (history, text) arrive, which makes earlier
            trials obsolete.
        level: The stack level, from 1.
        member_keys: Above level 1, the keys of the trials whose scores are its columns.
        parity_columns: Those columns for `Split.parity_rows`, as the bundle computes them (not out of fold).
        coverage_mask: [N], whether each example has those columns. Forward folds leave some without.
        member_feature_names: Above level 1, the features that its members depend on.
    """

    name: str
    known: FeatureSet
    limits: RecordedLimits
    data_version: int = 0
    level: int = 1
    member_keys: tuple[str, ...] = ()
    parity_columns: Rows = field(default_factory=dict)
    coverage_mask: Array | None = None
    member_feature_names: tuple[str, ...] = ()

    @property
    def feature_names(self) -> list[str]:
        """The features that a trial on this stage depends on, directly or through its members."""
        return [*self.member_feature_names, *(feature.name for feature in self.known.features)]

    def get_fold(self, split: Split, index: int) -> Fold:
        """Return fold `index` of `split`, without the training rows that `coverage_mask` excludes."""
        fold = split.get_fold(index)
        if self.coverage_mask is None:
            return fold
        return Fold(fold.train[self.coverage_mask[fold.train]], fold.valid)
