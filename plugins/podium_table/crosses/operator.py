"""The "autocross" operator: crosses as features for any model, and as readable rules for the report."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, override

import numpy as np
import pandas as pd
import pydantic

from podium.examples import Examples
from podium.expressions import Bin, Code, Evaluator, Vocabulary
from podium.features import Feature, FeatureSet, Operator, Proposal, Trying
from podium.results import Section
from podium.settings import SettingTypes
from podium_table.feature_search.screening import FeatureScreener, concatenate_columns
from podium_table.operators import generate_encodings

if TYPE_CHECKING:
    from podium_table.crosses.beam_search import BeamSearch

DEFAULT_MAX_CROSSES = 20
MAX_REPORTED_RULES = 20
SEARCH_TIME_FRACTION = 0.75
MIN_STANDARD_ERRORS = 1.5
MIN_DEFERRED_ROWS = 3000
"""With fewer rows, the search ends within a few seconds."""
DEFERRED_RANK = 17


class AutoCross(Operator):
    """Searches for crosses of categories and binned numbers. The setting `crosses` limits their number."""

    stage = 3
    share = 0.1
    setting_types: SettingTypes = {"crosses": Annotated[int, pydantic.Field(ge=1, le=500)]}

    @override
    def select_rank(self, examples: Examples) -> float | None:
        # Trees, kernels and networks find the interactions of numbers without crosses.
        is_numeric = 2 * len(examples.named("category")) < len(examples.roles)
        is_deferred = examples.task.kind == "table" and is_numeric and len(examples) >= MIN_DEFERRED_ROWS
        return DEFERRED_RANK if is_deferred else None

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        from podium_table.crosses.beam_search import BeamSearch

        evaluate = Evaluator(known.examples.columns)
        search_trying = replace(trying, effort=trying.effort.share(SEARCH_TIME_FRACTION))
        search = BeamSearch(
            known, search_trying, evaluate, trying.settings.get("crosses", DEFAULT_MAX_CROSSES)
        )
        if not (crosses := search.find_crosses()):
            return Proposal([])
        features = [Feature(cross.name, cross.code) for cross in crosses]
        encodings = list(generate_encodings(((cross.name, cross.code) for cross in crosses), known.examples))
        # Every later model would pay for the encodings, and trees often find the same crosses without them.
        if not trying.effort.should_stop("autocross_encodings") and _improves_trees(
            encodings, known, trying, evaluate
        ):
            features += encodings
        gains = pd.DataFrame(
            {"cross": [c.name for c in crosses], "% of loss": [100 * c.gain for c in crosses]}
        )
        rules = _generate_rules(search, known.examples.classes, evaluate)
        return Proposal(features, sections=_build_sections(gains, rules))


def _improves_trees(features: list[Feature], known: FeatureSet, trying: Trying, evaluate: Evaluator) -> bool:
    screener = FeatureScreener(known.examples, trying.folds, trying.effort)
    baseline = screener.encode_features(known.features, known.examples, evaluate)
    extended = concatenate_columns(baseline, screener.encode_features(features, known.examples, evaluate))
    return screener.score_features(extended).is_better_than(
        screener.score_features(baseline), MIN_STANDARD_ERRORS
    )


def _build_sections(gains: pd.DataFrame, rules: Iterator[tuple[str, int, float, float]]) -> list[Section]:
    rule_table = pd.DataFrame(rules, columns=["where", "rows", "effect", "strength"])
    return [
        Section(
            "Crosses",
            "The reduction in a regression's validation loss from each cross, in the order found.",
            gains,
            "bar",
        ),
        Section(
            "Strongest rules",
            "Weights of the regression. An effect is added to the log-odds, or to the predicted target.",
            rule_table.nlargest(MAX_REPORTED_RULES, "strength").drop(columns="strength"),
        ),
    ]


def _generate_rules(
    search: BeamSearch, classes: list[str], evaluate: Evaluator
) -> Iterator[tuple[str, int, float, float]]:
    """Yield the condition, row count, effect and strength (rows * effect^2) of each field's top 3 weights."""
    fold = search.evaluator.folds[0]
    codes = {field.name: field.code for field in search.fields}
    for field, term in zip(search.fields, fold.model.terms, strict=True):
        counts = np.bincount(term.codes, minlength=field.code.levels)
        for output, effects in enumerate(term.table * fold.targets.scale):
            strengths = counts * effects**2
            suffix = f" (for class {classes[output]})" if len(term.table) > 1 else ""
            for level in filter(counts.__getitem__, np.argsort(-strengths)[:3]):
                row = fold.rows[np.argmax(term.codes == level)]
                conditions = [
                    _format_condition(name, codes[label], evaluate(codes[label])[row])
                    for name, label in field.labels.items()
                ]
                yield " and ".join(conditions) + suffix, counts[level], effects[level], strengths[level]


def _format_condition(name: str, code: Code, value: int) -> str:
    if isinstance(code, Vocabulary):
        return f"{name} = {code.values[value]}" if value < code.missing else f"{name} is missing"
    if not isinstance(code, Bin):
        return f"{name} = {value}"
    if value > len(code.edges):
        return f"{name} is missing"
    bounds = [-np.inf, *code.edges, np.inf]
    return f"{bounds[value]:g} < {name} <= {bounds[value + 1]:g}"
