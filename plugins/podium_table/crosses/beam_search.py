"""AutoCross's beam search: bin the numbers, then repeatedly add the best cross of the fields so far."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations, islice

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.expressions import Bin, Code, Evaluator, Expr
from podium.features import Feature, FeatureSet, Trying
from podium.formulas import cross_codes
from podium_table.candidates import CROSS_FITTED
from podium_table.crosses.binning import compute_bin_edges
from podium_table.crosses.evaluation import NO_FIELD, CrossEvaluator, EncodedField

BIN_COUNTS = (4, 10, 32, 100)
MAX_BASE_FIELDS = 32
MAX_TRIPLES = 1_200
BEAM_WIDTH = 60
"""The number of candidates that one round passes to the next, beside the crosses of the newest field."""
MAX_REFITS_PER_ROUND = 4
MIN_STANDARD_ERRORS = 3.0
"""The loss reduction that accepts a cross. It is high because the cross is the best of many candidates."""
MIN_RELATIVE_GAIN = 5e-4
MAX_REDUNDANT_RATIO = 1.1
"""Two codes are redundant if crossing them multiplies the count of distinct values by at most this."""
MAX_ORDER = 5
MIN_SPARSE_LEVELS = 500

type Candidate = tuple[int, ...]
"""Two or three indices into `BeamSearch.fields`."""


@dataclass(frozen=True)
class Field:
    """A categorical input of the regression: a category, a binned number, or a cross of these.

    Attributes:
        labels: The label of each base field in it, such as "age[4 bins]", by the name of its feature.
        code: Its value for each row.
        gain: For a cross, the fraction of the validation loss that it removed.
    """

    labels: dict[str, str]
    code: Code
    gain: float = 0.0

    @property
    def name(self) -> str:
        """The labels, joined by " x "."""
        return " x ".join(self.labels.values())

    @property
    def is_sparse(self) -> bool:
        """Whether it has over `MIN_SPARSE_LEVELS` values, and holds only categories."""
        is_categorical = all(name == label for name, label in self.labels.items())
        return self.code.levels > MIN_SPARSE_LEVELS and is_categorical


class BeamSearch:
    """One search for crosses. The constructor selects the base fields.

    Args:
        known: The examples, and the features to cross.
        trying: The folds, and the effort whose deadline ends the search.
        evaluate: An evaluator over the examples' columns.
        max_crosses: The maximum number of crosses to accept.

    Attributes:
        fields: The base fields, followed by the crosses accepted so far.
        evaluator: Holds each fold's regression on `fields`.
    """

    def __init__(self, known: FeatureSet, trying: Trying, evaluate: Evaluator, max_crosses: int) -> None:
        self._evaluate = evaluate
        self._effort = trying.effort
        self._max_crosses = max_crosses
        self._tried_labels: set[frozenset[str]] = set()
        self.evaluator = CrossEvaluator(
            known.examples, trying.folds, MAX_BASE_FIELDS + max_crosses, trying.effort
        )
        self.fields = self._select_base_fields(known.features) if self.evaluator.folds else []
        self._base_count = len(self.fields)

    def find_crosses(self) -> list[Field]:
        """Return the crosses accepted until `max_crosses`, the deadline, or a round that accepts none."""
        if self._base_count < 2:
            return []
        self.evaluator.fit_base_fields([self._encode_field(field) for field in self.fields])
        candidates: list[Candidate] = list(combinations(range(self._base_count), 2))
        # A pure three-way interaction has no informative pair, so triples are tried once when pairs fail.
        triples = list(islice(self._generate_triples(), MAX_TRIPLES))
        max_field_count = self._base_count + self._max_crosses
        while len(self.fields) < max_field_count and not self._effort.should_stop("autocross_round"):
            beam = self._rank_candidates(candidates)[:BEAM_WIDTH]
            if self._accept_best_cross(beam):
                newest = len(self.fields) - 1
                candidates = [*beam, *((other, newest) for other in range(newest))]
            elif triples:
                candidates = [*beam, *triples]
                triples = []
            else:
                break
        return self.fields[self._base_count :]

    def _select_base_fields(self, features: Sequence[Feature]) -> list[Field]:
        """Return fields by descending gain, with each feature's best field before any feature's second."""
        entries = []
        for feature in features:
            if CROSS_FITTED in feature.tags:
                continue
            if self._effort.should_stop("autocross_base_field"):
                break
            if isinstance(feature.source, Expr) and (
                fields := self._build_fields(feature.name, feature.source)
            ):
                gains = self.evaluator.estimate_field_gains([self._evaluate(field.code) for field in fields])
                # Keep the better half, and the coarsest binning, whose crosses have most rows per cell.
                kept = dict.fromkeys([*np.argsort(-gains)[: len(fields) // 2], 0])
                entries += [(rank > 0, -gains[index], fields[index]) for rank, index in enumerate(kept)]
        return [field for *_, field in sorted(entries, key=lambda entry: entry[:2])[:MAX_BASE_FIELDS]]

    def _build_fields(self, name: str, source: Expr) -> list[Field]:
        if isinstance(source, Code):
            return [Field({name: name}, source)]
        return [
            Field({name: f"{name}[{len(edges) + 1} bins]"}, Bin(source, edges))
            for edges in compute_bin_edges(self._evaluate(source), BIN_COUNTS)
            if len(edges)
        ]

    def _generate_triples(self) -> Iterator[Candidate]:
        """Yield the triples of base fields, those of the best fields first."""
        return ((*pair, last) for last in range(self._base_count) for pair in combinations(range(last), 2))

    def _merge_labels(self, candidate: Candidate) -> dict[str, str]:
        return {name: label for index in candidate for name, label in self.fields[index].labels.items()}

    def _rank_candidates(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the untried, distinct candidates that hold no number at two bin counts, best first."""
        seen_labels = set(self._tried_labels)
        eligible = []
        for candidate in candidates:
            labels = frozenset(label for index in candidate for label in self.fields[index].labels.values())
            if labels not in seen_labels and len(labels) == len(self._merge_labels(candidate)) <= MAX_ORDER:
                seen_labels.add(labels)
                eligible.append(candidate)
        padded = np.array([(*candidate, NO_FIELD)[:3] for candidate in eligible])
        return [eligible[index] for index in self.evaluator.rank_candidates(padded)] if eligible else []

    def _accept_best_cross(self, beam: Sequence[Candidate]) -> bool:
        """Refit with each top candidate until one lowers the loss significantly. Return whether one did."""
        # Further sweeps alone may lower the loss, so the baseline is refitted too.
        _, baseline_losses = self.evaluator.refit_with([])
        baseline = baseline_losses.sum()
        for cross in islice(self._generate_distinct_crosses(beam), MAX_REFITS_PER_ROUND):
            models, losses = self.evaluator.refit_with([self._encode_field(cross)])
            reductions = baseline_losses - losses
            if reductions.sum() > max(
                self._compute_noise_threshold(cross, reductions), MIN_RELATIVE_GAIN * baseline
            ):
                self.evaluator.accept_models(models)
                self.fields.append(replace(cross, gain=reductions.sum() / baseline))
                return True
        return False

    def _compute_noise_threshold(self, cross: Field, reductions: Array) -> float:
        # Once one sparse cross is significant, high-cardinality categories have many small interactions.
        if cross.is_sparse and any(accepted.is_sparse for accepted in self.fields[self._base_count :]):
            return 0
        return MIN_STANDARD_ERRORS * reductions.std() * len(reductions) ** 0.5

    def _generate_distinct_crosses(self, candidates: Sequence[Candidate]) -> Iterator[Field]:
        """Mark each candidate as tried, and yield its cross unless that is redundant with a field."""
        for candidate in candidates:
            if self._effort.should_stop("autocross_refit"):
                return
            labels = self._merge_labels(candidate)
            self._tried_labels.add(frozenset(labels.values()))
            codes = [self.fields[index].code for index in candidate]
            code = reduce(lambda first, second: cross_codes(first, second, self._evaluate), codes)
            if not any(self._is_redundant(code, field.code) for field in self.fields):
                yield Field(labels, code)

    def _is_redundant(self, first: Code, second: Code) -> bool:
        counts = [len(pd.unique(self._evaluate(code))) for code in (first, second)]
        limit = MAX_REDUNDANT_RATIO * min(counts)
        return (
            max(counts) <= limit and len(pd.unique(self._evaluate(first * second.levels + second))) <= limit
        )

    def _encode_field(self, field: Field) -> EncodedField:
        return self._evaluate(field.code), field.code.levels
