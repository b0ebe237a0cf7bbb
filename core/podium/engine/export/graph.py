"""Builds an ensemble's ONNX graph and bundle, and checks them against the trained models."""

import logging
from dataclasses import dataclass
from functools import cache, partial, reduce
from pathlib import Path

import numpy as np
import onnx

import podium
from podium.arrays import Rows, take_rows
from podium.atomic_write import write_atomically
from podium.bundle import Bundle, run_steps, save_state
from podium.bundle.runtime import create_runtime
from podium.bundle.storage import GRAPH_FILENAME, copy_linked_files
from podium.engine.context.run_context import RunContext
from podium.engine.ensemble.fitting import FittedBlend
from podium.engine.export.quantiles import QuantileModel, emit_fold_variance
from podium.engine.search.leaderboard import Leaderboard
from podium.engine.search.selection import Ensemble
from podium.engine.training.parity import check_parity
from podium.errors import InputError
from podium.examples import SCORE, Examples
from podium.expressions import Column, Expr, evaluate
from podium.manifest import Answer, Input, Manifest, Tensor
from podium.onnx_graph import Graph
from podium.python_calls import can_save_bundle
from podium.steps import Step

logger = logging.getLogger("podium")

MAX_BATCH_ROWS = 4096
MAX_BATCH_EXAMPLES = 65_536


@dataclass(frozen=True)
class BundleBuilder:
    """Builds bundles from a run's finished trials.

    Attributes:
        context: Its store has the fold models.
        leaderboard: Supplies the folds to export, and the lower levels of a stack.
        directory: The path of the bundle.
        answer: The layout of the submission.
        test_rows: The test's input columns, or None if it has no row.
        threads: The threads with which the bundle predicts.
    """

    context: RunContext
    leaderboard: Leaderboard
    directory: Path
    answer: Answer
    test_rows: Rows | None
    threads: int

    def build_bundle(
        self, ensemble: Ensemble, quantiles: QuantileModel | None
    ) -> tuple[Bundle, onnx.ModelProto]:
        """Return the bundle of `ensemble` and its `quantiles` in memory, and its graph, for `write_bundle`.

        Raises:
            ExportError: The graph's predictions differ from the trained models'.
            InputError: The graph reads no input column.
        """
        examples = ensemble.examples
        feed = examples.feed(self.context.split.parity_rows)
        expected = self._compute_expected_outputs(ensemble)
        graph = Graph(feed)
        fold_outputs = self._add_members(graph, ensemble)
        outputs = {name: (node, expected[name]) for name, node in add_outputs(graph, ensemble).items()}
        if quantiles:
            fold_variance = emit_fold_variance(graph, fold_outputs, ensemble.blend.weights)
            outputs["quantiles"] = quantiles.emit(graph, fold_variance), quantiles.check_quantiles
        model = graph.finish(outputs)
        runtime = create_runtime(model.SerializeToString())
        records = self.leaderboard.list_with_dependencies(ensemble.members)
        tolerance = max(result.tolerance for record in records for result in record.results.values())
        check_parity(runtime(feed)["prediction"], expected["prediction"], tolerance)

        steps, inputs = _select_steps_and_inputs(examples, set(graph.inputs))
        steps = [step.completed(runtime) for step in steps]
        manifest = Manifest(
            podium_version=podium.__version__,
            kind=examples.task.kind,
            metric=examples.metric.name,
            classes=examples.classes,
            inputs=inputs,
            graph_inputs=describe_tensors(
                {name: values for name, values in feed.items() if name in graph.inputs}
            ),
            outputs=describe_tensors(run_steps(steps, runtime, self.build_sample_request(inputs))),
            output_spec=examples.get_output_spec(),
            steps=[],
            answer=self.answer,
            batch_rows=max(1, min(MAX_BATCH_ROWS, int(MAX_BATCH_EXAMPLES / examples.fan_out))),
        )
        return Bundle(self.directory, manifest, steps, runtime, self.context.registry, self.threads), model

    def build_sample_request(self, inputs: list[Input]) -> Rows:
        """Return one row of `inputs`: from the test, from the training rows, or with missing values."""
        columns = self.test_rows or self.leaderboard.examples.columns
        return {name: columns.get(name, blank)[:1] for name, blank in build_blank_request(inputs).items()}

    def _compute_expected_outputs(self, ensemble: Ensemble) -> Rows:
        """Return the blend of the trained models' own predictions for the parity rows."""
        examples = ensemble.examples
        columns = take_rows(examples.columns, self.context.split.parity_rows)
        members = {
            record.trial.key: self.leaderboard.compute_parity_predictions(record)
            for record in ensemble.members
        }
        scores = ensemble.blend.predict(columns | members)
        if examples.width == 1:
            scores = evaluate(examples.restore, columns | {SCORE.name: scores[:, 0]})
        return {"prediction": scores, "label": np.full(len(scores), "", object)}

    def _add_members(self, graph: Graph, ensemble: Ensemble) -> dict[str, list[str]]:
        """Bind each trial's columns, and return the outputs of its fold models by the trial's key."""
        store = self.context.store
        fold_outputs: dict[str, list[str]] = {}
        load_formulas = cache(store.get)
        for record in self.leaderboard.list_with_dependencies(ensemble.members):
            outputs = fold_outputs[record.trial.key] = []
            for fold in self.leaderboard.get_exported_folds(record):
                model = store.get(record.trial.get_model_key(fold))
                outputs.append(model.emit_from_columns(graph, load_formulas(model.formulas_key)))
            mean = graph.op("Div", reduce(partial(graph.op, "Add"), outputs), float(len(outputs)))
            # Only a higher stack level reads hidden factors.
            width = ensemble.examples.width if record in ensemble.members else record.predictions.shape[1]
            for part in range(width):
                graph.bind(Column(record.trial.key, part), graph.op("Gather", mean, part, axis=1))
        return fold_outputs


def write_bundle(bundle: Bundle, model: onnx.ModelProto) -> None:
    """Write `bundle`, with `model` as its graph, to its directory atomically, if it could be loaded."""
    if not can_save_bundle(bundle.steps, model):
        logger.warning("The ensemble uses code that a bundle cannot load, so model/ is not written.")
        return
    with write_atomically(bundle.folder) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / GRAPH_FILENAME).write_bytes(model.SerializeToString())
        save_state(temporary_path, bundle.manifest, bundle.steps)
        # A blend's loaded steps link their members' files, which a user may later overwrite in place.
        copy_linked_files(temporary_path)


def build_blank_request(inputs: list[Input]) -> Rows:
    """Return one row in which each scalar column of `inputs` is missing."""
    blanks = {True: np.array([np.nan]), False: np.array([""], object)}
    return {column.name: blanks[column.is_numeric] for column in inputs if not column.is_list}


def add_outputs(graph: Graph, fitted: FittedBlend) -> dict[str, str]:
    """Add a blend to a graph.

    Args:
        graph: Each member's columns must be bound in it.
        fitted: The blend.

    Returns:
        The node of "prediction", and for a label metric that of "label".
    """
    examples = fitted.examples
    scores = fitted.blend.scores

    def stack_columns(exprs: list[Expr]) -> str:
        return graph.op("Concat", *(graph.op("Unsqueeze", graph.value(expr), [1]) for expr in exprs), axis=1)

    graph.bind(SCORE, graph.value(scores[0]))
    outputs = {"prediction": graph.value(examples.restore) if examples.width == 1 else stack_columns(scores)}
    if fitted.decision_rule is not None:
        probabilities = stack_columns([1 - scores[0], scores[0]] if examples.width == 1 else scores)
        outputs["label"] = fitted.decision_rule.emit_labels(graph, probabilities, examples.classes)
    return outputs


def describe_tensors(arrays: Rows) -> list[Tensor]:
    """Return the manifest entries of `arrays`, with a variable first axis."""
    return [Tensor(name=name, dtype=str(x.dtype), shape=[-1, *x.shape[1:]]) for name, x in arrays.items()]


def _select_steps_and_inputs(examples: Examples, required: set[str]) -> tuple[list[Step], list[Input]]:
    """Return only the steps and request columns that the `required` graph inputs depend on."""
    steps: list[Step] = []
    for step in reversed(examples.steps):
        if narrowed := step.narrowed(required):
            merged = narrowed.merged(steps[0]) if steps else None
            steps = [merged, *steps[1:]] if merged else [narrowed, *steps]
            required = required | narrowed.reads
    inputs = [column for column in examples.inputs if column.name in required or column.is_list]
    if not inputs:
        raise InputError(
            f"No column varies among the {len(examples):,} rows of `train`, so there is nothing "
            "to learn from. Add columns or side tables."
        )
    return steps, inputs
