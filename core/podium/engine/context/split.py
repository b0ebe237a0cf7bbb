"""The one fold assignment that all models share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.engine.context.extra_rows import add_extra_rows, drop_extra_rows
from podium.engine.context.fold_checks import check_folds
from podium.engine.context.subsampling import count_units
from podium.errors import InputError
from podium.examples import Examples
from podium.folds import Fold, Validator
from podium.registry import Registry
from podium.validator_loading import load_validator

MAX_AUDIT_STRIDE = 4
MIN_AUDIT_ROWS = 100
"""Where a quarter of the validated rows (or queries) is fewer than this, a third or a half is audited."""
PARITY_ROW_COUNT = 128
MAX_REPEATED_ROWS = 10_000
"""With more examples, the choice of folds adds too little variance for repeats to be worth their time."""
REPEAT_COUNT = 3


@dataclass(frozen=True)
class Split:
    """The folds and audit rows of a run.

    Attributes:
        validator: The registered name of the validator that made `folds`.
        forward: Whether each fold trains only on rows earlier than its validation rows.
        folds: The training and validation indexes of each fold.
        audit: [N], a mask of the examples that give the reported score. They train other folds' models,
            but no choice (early stopping, features, settings, blend) is evaluated on them.
        parity_rows: The indexes of a few examples on which exports are compared with the trained models.
        has_unused_rows: Whether some examples train no fold, and so reach the bundle only through a refit.
        repeated_folds: Further partitions like `folds`, concatenated, which members train in spare time.
            Their indexes follow `refit_fold`.
    """

    validator: str
    forward: bool
    folds: list[Fold]
    audit: Array
    parity_rows: Array
    has_unused_rows: bool = False
    repeated_folds: list[Fold] = field(default_factory=list)

    @property
    def requires_refit(self) -> bool:
        """Whether the selected models are trained again on all examples, and exported as one model each."""
        return self.forward or self.has_unused_rows

    @property
    def refit_fold(self) -> int:
        """The index of the extra fold that trains on all examples."""
        return len(self.folds)

    def get_fold(self, index: int) -> Fold:
        """Return fold `index`, which may be that of a refit or of a repeat."""
        if 0 < index - self.refit_fold <= len(self.repeated_folds):
            return self.repeated_folds[index - self.refit_fold - 1]
        all_rows = np.arange(len(self.audit))
        return Fold(all_rows, all_rows[:0]) if index >= self.refit_fold else self.folds[index]

    @property
    def extra_refit_folds(self) -> range:
        """The indexes of further folds of all examples, whose models are averaged with the others."""
        start = self.refit_fold + 1 + len(self.repeated_folds)
        return range(start, start + len(self.folds))

    def list_repeats(self) -> list[range]:
        """Return the fold indexes of each partition in `repeated_folds`."""
        starts = range(self.refit_fold + 1, self.refit_fold + 1 + len(self.repeated_folds), len(self.folds))
        return [range(start, start + len(self.folds)) for start in starts]

    def compute_refit_ratio(self, index: int) -> float:
        """Return the number of training rows of a refit, divided by that of fold `index`."""
        return len(self.audit) / len(self.folds[index].train)

    @cached_property
    def validated(self) -> Array:
        """The ascending indexes of the examples that some fold validates on."""
        return np.unique(np.concatenate([fold.valid for fold in self.folds]))

    @cached_property
    def audited(self) -> Array:
        """The indexes of the examples that give the reported score."""
        return self.validated[self.audit[self.validated]]

    @property
    def has_mutual_folds(self) -> bool:
        """Whether any two folds each train on validation rows of the other, as K-fold's do."""
        trains_on = np.array(
            [[np.isin(other.valid, fold.train).any() for other in self.folds] for fold in self.folds]
        )
        return bool((trains_on & trains_on.T).any())

    def exclude_audit_rows(self, rows: Array) -> Array:
        """Return the indexes in `rows` that are not audit rows."""
        return rows[~self.audit[rows]]

    def to_table(self) -> pd.DataFrame:
        """Return the columns "row", "fold" and "audit", for each validation row of each fold."""
        parts = [pd.DataFrame({"row": fold.valid, "fold": index}) for index, fold in enumerate(self.folds)]
        table = pd.concat(parts, ignore_index=True)
        return table.assign(audit=self.audit[table["row"]])


def make_split(
    examples: Examples,
    registry: Registry,
    seed: int,
    is_too_costly: Callable[[list[Fold]], bool] | None = None,
) -> Split:
    """Assign examples to folds, and choose the audit rows. Extra rows change neither.

    Args:
        examples: The training examples. Their task may name a validator.
        registry: Supplies the validators. By default, the most suitable one is used.
        seed: The random seed.
        is_too_costly: Given the validator's folds, returns whether to use its single holdout instead.

    Raises:
        InputError: The validator returns no fold, or an invalid one.
    """
    own = drop_extra_rows(examples)
    name, validator = _choose_validator(own, registry)
    entry = registry.entries["validators"].get(name) if isinstance(own.task.validator, str | None) else None
    rng = np.random.default_rng(seed)
    folds = [fold if isinstance(fold, Fold) else Fold(*fold) for fold in validator.split(own, rng)]
    if entry and entry.is_built_in:
        # These return the requested index of folds even where the data cannot fill them all.
        folds = [fold for fold in folds if len(fold.train) and len(fold.valid)]
    if is_too_costly and is_too_costly(folds):
        holdout = validator.make_holdout(own, rng)
        folds = [holdout] if holdout and len(holdout.train) and len(holdout.valid) else folds
    folds = check_folds(name, validator, folds, own)
    parity_rows = own.select_parity_rows(PARITY_ROW_COUNT, rng)
    audit = np.pad(_build_audit_mask(own, folds, rng), (0, examples.extra_row_count))
    # A user's own folds may be a single holdout, whose rows the bundle should still learn from.
    is_holdout = entry is None and len(np.unique(np.concatenate([fold.train for fold in folds]))) < len(own)
    folds, has_unused_extra_rows = add_extra_rows(folds, validator, examples)
    split = Split(name, validator.forward, folds, audit, parity_rows, is_holdout or has_unused_extra_rows)
    if entry and entry.is_built_in and not split.requires_refit and not examples.extra_row_count:
        return replace(split, repeated_folds=_make_repeated_folds(examples, validator, folds, rng))
    return split


def _make_repeated_folds(
    examples: Examples, validator: Validator, folds: list[Fold], rng: np.random.Generator
) -> list[Fold]:
    """Return further partitions of a small `examples` by `validator`, if its `folds` are a partition."""
    if len(examples) > MAX_REPEATED_ROWS or sum(len(fold.valid) for fold in folds) != len(examples):
        return []
    repeated_folds: list[Fold] = []
    for _ in range(REPEAT_COUNT):
        repeat = [fold for fold in validator.split(examples, rng) if len(fold.train) and len(fold.valid)]
        if len(repeat) == len(folds):
            repeated_folds += repeat
    return repeated_folds


def _choose_validator(examples: Examples, registry: Registry) -> tuple[str, Validator]:
    if selected := load_validator(examples.task, registry):
        name, validator = selected
        for column in set(validator.list_columns()) - examples.training_only.keys():
            raise InputError(
                f"Validator {name!r} reads the column {column!r}, but kind={examples.task.kind!r} has no "
                "training-only columns. Choose another `validator`, and remove any `fold_column`."
            )
        return selected
    validators = registry.all("validators", examples.task.kind)
    return max(validators.items(), key=lambda pair: pair[1].suitability(examples))


def _build_audit_mask(examples: Examples, folds: list[Fold], rng: np.random.Generator) -> Array:
    """Return a mask of every n-th unit of each fold, in order of target so that classes are stratified."""
    validated = np.zeros(len(examples), bool)
    validated[np.concatenate([fold.valid for fold in folds])] = True
    if (selected := examples.select_audit_rows(folds)) is not None:
        return selected & validated
    stride = int(
        np.clip(count_units(examples, np.flatnonzero(validated)) // MIN_AUDIT_ROWS, 2, MAX_AUDIT_STRIDE)
    )
    units = _choose_audit_units(examples, folds)
    target = np.bincount(units, examples.target) / np.maximum(np.bincount(units), 1)
    chosen = np.zeros(len(target), bool)
    seen = np.zeros(len(target), bool)
    for fold in folds:
        members = rng.permutation(np.unique(units[fold.valid]))
        members = members[~seen[members]]
        seen[members] = True
        start = rng.integers(min(stride, len(members))) if len(members) > 1 else 1
        chosen[members[np.argsort(target[members], kind="stable")][start::stride]] = True
    audit = chosen[units] & validated
    if examples.classes and len(audited_classes := np.unique(examples.target[audit])) == 1:
        # Metrics such as AUC need two classes. Each fold keeps a unit for early stopping.
        tuning = [fold.valid[~audit[fold.valid]] for fold in folds]
        movable_rows = np.concatenate(
            [rows if len(np.unique(units[rows])) > 1 else rows[:0] for rows in tuning]
        )
        if len(candidates := movable_rows[examples.target[movable_rows] != audited_classes[0]]):
            audit |= (units == units[rng.choice(candidates)]) & validated
    return audit


def _choose_audit_units(examples: Examples, folds: list[Fold]) -> Array:
    """Return `examples.units`, or rows (whole queries, if any) where folds have too few units to divide."""
    counts = [len(np.unique(examples.units[fold.valid])) for fold in folds]
    if min(counts) >= MAX_AUDIT_STRIDE or (examples.linked_units is not None and max(counts) > 1):
        return examples.units
    return np.arange(len(examples)) if examples.query is None else examples.query
