"""Converts candidate formulas to features, with the columns and the step that they need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched

from podium.arrays import Array, Rows, compute_digest
from podium.expressions import Column, Expr, Vocabulary, evaluate
from podium.features import TRAINING_PREFIX, Feature, Proposal, select_training_columns
from podium_table.history.aggregation.specs import BLOCK_COLUMN, Aggregation
from podium_table.history.aggregation.step import History
from podium_table.history.synthesis.formulas import FeatureFormula
from podium_table.history.synthesis.profiling import TableProfile
from podium_table.operators import MAX_UNENCODED_LEVELS, build_target_mean_features


def propose_block(profile: TableProfile, candidates: Sequence[FeatureFormula]) -> Proposal:
    """Return features whose aggregations share one [N, A] column, which is fastest to serve.

    Args:
        profile: The examples and their side tables.
        candidates: The features to propose.
    """
    step = profile.build_step({BLOCK_COLUMN: _list_aggregations(candidates)})
    columns = _compute_columns(profile, step)
    return Proposal(
        _build_features(profile, candidates, locate_aggregations([step]), columns), columns, [step]
    )


def propose_columns(
    profile: TableProfile, candidates: Sequence[FeatureFormula], existing_columns: dict[Aggregation, Column]
) -> Proposal:
    """Return features with one column per aggregation, so that rejected ones can be dropped.

    Args:
        profile: The examples and their side tables.
        candidates: The features to propose.
        existing_columns: The aggregations that earlier steps compute, which are reused.
    """
    step = profile.build_step(
        {
            f"${compute_digest(aggregation)}": [aggregation]
            for aggregation in _list_aggregations(candidates)
            if aggregation not in existing_columns
        }
    )
    columns = {name: x.copy() for name, x in _compute_columns(profile, step).items()} if step.blocks else {}
    features = _build_features(profile, candidates, existing_columns | locate_aggregations([step]), columns)
    return Proposal(features, columns, [step] if columns else [])


def evaluate_candidates(
    profile: TableProfile, candidates: Sequence[FeatureFormula], rows: Array
) -> Iterator[Array]:
    """Return the training values of each candidate, as a lazy sequence of [N] arrays.

    Args:
        profile: The examples and their side tables.
        candidates: The features to evaluate.
        rows: [N] example indices.
    """
    step = profile.build_step({BLOCK_COLUMN: _list_aggregations(candidates)})
    exprs = _build_expressions(candidates, locate_aggregations([step]))
    row_columns = {name for expr in exprs for name in expr.columns()} - {BLOCK_COLUMN}
    values = profile.compute_values(step, rows, is_fresh=profile.trains_on_fresh_history)
    columns = step.split_blocks(values) | {name: profile.examples.columns[name][rows] for name in row_columns}
    return (evaluate(expr, columns) for expr in exprs)


def locate_aggregations(steps: Iterable[object]) -> dict[Aggregation, Column]:
    """Return the prepared column of each aggregation of the `History` steps in `steps`."""
    return {
        aggregation: Column(name, index if len(block) > 1 else None)
        for step in steps
        if isinstance(step, History)
        for name, block in step.blocks.items()
        for index, aggregation in enumerate(block)
    }


def batch_unseen(
    candidates: Iterable[FeatureFormula], size: int, seen: set[str]
) -> Iterator[Sequence[FeatureFormula]]:
    """Return lazy batches of the candidates whose names are new.

    Args:
        candidates: The candidates, possibly with repeats.
        size: The maximum batch size.
        seen: The names to skip. Each name that is batched is added to it.
    """

    def iterate_unseen() -> Iterator[FeatureFormula]:
        for candidate in candidates:
            if candidate.name not in seen:
                seen.add(candidate.name)
                yield candidate

    return batched(iterate_unseen(), size, strict=False)


def _compute_columns(profile: TableProfile, step: History) -> Rows:
    columns = step.split_blocks(profile.compute_values(step))
    if profile.trains_on_fresh_history:
        fresh = step.split_blocks(profile.compute_values(step, is_fresh=True))
        columns |= {TRAINING_PREFIX + name: values for name, values in fresh.items()}
    return columns


def _list_aggregations(candidates: Sequence[FeatureFormula]) -> list[Aggregation]:
    return list(
        dict.fromkeys(aggregation for candidate in candidates for aggregation in candidate.aggregations)
    )


def _build_expressions(
    candidates: Sequence[FeatureFormula], columns: dict[Aggregation, Column]
) -> list[Expr]:
    return [
        candidate.build_expression(*(columns[aggregation] for aggregation in candidate.aggregations))
        for candidate in candidates
    ]


def _build_features(
    profile: TableProfile,
    candidates: Sequence[FeatureFormula],
    locations: dict[Aggregation, Column],
    columns: Rows,
) -> list[Feature]:
    examples = profile.examples
    training_columns = select_training_columns(examples.columns | columns)
    features = []
    for candidate, expr in zip(candidates, _build_expressions(candidates, locations), strict=True):
        if not candidate.is_category:
            features.append(Feature(candidate.name, expr))
            continue
        code = Vocabulary(expr, evaluate(expr, training_columns))
        features.append(Feature(candidate.name, code))
        if len(code.values) > MAX_UNENCODED_LEVELS:
            features += build_target_mean_features(candidate.name, code, examples)
    return features
