"""Selects the fastest proxy whose ranking of a few families agrees with their ranking by full training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.stats import kendalltau

from podium.arrays import Array
from podium.effort import Effort
from podium_graph.architectures import TOP_FAMILY_COUNT, Candidate
from podium_graph.examples import NodeExamples
from podium_graph.networks.proxy_evaluation import DEFAULT_PROXY, FULL_TRAINING, PROXIES, ProxyEvaluator

PROBE_FAMILY_COUNT = 5
MIN_KENDALL_TAU = 0.75
"""With five families, it allows one discordant pair."""
CALIBRATION_TIME_MARGIN = 3.0
"""The time needed for full training of the probes, the proxies and the ranking, relative to the first."""


@dataclass(frozen=True)
class Calibration:
    """How one proxy compares with full training.

    Attributes:
        name: The proxy's name.
        tau: Kendall's rank correlation of the families' errors, from -1 to 1. NaN if all errors are tied.
        speed_up: The time of full training divided by the proxy's time.
    """

    name: str
    tau: float
    speed_up: float

    @classmethod
    def from_candidates(
        cls, name: str, proxied: Sequence[Candidate], reference: Sequence[Candidate]
    ) -> Calibration:
        """Compare the results `proxied` of the proxy `name` with the same families' `reference` results."""
        errors = ([candidate.error for candidate in results] for results in (proxied, reference))
        proxy_seconds, full_seconds = (
            sum(candidate.seconds for candidate in results) for results in (proxied, reference)
        )
        return cls(name, float(kendalltau(*errors).statistic), full_seconds / max(proxy_seconds, 1e-9))


def select_proxy(
    examples: NodeExamples,
    rows: Array,
    families: Sequence[str],
    effort: Effort,
    *,
    bag_count: int,
    calibrate: bool = True,
) -> tuple[ProxyEvaluator, list[Calibration]]:
    """Select the proxy with the highest speed-up among those whose tau is at least `MIN_KENDALL_TAU`.

    Args:
        examples: The labeled nodes and their graph.
        rows: The indices of the examples whose labels may be read.
        families: The families to rank. The first `PROBE_FAMILY_COUNT` are the probes.
        effort: The deadline, threads and seed.
        bag_count: The number of train and validation splits of each evaluation.
        calibrate: False selects the default proxy, as do too little time and too few families to rank.

    Returns:
        The selected evaluator, which is full training if no proxy agrees with it; and the comparisons made.
    """
    create_evaluator = partial(ProxyEvaluator, examples, rows, effort, bag_count)
    default = create_evaluator()
    if not calibrate or len(families) <= TOP_FAMILY_COUNT:
        return default, []
    probes = families[:PROBE_FAMILY_COUNT]
    # The default proxy's ranking reuses these results, so the estimate costs no training.
    timed = default.evaluate_families(families[:TOP_FAMILY_COUNT])
    network_seconds = np.mean([candidate.epoch_seconds * candidate.settings["epochs"] for candidate in timed])
    required_seconds = CALIBRATION_TIME_MARGIN * len(probes) * bag_count * float(network_seconds)
    if effort.decide("skip_calibration", lambda: required_seconds > effort.remaining):
        return default, []
    full = create_evaluator(FULL_TRAINING)
    reference = full.evaluate_families(probes)
    if len(reference) < len(timed):
        # The deadline has passed, and `full` could rank fewer families than `default` has already.
        return default, []
    calibrations: list[Calibration] = []
    for proxy in PROXIES:
        evaluator = default if proxy is DEFAULT_PROXY else create_evaluator(proxy)
        proxied = evaluator.evaluate_families(probes)
        if min(len(proxied), len(reference)) < len(probes):
            break
        calibrations.append(Calibration.from_candidates(proxy.name, proxied, reference))
        if calibrations[-1].tau >= MIN_KENDALL_TAU:
            return evaluator, calibrations
    return full, calibrations
