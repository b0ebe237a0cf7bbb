"""The operator that ranks the network families by proxy evaluation, for the `hierarchy` model."""

from dataclasses import astuple
from importlib.util import find_spec
from typing import override

import numpy as np
import pandas as pd

from podium.examples import Examples
from podium.features import FeatureSet, Operator, Proposal, Trying
from podium.results import Section
from podium.settings import PositiveInt, SettingTypes
from podium_graph.architectures import PROXY_FAMILIES, REQUIRES, Candidate, find_unsuitable_reason
from podium_graph.examples import require_node_examples


class ProxyEvaluation(Operator):
    """Proposes no features. Its result is the list of `Candidate` families, best first."""

    stage = 2
    share = 0.25
    setting_types: SettingTypes = {"bags": PositiveInt, "calibrate": bool}

    @override
    def applies(self, examples: Examples) -> bool:
        task = examples.task
        is_requested = "hierarchy" in (task.models or ["hierarchy"]) and "hierarchy" not in task.exclude
        return is_requested and bool(_list_usable_families(examples)) and all(map(find_spec, REQUIRES))

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        from podium_graph.networks.proxy_evaluation import DEFAULT_BAG_COUNT
        from podium_graph.networks.proxy_selection import MIN_KENDALL_TAU, select_proxy

        examples = require_node_examples(known.examples)
        families = _list_usable_families(examples)
        evaluator, calibrations = select_proxy(
            examples,
            np.union1d(*trying.folds[0]),
            families,
            trying.effort,
            bag_count=trying.settings.get("bags", DEFAULT_BAG_COUNT),
            calibrate=trying.settings.get("calibrate", True),
        )
        ranking = evaluator.rank_families(families)
        sections = [_build_ranking_section(ranking, evaluator.proxy.name)]
        if calibrations:
            table = pd.DataFrame(map(astuple, calibrations), columns=["proxy", "Kendall tau", "speed-up"])
            text = (
                "Each proxy is compared with full training, fastest first, until one reaches a Kendall tau "
                f"of {MIN_KENDALL_TAU}. If none does, full training ranks the families."
            )
            sections.append(Section("Proxy selection", text, table))
        return Proposal([], sections=sections, result=ranking)


def _list_usable_families(examples: Examples) -> list[str]:
    included = (name for name in PROXY_FAMILIES if name not in examples.task.exclude)
    return [name for name in included if not find_unsuitable_reason(examples, name)]


def _build_ranking_section(ranking: list[Candidate], proxy_name: str) -> Section:
    table = pd.DataFrame(
        {
            "family": candidate.family,
            "Brier score": candidate.error,
            "depths": " ".join(map(str, candidate.depths)),
            "weight decay": candidate.settings["decay"],
            "seconds per epoch": candidate.epoch_seconds,
        }
        for candidate in ranking
    )
    text = f"The families by the proxy {proxy_name!r}, best first. The best are then trained at full size."
    return Section("Proxy evaluation", text, table)
