"""`podium.blend`: blends finished runs, and other tools' predictions, that share the same folds."""

import logging
import time
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import onnx
import pandas as pd

from podium.arrays import Array, Rows, take_rows
from podium.bundle import Bundle, build_request, build_submission
from podium.bundle.nested_step import NestedBundles, score_member
from podium.bundle.runtime import create_runtime
from podium.bundle.storage import GRAPH_FILENAME, save_background
from podium.effort import count_allowed_cores
from podium.engine.artifacts import summary, writers
from podium.engine.artifacts.ownership import (
    BUNDLE_DIRECTORY,
    RESULT_FILE,
    list_output_names,
    list_protected_paths,
)
from podium.engine.artifacts.run_directory import RunDirectory
from podium.engine.blend_inputs import (
    BlendMember,
    FinishedRun,
    MetricChoice,
    Source,
    merge_test_rows,
    read_external_member,
)
from podium.engine.ensemble.fitting import FittedBlend, fit_blend
from podium.engine.ensemble.score_conversion import convert_scores
from podium.engine.export.graph import add_outputs, build_blank_request, describe_tensors, write_bundle
from podium.engine.export.latency import measure_latency_ms
from podium.engine.search.progress import open_progress
from podium.engine.training.parity import check_parity
from podium.errors import InputError
from podium.expressions import Column
from podium.manifest import Input, Manifest
from podium.onnx_graph import Graph
from podium.output_spec import QuantileOutput
from podium.parsing import to_text
from podium.results import LeaderboardRow, Result

logger = logging.getLogger("podium")

PARITY_ROW_COUNT = 128


def blend(
    runs: Sequence[Path | str],
    out: Path | str = "runs/blend",
    *,
    others: Sequence[tuple[Source, Source]] = (),
    test: Source | None = None,
    metric: MetricChoice = None,
    overwrite: bool = False,
) -> Result:
    """Blend finished runs into a new run.

    Args:
        runs: The runs' directories. The first determines the metric and the submission's layout. A run
            without a bundle counts as a pair of `others`.
        out: The output directory.
        others: Pairs of another tool's out-of-fold and test predictions. With any, no bundle is written.
        test: The test rows. By default, the first run's, with each other run's columns from its own test.
        metric: A registered name, "module:function", a `Metric` or a function. By default, the first run's,
            or rmse, logloss or accuracy in place of a Python function, which a run does not store.
        overwrite: Whether to replace a finished run in `out`.

    Returns:
        The blend's scores, with each member's weight on the leaderboard.

    Raises:
        InputError: There are fewer than two members, their folds or targets differ, or `out` cannot be used.
    """
    out = Path(out)
    directories = [Path(run) for run in runs]
    unserved = [path for path in directories if _is_submission_only(path)]
    others = [*((path / "oof.parquet", path / "submission.csv") for path in unserved), *others]
    finished_runs = [FinishedRun(path, metric) for path in directories if path not in unserved]
    _check_runs(directories, len(finished_runs), len(others), out)
    reference = finished_runs[0]
    manifest = _build_manifest(reference)
    registry = reference.bundle.registry
    test_rows = merge_test_rows(finished_runs, test)
    test_frame = test_rows.frames[0]
    member_list = [
        run.to_member(reference, frame) for run, frame in zip(finished_runs, test_rows.frames, strict=True)
    ]
    member_list += [read_external_member(*sources, reference, test_frame) for sources in others]
    has_bundle = not others and not test_rows.conflicts
    members = {f"member{index}": member for index, member in enumerate(member_list)}
    test_file = reference.result.test_file if test is None else summary.get_source_path(test)
    inputs = [Path(source) for source in [test_file, *chain(*others)] if isinstance(source, Path | str)]
    inputs += [path for run in directories for path in list_protected_paths(run)]
    if test_rows.has_added_columns:
        test_file = None  # No file has all of the columns, so the blend saves its own.
    directory = RunDirectory(out, inputs)
    staging_directory = directory.staging_directory
    output_names = list_output_names(manifest.answer.format, registry, stores_test=not test_file)
    with (
        directory.lock(output_names, may_replace=overwrite, remedy="--overwrite"),
        open_progress(time.time, time.time(), 0, quiet=True) as progress,
    ):
        predictions = {key: member.out_of_fold for key, member in members.items()}
        fitted = fit_blend(reference.examples, reference.split, predictions)
        latency_ms = None
        if has_bundle:
            selected = {
                key: run
                for key, run in zip(members, finished_runs, strict=True)
                if key in fitted.blend.weights
            }
            bundle, latency_ms = _export_blend(
                fitted, reference, selected, test_frame, staging_directory / BUNDLE_DIRECTORY
            )
        if test_frame is not None:
            if not has_bundle:
                outputs = _blend_outputs(
                    fitted, {key: member.predict_test() for key, member in members.items()}
                )
                submission = build_submission(manifest, test_frame, outputs, registry)
            else:
                submission = bundle.predict(test_frame)
            writers.write_submission(submission, manifest.answer, registry, staging_directory)
            if not test_file:
                writers.write_test_rows(test_frame, staging_directory)
        progress.end_phase("blending")
        warnings = _list_warnings(reference, test_rows.conflicts)
        for message in warnings:
            logger.warning("%s", message)
        fields = summary.summarize_scores(fitted, reference.split) | {
            "latency_ms": latency_ms,
            "folder": out,
            "warnings": warnings,
            "leaderboard": [
                _build_leaderboard_row(member, fitted.blend.weights.get(key, 0.0), reference)
                for key, member in members.items()
            ],
            "features": list(dict.fromkeys(name for run in finished_runs for name in run.result.features)),
            "test_file": test_file,
        }
        result = reference.result.model_copy(update=fields)
        predictions_by_name = {member.name: member.out_of_fold for member in member_list}
        writers.write_results(
            result, fitted, reference.split, predictions_by_name, [], progress, staging_directory
        )
        directory.commit()
        return result


def _is_submission_only(directory: Path) -> bool:
    return (directory / RESULT_FILE).exists() and not (directory / BUNDLE_DIRECTORY).exists()


def _check_runs(directories: list[Path], run_count: int, external_count: int, out: Path) -> None:
    if not run_count or run_count + external_count < 2:
        raise InputError(
            "A blend needs a run with a bundle, and at least one more run or pair of outside files: "
            f"got {run_count} with a bundle in `runs` and {external_count} others."
        )
    if out.resolve() in [directory.resolve() for directory in directories]:
        raise InputError(f"--out {out} is one of the runs to blend. Choose another directory.")


def _build_manifest(reference: FinishedRun) -> Manifest:
    """Return the manifest of `reference`, with the blend's metric and without quantiles."""
    manifest = reference.bundle.manifest
    update: dict[str, object] = {"metric": reference.examples.metric.name}
    if isinstance(manifest.output_spec, QuantileOutput):
        if manifest.answer.format:
            raise InputError(
                f"{reference.directory} submits `quantiles` in a contest's format, but a blend has none. "
                "Put a run without `quantiles` first."
            )
        update["output_spec"] = manifest.answer.derive_output_spec(manifest.classes)
    return manifest.model_copy(update=update)


def _list_warnings(reference: FinishedRun, conflicts: list[str]) -> list[str]:
    warnings = list(reference.warnings)
    if isinstance(reference.bundle.manifest.output_spec, QuantileOutput):
        warnings.append(f"A blend predicts no quantiles, so those of {reference.directory} are left out.")
    if conflicts:
        warnings.append(
            f"The runs' test rows have different values in {sorted(set(conflicts))}, so no request can serve "
            "them all, and the blend has no bundle. To get one, give those columns different names."
        )
    return warnings


def _build_leaderboard_row(member: BlendMember, weight: float, reference: FinishedRun) -> LeaderboardRow:
    scores = [
        reference.examples.judge(fold.valid)(member.out_of_fold[fold.valid]) for fold in reference.split.folds
    ]
    finite_scores = [score for score in scores if np.isfinite(score)]
    return LeaderboardRow(
        name=member.name,
        model=member.origin,
        settings={},
        features="",
        status="done",
        score=float(np.mean(finite_scores)) if finite_scores else None,
        fold_scores=finite_scores,
        weight=weight,
    )


def _blend_outputs(fitted: FittedBlend, predictions: Rows) -> Rows:
    """Return the blend's outputs for each member's "prediction". Several targets are blended as rows."""
    shape = next(iter(predictions.values())).shape
    width = fitted.examples.width
    scores = fitted.blend.predict({key: values.reshape(-1, width) for key, values in predictions.items()})
    outputs: Rows = {"prediction": scores.reshape(shape)}
    if fitted.decision_rule is not None:
        outputs["label"] = fitted.predict_labels(scores).reshape(shape if width == 1 else -1)
    return outputs


def _export_blend(
    fitted: FittedBlend,
    reference: FinishedRun,
    members: dict[str, FinishedRun],
    test_frame: pd.DataFrame | None,
    directory: Path,
) -> tuple[Bundle, float]:
    """Write a bundle with the output layout of `reference`, and return it with its latency in milliseconds.

    A member that reads the request as it is becomes part of the graph. The others run in `NestedBundles`.
    """
    bundles = {key: run.bundle for key, run in members.items()}
    inputs = _merge_inputs(bundles.values())
    manifest = _build_manifest(reference).model_copy(update={"inputs": list(inputs.values())})
    rows = (
        build_blank_request(manifest.inputs)
        if test_frame is None
        else build_request(manifest, test_frame[:PARITY_ROW_COUNT])
    )
    predictions = {key: score_member(bundle, rows) for key, bundle in bundles.items()}
    expected = _blend_outputs(
        fitted, {key: run.convert_scores(predictions[key], reference) for key, run in members.items()}
    )
    graph = Graph(rows | predictions)
    nested = {key: bundle for key, bundle in bundles.items() if _needs_nesting(bundle, inputs)}
    for key, run in members.items():
        _add_member(graph, key, run, reference, is_nested=key in nested)
    model = graph.finish(
        {
            name: (graph.op("Reshape", node, [-1, *expected[name].shape[1:]]), expected[name])
            for name, node in add_outputs(graph, fitted).items()
        }
    )
    graph_inputs = describe_tensors({name: graph.sample[name] for name in graph.inputs})
    bundle = Bundle(
        directory,
        manifest.model_copy(update={"graph_inputs": graph_inputs, "outputs": describe_tensors(expected)}),
        [NestedBundles(nested)] if nested else [],
        create_runtime(model.SerializeToString()),
        reference.bundle.registry,
        count_allowed_cores(),
    )
    check_parity(bundle.score(rows)["prediction"], expected["prediction"], 1e-6)
    write_bundle(bundle, model)
    backgrounds = {name: x for member in bundles.values() for name, x in member.background.items()}
    save_background(directory, {name: _match_type(x, inputs[name]) for name, x in backgrounds.items()})
    return bundle, measure_latency_ms(bundle, take_rows(rows, slice(1)))


def _add_member(graph: Graph, key: str, run: FinishedRun, reference: FinishedRun, *, is_nested: bool) -> None:
    """Bind the columns of `key` to the scores of `run`, converted to the classes of `reference`."""
    if is_nested:
        prediction = graph.input(key)
    else:
        model = onnx.load(run.bundle.folder / GRAPH_FILENAME)
        prediction = graph.embed(model, [graph.input(tensor.name) for tensor in model.graph.input])[0]
    matrix = graph.op("Reshape", prediction, [-1, run.width])
    scores = [Column(f"${key}", part) for part in range(run.width)]
    for part, score in enumerate(scores):
        graph.bind(score, graph.op("Gather", matrix, part, axis=1))
    converted = convert_scores(scores, run.bundle.manifest.classes, reference.bundle.manifest.classes)
    for part, expr in enumerate(converted):
        graph.bind(Column(key, part), graph.value(expr))


def _merge_inputs(bundles: Iterable[Bundle]) -> dict[str, Input]:
    """Return the columns of all `bundles` by name. One whose type differs between them becomes text."""
    inputs: dict[str, Input] = {}
    for bundle in bundles:
        for column in bundle.manifest.inputs:
            other = inputs.setdefault(column.name, column)
            if other.role != column.role and (other.is_numeric or column.is_numeric):
                texts = [candidate for candidate in (other, column) if not candidate.is_numeric]
                inputs[column.name] = texts[0] if texts else Input(name=column.name, role="category")
    return inputs


def _match_type(values: Array, column: Input) -> Array:
    return values if column.is_numeric or values.dtype == object else to_text(pd.Series(values))


def _needs_nesting(bundle: Bundle, inputs: dict[str, Input]) -> bool:
    return bool(bundle.steps) or any(
        c.is_numeric != inputs[c.name].is_numeric for c in bundle.manifest.inputs
    )
