"""Operators' proposals, cached across runs under a hash of all that they depend on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from podium.arrays import compute_digest
from podium.atomic_write import is_within
from podium.engine.context.job_limits import RecordedLimits
from podium.engine.context.job_store import JobStore
from podium.errors import InputError
from podium.features import FeatureSet, Proposal

MIN_TIME_FRACTION = 0.7
"""A proposal is reused if it had this fraction of the time that its operator would now get."""

type RecordedProposal = tuple[Proposal, RecordedLimits]


@dataclass(frozen=True)
class FeatureCache:
    """The contents of a --cache directory.

    Attributes:
        store: The directory.
        code_hash: The hash of the source code, because entries are pickles.
        task_hash: The hash of the data, the seed, the plugins and the task keys that operators read.
    """

    store: JobStore
    code_hash: str
    task_hash: str

    def get(self, operator: str, known: FeatureSet, seconds: float) -> RecordedProposal | None:
        """Return the proposal of `operator` on `known`, or None if no entry had enough of `seconds`."""
        if (key := self._compute_key(operator, known)) not in self.store:
            return None
        try:
            cached_seconds, entry = self.store.get(key)
        except InputError:
            return None  # The operator runs again, and replaces the damaged entry.
        return entry if cached_seconds >= MIN_TIME_FRACTION * seconds else None

    def put(self, operator: str, known: FeatureSet, seconds: float, entry: RecordedProposal) -> None:
        """Save `entry`, which `operator` proposed on `known` with a time limit of `seconds`."""
        self.store.put(self._compute_key(operator, known), (seconds, entry))

    def count_outdated(self) -> int:
        """Return the number of entries that other source code wrote, which `get` never reads."""
        paths = self.store.directory.glob("*-*")
        keys = [path.name for path in paths if not path.name.startswith(f"{self.code_hash}-")]
        return sum(bool(re.fullmatch(r".+-[0-9a-f]{20}", key)) for key in keys)

    def _compute_key(self, operator: str, known: FeatureSet) -> str:
        names = [feature.name for feature in known.features]
        return f"{self.code_hash}-{operator}-{compute_digest(self.task_hash, names)}"


def check_cache_directory(directory: Path, protected_paths: Iterable[Path]) -> None:
    """Raise InputError if `directory` is a file, or lies within one of `protected_paths`."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"--cache {directory} is a file. Give a directory.")
    for path in protected_paths:
        if is_within(directory, path):
            raise InputError(
                f"--cache {directory} is within {path}, which the run reads or writes. Choose another."
            )
