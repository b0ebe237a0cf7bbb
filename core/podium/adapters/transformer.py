"""A scikit-learn transformer as a feature operator, fitted inside each fold."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, override

import numpy as np
import pandas as pd

from podium.adapters.frames import FrameLayout, find_batch_dependence
from podium.arrays import Array, Rows, compute_digest, take_rows
from podium.errors import InputError
from podium.examples import Examples
from podium.expressions import Column, Expr
from podium.features import Feature, FeatureSet, Fitted, Operator, Proposal, Trying
from podium.inner_folds import InnerFolds
from podium.onnx_graph import Graph
from podium.python_calls import NOT_INSTALLED, CodeReference, PythonCall, SubmissionOnly
from podium.settings import SettingTypes
from podium.state import StoredModel, stored_as

INNER_FOLD_COUNT = 5
MAX_OUTPUTS = 2000
BATCH_CHECK_ROWS = 2000
SCHEMA_KEY = "schema"


class TransformerSchema(StoredModel):
    """The input and the output of a transformer, which are the same in every fold.

    Attributes:
        layout: Its argument.
        outputs: The names of the columns of its result.
    """

    layout: Annotated[FrameLayout, stored_as("layout")]
    outputs: Annotated[list[str], stored_as("outputs")]


@dataclass(frozen=True)
class _FittedTransformer:
    """Maps the [N] input columns, in the order of `schema`, to [N, outputs] doubles."""

    estimator: Any
    schema: TransformerSchema

    def __call__(self, *columns: Array) -> Array:
        layout = self.schema.layout
        frame = layout.build_frame(dict(zip(layout.names, columns, strict=True)))
        if not len(frame):
            return np.empty((0, len(self.schema.outputs)))
        # A fold may lack an output, such as the indicator of a rare category.
        result = _transform_frame(self.estimator, frame).reindex(columns=self.schema.outputs, fill_value=0)
        return np.ascontiguousarray(result.to_numpy(np.float64, na_value=np.nan))


class _TransformedMatrix(Expr):
    """The [N, outputs] result of `call`, which `fit_key` identifies. Only `_MatrixColumn` reads it."""

    # An evaluator keeps codes between calls, so all of the columns share one call of `transform`.
    is_code = True

    def __init__(self, call: PythonCall, names: Sequence[str], fit_key: str) -> None:
        super().__init__(tuple(map(Column, names)), fit_key)
        self.call = call

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.call.function(*inputs)

    @override
    def emit(self, graph: Graph) -> str:
        return self.call.emit(graph, *map(graph.value, self.inputs))


class _MatrixColumn(Expr):
    def __init__(self, matrix: _TransformedMatrix, index: int) -> None:
        super().__init__((matrix,), index)
        self.index = index

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return inputs[0][:, self.index]

    @override
    def emit(self, graph: Graph) -> str:
        return graph.op("Gather", graph.value(self.inputs[0]), self.index, axis=1)


@dataclass
class _FoldFitter:
    """Fits a transformer once in each fold, for all of its features."""

    name: str
    prototype: Any
    is_supervised: bool
    schema: TransformerSchema
    reference: CodeReference | None = None
    _latest_fit: dict[str, tuple[_TransformedMatrix, Array | None]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest_fit": {}}

    def fit_estimator(self, examples: Examples, rows: Array) -> _FittedTransformer:
        from sklearn.base import clone

        layout = self.schema.layout
        frame = layout.build_frame(take_rows(layout.select_columns(examples.columns), rows))
        estimator = clone(self.prototype)
        if self.is_supervised:
            estimator.fit(frame, examples.target[rows].astype(int if examples.classes else float))
        else:
            estimator.fit(frame)
        return _FittedTransformer(estimator, self.schema)

    def fit_fold(self, examples: Examples, rows: Array) -> tuple[_TransformedMatrix, Array | None]:
        """Return the transform of other rows, and if it is supervised the [M, outputs] values of `rows`."""
        key = compute_digest(self.name, rows, examples.target[rows])
        if key not in self._latest_fit:
            fitted = self.fit_estimator(examples, rows)
            call = PythonCall(fitted, self.reference, self.save_state(fitted) if self.reference else None)
            own = self._cross_fit(examples, rows) if self.is_supervised else None
            self._latest_fit = {key: (_TransformedMatrix(call, self.schema.layout.names, key), own)}
        return self._latest_fit[key]

    def save_state(self, fitted: _FittedTransformer) -> Rows:
        from podium.adapters.estimator_state import save_estimator

        schema = np.array(self.schema.model_dump_json())
        return save_estimator(fitted.estimator, self.prototype) | {SCHEMA_KEY: schema}

    def _cross_fit(self, examples: Examples, rows: Array) -> Array:
        """Transform each inner fold of `rows` with a fit on the rows that it may see, or give it NaN."""
        inner = InnerFolds.from_examples(examples).merge_folds(rows, INNER_FOLD_COUNT)
        columns = self.schema.layout.select_columns(examples.columns)
        indexes = np.arange(len(rows))
        values = np.full((len(rows), len(self.schema.outputs)), np.nan)
        for fold_id, first_index in zip(*np.unique(inner.fold_ids, return_index=True), strict=True):
            is_visible = inner.can_see(np.full(len(rows), first_index), indexes)
            if is_visible.any():
                mask = inner.fold_ids == fold_id
                transform = self.fit_estimator(examples, rows[is_visible])
                values[mask] = transform(*take_rows(columns, rows[mask]).values())
        return values


@dataclass(frozen=True)
class _OutputLearner:
    fitter: _FoldFitter
    index: int

    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        matrix, own = self.fitter.fit_fold(examples, rows)
        return Fitted(_MatrixColumn(matrix, self.index), None if own is None else own[:, self.index])


class TransformerOperator(Operator):
    """An operator whose features are the output of a scikit-learn transformer, fitted inside each fold.

    A supervised transformer is also cross-fitted, so that no training row's features use its own target, its
    group's targets or later ones. Any other transformer is never given the target.

    Args:
        transformer: An unfitted transformer or pipeline with numeric output.
        columns: The columns of its DataFrame, as for `FunctionOperator`. None gives it all numeric columns.
        supervised: Whether `fit` needs the target. None infers it from scikit-learn's tags, or from a `y`
            parameter that has no default.
    """

    setting_types: SettingTypes = {}

    def __init__(
        self, transformer: Any, columns: str | Sequence[str] | None = None, *, supervised: bool | None = None
    ) -> None:
        self.transformer = transformer
        self.columns = [columns] if isinstance(columns, str) else columns
        self.supervised = supervised

    @override
    def applies(self, examples: Examples) -> bool:
        return bool(self.columns or examples.named("number"))

    @override
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        examples = known.examples
        registry = trying.effort.registry
        name = registry.find_name("operators", self)
        layout = FrameLayout.from_examples(
            self.columns or examples.named("number"), examples, name, trying.effort
        )
        if layout is None:
            return Proposal([])
        is_supervised = _needs_target(self.transformer) if self.supervised is None else self.supervised
        schema = TransformerSchema(layout=layout, outputs=[])
        fitter = _FoldFitter(name, self._seed_transformer(trying.effort.seed), is_supervised, schema)
        rows = trying.folds[0][0]
        fitted = fitter.fit_estimator(examples, rows)
        sample = take_rows(layout.select_columns(examples.columns), rows[:BATCH_CHECK_ROWS])
        schema.outputs = list(_transform_frame(fitted.estimator, layout.build_frame(sample)))
        _check_outputs(fitted, sample, registry.describe("operators", name))
        reference = CodeReference.from_registry("operators", name, registry)
        obstacle = _find_state_obstacle(fitter, fitted) if reference else NOT_INSTALLED
        fitter.reference = None if obstacle else reference
        features = [
            Feature(f"{name}.{output}", _OutputLearner(fitter, index), reads=frozenset(layout.names))
            for index, output in enumerate(schema.outputs)
        ]
        return Proposal(features, result=SubmissionOnly(obstacle) if obstacle else None)

    def load_function(self, arrays: Rows) -> Callable[..., Array]:
        """Return the fitted transform whose state a bundle stores as `arrays`."""
        from podium.adapters.estimator_state import load_estimator

        schema = TransformerSchema.model_validate_json(arrays[SCHEMA_KEY].item())
        return _FittedTransformer(load_estimator(arrays, self.transformer), schema)

    def _seed_transformer(self, seed: int) -> Any:
        from sklearn.base import clone

        parameters = self.transformer.get_params()
        keys = [key for key, value in parameters.items() if key.endswith("random_state") and value is None]
        return clone(self.transformer).set_params(**dict.fromkeys(keys, seed))


def _needs_target(transformer: Any) -> bool:
    from sklearn.base import BaseEstimator
    from sklearn.utils import get_tags

    for estimator in [transformer, *transformer.get_params().values()]:
        if isinstance(estimator, BaseEstimator) and hasattr(estimator, "fit"):
            parameter = inspect.signature(estimator.fit).parameters.get("y")
            if get_tags(estimator).target_tags.required or (
                parameter and parameter.default is parameter.empty
            ):
                return True
    return False


def _transform_frame(estimator: Any, frame: pd.DataFrame) -> pd.DataFrame:
    result = estimator.transform(frame)
    if isinstance(result, pd.DataFrame | pd.Series):
        return pd.DataFrame(result).rename(columns=str)
    table = pd.DataFrame(result.toarray() if hasattr(result, "toarray") else result)
    try:
        return table.set_axis(list(map(str, estimator.get_feature_names_out())), axis=1)
    except AttributeError:
        # A pipeline has the method even if one of its steps does not.
        return table.rename(columns=str)


def _check_outputs(fitted: _FittedTransformer, sample: Rows, subject: str) -> None:
    outputs = fitted.schema.outputs
    if len(outputs) > MAX_OUTPUTS:
        raise InputError(
            f"{subject} gives {len(outputs):,} features, expected at most {MAX_OUTPUTS:,}. "
            "Reduce them in a pipeline, for example with TruncatedSVD."
        )

    def compute_outputs(rows: Rows) -> Rows:
        return dict(zip(outputs, fitted(*rows.values()).T, strict=True))

    if difference := find_batch_dependence(compute_outputs, sample, compute_outputs(sample)):
        raise InputError(
            f"{subject} depends on the other rows of its batch: {difference}. A row must get the same "
            "prediction in any batch. Learn every statistic in `fit`, and only look it up in `transform`."
        )


def _find_state_obstacle(fitter: _FoldFitter, fitted: _FittedTransformer) -> str | None:
    from podium.adapters.estimator_state import UnsupportedStateError

    try:
        fitter.save_state(fitted)
    except UnsupportedStateError as error:
        return str(error)
    return None
