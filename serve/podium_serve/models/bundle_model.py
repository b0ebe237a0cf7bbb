"""A served bundle, loaded and warmed up."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import override

import numpy as np

from podium.arrays import Array, Rows, count_rows
from podium.bundle import Bundle, load
from podium.bundle.runtime import compile_eagerly
from podium.errors import InputError, PodiumError, make_import_error
from podium.manifest import Input, Manifest, Tensor
from podium_serve.events.live_bundle import LiveBundle, has_tables
from podium_serve.events.log import EventLog, get_log_path
from podium_serve.models.batching import Batcher, ResultCallback
from podium_serve.models.served_model import ServedModel
from podium_serve.observability.input_counts import InputCounter
from podium_serve.observability.metrics import BATCH_ROWS
from podium_serve.wire.signature import Signature


class BundleModel(ServedModel):
    """A bundle, whose requests are scored in batches.

    Args:
        name: The model's name.
        version: Its version, as a decimal number.
        directory: Its run or bundle directory.
        threads: The number of scoring threads per batch.
        accepts_events: Whether to create an event log. An existing one is always applied.

    Raises:
        InputError: The bundle cannot be loaded, or cannot score.
    """

    platform = "podium_onnx"

    def __init__(self, name: str, version: str, directory: Path, threads: int, accepts_events: bool) -> None:
        with compile_eagerly():
            bundle = load(directory, threads=threads)
        bundle.preload_state()
        if has_tables(bundle) and (accepts_events or get_log_path(bundle.folder).exists()):
            self.live_bundle = LiveBundle(bundle, EventLog(bundle.folder))
        get_bundle = self.live_bundle.apply_entries if self.live_bundle else lambda: bundle
        fixed_seconds = _warm_up_bundle(get_bundle())
        counter = InputCounter(name, version, bundle)
        batch_rows = BATCH_ROWS.labels(name, version)

        # Not a method: with no cycle through `self`, a replaced model's memory is freed at once.
        def score_batch(rows: Rows) -> Rows:
            outputs = get_bundle().score(rows)
            batch_rows.observe(count_rows(rows))
            counter.add_rows(rows)
            return outputs

        signature = Signature(bundle.manifest, _describe_explanations(bundle))
        super().__init__(name, version, signature)
        self._counter = counter
        self._empty_outputs = signature.create_empty_outputs()
        self._batcher = Batcher(score_batch, bundle.manifest.batch_rows, fixed_seconds)
        # An explanation costs hundreds of predictions, so plain requests must not queue behind it.
        self._explanation_batcher = Batcher(
            lambda rows: get_bundle().compute_contributions(rows), bundle.manifest.batch_rows
        )

    @override
    def submit_rows(
        self,
        rows: Rows,
        output_names: Sequence[str],
        is_active: Callable[[], bool],
        on_result: ResultCallback,
    ) -> None:
        if not count_rows(rows):
            on_result(self._empty_outputs)
        elif self.signature.selects_optional_output(output_names):
            self._batcher.submit_rows(
                rows, is_active, partial(self._explain_rows, rows, is_active, on_result)
            )
        else:
            self._batcher.submit_rows(rows, is_active, on_result)

    def _explain_rows(
        self, rows: Rows, is_active: Callable[[], bool], on_result: ResultCallback, outputs: Rows | Exception
    ) -> None:
        if isinstance(outputs, Exception):
            on_result(outputs)
            return

        def merge_outputs(explanations: Rows | Exception) -> None:
            on_result(explanations if isinstance(explanations, Exception) else outputs | explanations)

        self._explanation_batcher.submit_rows(rows, is_active, merge_outputs)

    @override
    def flush_metrics(self) -> None:
        self._counter.flush()


def _describe_explanations(bundle: Bundle) -> list[Tensor]:
    try:
        return bundle.describe_explanations()
    except PodiumError:
        # This needs the plugin of the bundle's kind, which scoring does not.
        return []


def _warm_up_bundle(bundle: Bundle) -> float:
    """Score synthetic rows, to compile kernels and detect a broken bundle before the first request.

    Returns:
        The seconds of the fastest call, or 0 if the bundle's steps rejected every row.
    """
    durations = []
    failures = []
    for rows in _generate_synthetic_rows(bundle.manifest):
        start_time = time.perf_counter()
        try:
            _check_outputs(bundle.manifest, bundle.score(rows), count_rows(rows))
            durations.append(time.perf_counter() - start_time)
        except InputError:
            # A step may legitimately reject a synthetic value.
            continue
        except ModuleNotFoundError as error:
            raise make_import_error(f"The bundle {bundle.folder}", error.name or "", repr(error)) from error
        except Exception as error:
            failures.append(repr(error))
    if failures and not durations:
        raise InputError(f"{bundle.folder} cannot score: {failures[0]}. Export it again.")
    return min(durations, default=0)


def _check_outputs(manifest: Manifest, outputs: Rows, row_count: int) -> None:
    for output in manifest.outputs:
        if (len(outputs[output.name]), outputs[output.name].ndim) != (row_count, len(output.shape)):
            raise ValueError(
                f"Output {output.name!r} has shape {outputs[output.name].shape} for {row_count} rows, "
                f"expected {output.shape}."
            )


def _generate_synthetic_rows(manifest: Manifest) -> Iterator[Rows]:
    for row_count, is_blank, has_lists in itertools.product((1, 3), (True, False), (False, True)):
        yield {
            column.name: _generate_column(column, row_count, is_blank)
            for column in manifest.inputs
            if has_lists or not column.is_list
        }


def _generate_column(column: Input, row_count: int, is_blank: bool) -> Array:
    # The rows are distinct, since equal ones would hide a batch program that mixes rows.
    if column.is_numeric:
        values = np.full(row_count, np.nan) if is_blank else np.arange(1.0, row_count + 1)
    else:
        values = np.array(["" if is_blank else str(row + 1) for row in range(row_count)], object)
    return np.fromiter([values] * row_count, object, row_count) if column.is_list else values
