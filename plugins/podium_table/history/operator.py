"""The registered operator and generator. Every run loads them, so they import numba only on use."""

from collections.abc import Iterator
from typing import override

from podium.examples import Examples
from podium.features import FeatureSet, Operator, Proposal, Trying
from podium.settings import NonNegativeFloat, PositiveInt, SettingTypes
from podium_table.candidates import Generator, Round
from podium_table.history.aggregation.specs import BLOCK_COLUMN
from podium_table.history.storage.join_graph import find_reachable_tables


class SideTables(Operator):
    """Proposes the initial features from the task's side tables."""

    stage = 1
    share = 0.15
    setting_types: SettingTypes = {
        "features": PositiveInt,
        "large_table": PositiveInt,
        "stale": bool,
        "own_keys": str | list[str],
        "label_delay": NonNegativeFloat | str,
    }

    @override
    def applies(self, examples: Examples) -> bool:
        settings = examples.task.settings.get("history", {})
        return bool(find_reachable_tables(examples) or settings.keys() & {"own_keys", "label_delay"})

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        from podium_table.history.synthesis.initial import propose_initial_features

        return propose_initial_features(known, trying)


class HistoryCandidates(Generator):
    """Offers further side-table features to the feature search."""

    @override
    def batches(self, round: Round) -> Iterator[Proposal]:
        if BLOCK_COLUMN in round.examples.columns:
            from podium_table.history.synthesis.generator import generate_candidates

            yield from generate_candidates(round)
