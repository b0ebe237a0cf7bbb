"""Exports the best ensemble whose measured latency is within the limit."""

import math
import time
from dataclasses import dataclass

import numpy as np
import onnx

from podium.arrays import Rows
from podium.bundle import Bundle
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.export.graph import BundleBuilder, write_bundle
from podium.engine.export.quantiles import QuantileModel, fit_quantiles
from podium.engine.search.cost_model import CostModel
from podium.engine.search.selection import Ensemble, Selection, fit_ensemble, select_members
from podium.errors import InputError
from podium.examples import Examples

MAX_EXPORT_ATTEMPTS = 6


@dataclass(frozen=True)
class ExportResult:
    """An exported ensemble.

    Attributes:
        ensemble: The fitted blend and its trials.
        bundle: The bundle, which has been written.
        latency_ms: Its measured time for one row.
        quantiles: The model of the task's `quantiles`, if it has any.
        quantile_limits: The record of fitting that model.
    """

    ensemble: Ensemble
    bundle: Bundle
    latency_ms: float
    quantiles: QuantileModel | None
    quantile_limits: RecordedLimits | None


def export_ensemble(
    builder: BundleBuilder,
    examples: Examples,
    cost_model: CostModel,
    max_seconds: float,
    max_latency_ms: float | None,
    quantile_limits: JobLimits,
) -> ExportResult:
    """Select members and write their bundle. One that is too slow is rebuilt with a lower latency target.

    Args:
        builder: Its leaderboard has at least one finished trial.
        examples: Those of the newest feature stage.
        cost_model: Estimates the export time and latency of candidate members.
        max_seconds: The limit on the estimated export time.
        max_latency_ms: The limit on the measured time for one row.
        quantile_limits: The limits on fitting the task's `quantiles`.

    Raises:
        InputError: Even the fastest model exceeds `max_latency_ms`.
    """
    leaderboard = builder.leaderboard
    limit_ms = max_latency_ms or math.inf
    target_seconds = limit_ms / 1000
    for attempt in range(1, MAX_EXPORT_ATTEMPTS + 1):
        if attempt == MAX_EXPORT_ATTEMPTS:
            target_seconds = 0  # This selects the fastest trial.
        selection = select_members(leaderboard, cost_model, max_seconds, target_seconds)
        ensemble = fit_ensemble(examples, leaderboard.split, selection, builder.context.registry)
        result, model = _build_result(builder, ensemble, quantile_limits)
        if (latency_ms := result.latency_ms) <= limit_ms:
            write_bundle(result.bundle, model)
            return result
        estimate = cost_model.estimate_latency(ensemble.members)
        if estimate > target_seconds:
            break  # No selection met the target, so this is already the fastest trial.
        target_seconds = estimate * min(0.9, limit_ms / latency_ms)
    raise InputError(
        f"max_latency is {limit_ms:g} ms, but the fastest model takes {latency_ms:.3g} ms a row. "
        "Raise --max-latency to that, and the same command will resume the finished jobs."
    )


def export_candidates(
    builder: BundleBuilder,
    examples: Examples,
    selection: Selection,
    quantile_limits: JobLimits | RecordedLimits,
) -> ExportResult:
    """Blend trials that are already selected, and write their bundle with no limits.

    Args:
        builder: Its leaderboard holds the trials of `selection`.
        examples: Those of the newest feature stage.
        selection: Finished trials.
        quantile_limits: The limits on fitting the task's `quantiles`, or their record.
    """
    ensemble = fit_ensemble(examples, builder.leaderboard.split, selection, builder.context.registry)
    result, model = _build_result(builder, ensemble, quantile_limits)
    write_bundle(result.bundle, model)
    return result


def _build_result(
    builder: BundleBuilder, ensemble: Ensemble, quantile_limits: JobLimits | RecordedLimits
) -> tuple[ExportResult, onnx.ModelProto]:
    quantiles, recorded_limits = None, None
    if ensemble.examples.task.quantiles:
        # The features of a first-level member need no step that the bundle would otherwise omit.
        records = builder.leaderboard.list_with_dependencies(ensemble.members)
        stages = [record.stage.known for record in records if record.stage.level == 1]
        known = max(stages, key=lambda stage: len(stage.features))
        effort = builder.context.create_effort(quantile_limits)
        quantiles = fit_quantiles(known, builder.context.split, ensemble.predictions[:, 0], effort)
        recorded_limits = RecordedLimits.from_effort(effort)
    bundle, model = builder.build_bundle(ensemble, quantiles)
    latency_ms = measure_latency_ms(bundle, builder.build_sample_request(bundle.manifest.inputs))
    return ExportResult(ensemble, bundle, latency_ms, quantiles, recorded_limits), model


def measure_latency_ms(bundle: Bundle, row: Rows) -> float:
    """Return the median milliseconds in which `bundle` scores `row`, over 5 to 50 calls."""
    bundle.score(row)  # The first call traces the row programs.
    durations: list[float] = []
    while len(durations) < 5 or (len(durations) < 50 and sum(durations) < 0.05):
        start_time = time.perf_counter()
        bundle.score(row)
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))
