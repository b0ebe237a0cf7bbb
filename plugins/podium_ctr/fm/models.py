"""FM and FFM as `Model` plugins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.expressions import Expr
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import NonNegativeFloat, PositiveFloat, PositiveInt, SettingTypes
from podium_ctr.fm.parameters import FMParameters
from podium_ctr.fm.vocabulary import Vocabulary, count_fields, count_keys
from podium_ctr.heuristics import MULTICLASS_REASON, generate_variant_recipes, is_ctr_task
from podium_ctr.sparse import multi_valued
from podium_ctr.sparse.hashed_rows import FIELD_SIZE, MAX_FIELDS, HashedRows
from podium_models.preprocessing.scaling import TargetScale, normalize_weights
from podium_table.crosses.binning import FieldBinner

BLOCK_ROWS = 1 << 14
MAX_WEIGHTS = 1 << 24
MAX_NUMERIC_FIELDS = 16
"""FFM's cost is quadratic in the number of fields, so only this many numbers are binned."""


@dataclass(frozen=True)
class FieldEncoder:
    """Encodes rows as sparse fields: the feature matrix first, then the multi-valued columns.

    Attributes:
        columns: The indices of the matrix columns that are used.
        fields: Their binning.
        has_tokens: Whether there are multi-valued columns.
    """

    columns: Array
    fields: FieldBinner
    has_tokens: bool

    @classmethod
    def fit(cls, data: Data, bins: int) -> FieldEncoder:
        """Return an encoder for `data` that splits each number into at most `bins` bins."""
        is_code = np.array([feature.levels > 0 for feature in data.features], bool)
        columns = np.union1d(np.flatnonzero(is_code), _select_numeric_features(data.features, ~is_code))
        selected = replace(data, x=data.x[:, columns], features=[data.features[i] for i in columns.tolist()])
        return cls(columns, FieldBinner.fit(selected, [bins]), multi_valued.KEYS in data.examples.columns)

    @property
    def _field_offsets(self) -> Array:
        return np.arange(len(self.fields.sizes) + 1) * FIELD_SIZE

    def hash_features(self, data: Data) -> HashedRows:
        """Return the sparse rows of `data`."""
        keys = (
            self.fields.transform(data.x[:, self.columns]).T % FIELD_SIZE + self._field_offsets[:-1]
        ).astype(np.int32)
        values = np.ones(keys.shape, np.float32)
        if not self.has_tokens:
            return HashedRows(keys, values)
        token_keys, token_values = (
            data.examples.columns[name][data.rows] for name in (multi_valued.KEYS, multi_valued.VALUES)
        )
        return HashedRows(
            np.hstack([keys, token_keys + int(self._field_offsets[-1])]), np.hstack([values, token_values])
        )

    def emit(self, graph: Graph, x: str) -> tuple[str, str]:
        """Add `hash_features` to `graph` for the matrix `x`, and return its int64 keys and float64 values."""
        parts = []
        if len(self.columns):
            codes = self.fields.emit(graph, graph.op("Gather", x, self.columns, axis=1))
            keys = graph.op("Add", graph.op("Mod", codes, FIELD_SIZE), self._field_offsets[:-1])
            parts.append((keys, graph.op("Expand", 1.0, graph.op("Shape", keys))))
        if self.has_tokens:
            keys = graph.op(
                "Add", graph.cast(graph.input(multi_valued.KEYS), np.int64), self._field_offsets[-1]
            )
            parts.append((keys, graph.cast(graph.input(multi_valued.VALUES), np.float64)))
        keys, values = (graph.op("Concat", *nodes, axis=1) for nodes in zip(*parts, strict=True))
        return keys, values


def _select_numeric_features(features: Sequence[Feature], is_number: Array) -> Array:
    """Return feature indices, behaviour features first. No target is read, so all folds agree."""
    order = sorted(
        np.flatnonzero(is_number).tolist(), key=lambda index: "behaviour" not in features[index].tags
    )
    return np.array(order[:MAX_NUMERIC_FIELDS], np.int64)


@dataclass
class TrainedFM(Trained):
    """A trained FM or FFM.

    Attributes:
        encoder: Turns rows into sparse fields.
        parameters: The weights.
        rounds: The number of the selected epoch.
    """

    encoder: FieldEncoder
    parameters: FMParameters
    rounds: int | None
    tolerance = 1e-4

    @override
    def predict(self, data: Data) -> Array:
        return self.parameters.predict(self.encoder.hash_features(data))

    @override
    def export(self) -> TrainedFM:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add `predict` to `graph` for the matrix `x`, and return its output."""
        return self.parameters.emit(graph, *self.encoder.emit(graph, x))


class FFM(Model):
    """Field-aware factorisation machine: each feature has one vector for each other field."""

    defaults = MappingProxyType(
        {"field_aware": True, "size": 4, "rate": 0.15, "penalty": 2e-4, "spread": 0.1}
        | {"epochs": 40, "patience": 3, "min_count": 2, "bins": 12}
    )
    setting_types: SettingTypes = {
        "field_aware": bool,
        "penalty": NonNegativeFloat,
        **dict.fromkeys(["rate", "spread"], PositiveFloat),
        **dict.fromkeys(["size", "epochs", "patience", "min_count", "bins", "rounds"], PositiveInt),
    }
    knobs = (
        Knob("penalty", (1e-5, 5e-5, 2e-4, 1e-3, 4e-3)),
        Knob("rate", (0.04, 0.08, 0.15, 0.3, 0.5)),
        Knob("min_count", (1, 2, 4, 10)),
        Knob("spread", (0.03, 0.1, 0.3)),
        Knob("size", (4, 8, 16)),
    )
    stacks = True
    rank = 14

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if examples.problem == "multiclass":
            return MULTICLASS_REASON
        if len(examples.named("category")) > MAX_FIELDS:
            return f"it takes at most {MAX_FIELDS} categories"
        if not (is_ctr_task(examples) or examples.task.models):
            return 'it is for kind = "ctr", unless the task names it'
        return None

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        rank = self.rank if is_ctr_task(examples) else self.rank + 25
        return [
            Recipe(rank=rank, share=0.1, finishes=is_ctr_task(examples)),
            *generate_variant_recipes(examples, rank + 30),
        ]

    @override
    def list_stack_recipes(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=self.rank + 16, share=0.1)] if is_ctr_task(examples) else []

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        """Reject searched features, crosses and token summaries, whose effects the model learns itself."""
        if not isinstance(feature.source, Expr) or feature.tags & {"autocross", "search"}:
            return False
        return not any(name.startswith(multi_valued.PREFIX) for name in feature.source.columns())

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_ctr.fm.training import Block, Blocks, Trainer, TrainingConfig

        config = TrainingConfig.from_settings(settings)
        encoder = FieldEncoder.fit(train, settings["bins"])
        scale = TargetScale.fit(train)
        counts = count_keys(encoder.hash_features(train))
        is_logistic = train.examples.problem == "binary"
        max_size = MAX_WEIGHTS // config.get_row_width(count_fields(counts))
        vocabulary = Vocabulary.from_counts(counts, settings["min_count"], max_size)
        centre = float(scale.centre[0])
        spread = float(scale.spread)

        def split_blocks(data: Data) -> Blocks:
            y = data.y if is_logistic else (data.y - centre) / spread
            labels = np.column_stack([y, normalize_weights(data)]).astype(np.float32)
            arrays = (*vocabulary.encode_entries(encoder.hash_features(data)), labels)
            parts = np.array_split(
                np.random.default_rng(effort.seed).permutation(len(y)), len(y) // BLOCK_ROWS + 1
            )
            return [partial(Block, *(array[part] for array in arrays)) for part in parts]

        trainer = Trainer(vocabulary, config, centre * is_logistic, is_logistic, effort)
        parameters, rounds = trainer.fit(split_blocks(train), split_blocks(valid) if valid else ())
        return TrainedFM(encoder, replace(parameters, intercept=centre, scale=spread), rounds)


class FM(FFM):
    """Factorisation machine: each feature has one vector for all fields."""

    defaults = MappingProxyType({**FFM.defaults, "field_aware": False, "size": 16})
    knobs = (*FFM.knobs[:-1], Knob("size", (8, 16, 32)))
    rank = 20
