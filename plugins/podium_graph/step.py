"""The lookup step: a known node gets its stored prediction, and a new node is scored from its edges."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

import numpy as np
from scipy import sparse

from podium.arrays import Array, Rows, concatenate_rows, count_rows, take_rows
from podium.errors import InputError
from podium.manifest import Input
from podium.state import StateDirectory, StoredModel, stored_as
from podium.steps import Step
from podium_graph.data.adjacency import Edges, build_adjacency
from podium_graph.data.ids import index_ids
from podium_graph.data.loading import validate_weights
from podium_graph.data.node_features import FeatureScaler, NodeSchema
from podium_graph.data.nodes import Nodes
from podium_graph.features.graph_statistics import GraphStatistics

SCORING_BATCH_SIZE = 4096


class _Metadata(StoredModel):
    """The contents of graph.json."""

    id_column: Annotated[str, stored_as("key")]
    node_schema: Annotated[NodeSchema, stored_as("layout")]
    is_sparse: Annotated[bool, stored_as("is_sparse")]
    is_directed: Annotated[bool, stored_as("is_directed")]
    mean_weight: Annotated[float | None, stored_as("weight_unit")]


@dataclass(frozen=True, eq=False)
class NodeLookup(Step):
    """Looks up the outputs of known nodes, and prepares the ONNX inputs of new nodes.

    Attributes:
        id_column: The request column that holds the node id.
        ids: [K] ids of the known nodes.
        statistics: What is needed to compute a new node's columns.
        stored_outputs: The model outputs, with a row for each known node.
    """

    name = "node_lookup"

    id_column: str
    ids: Array
    statistics: GraphStatistics
    stored_outputs: Rows = field(default_factory=dict)

    @property
    @override
    def reads(self) -> set[str]:
        return {self.id_column}

    @property
    def request_inputs(self) -> list[Input]:
        """The inputs of a request: the node id, and the lists that describe a new node."""
        schema = self.statistics.schema
        is_weighted = self.statistics.mean_weight is not None
        strings = {"sources": True, "targets": True, "categories": schema.category_levels}
        numbers = {
            "source_weights": is_weighted,
            "target_weights": is_weighted,
            "features": schema.numeric_columns,
        }
        return [
            Input(name=self.id_column, role="category"),
            *(Input(name=name, role="category", is_list=True) for name, used in strings.items() if used),
            *(Input(name=name, role="number", is_list=True) for name, used in numbers.items() if used),
        ]

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return index_ids(self.ids)

    def find_indices(self, ids: Array) -> Array:
        """Return the index of each of `ids` among the known nodes, or -1."""
        return np.fromiter((self._index_by_id.get(node_id, -1) for node_id in ids), np.int64, len(ids))

    @override
    def known(self, rows: Rows) -> Rows | None:
        indices = self.find_indices(rows[self.id_column])
        return take_rows(self.stored_outputs, indices) if (indices >= 0).all() else None

    @override
    def prepare(self, rows: Rows) -> Rows:
        new_rows = take_rows(rows, self.find_indices(rows[self.id_column]) < 0)
        nodes, _ = self.statistics.transform(self._read_edges(new_rows), self._read_features(new_rows))
        return nodes.build_feed()

    @override
    def decode(self, rows: Rows, prepared: Rows, outputs: Rows) -> Rows:
        indices = self.find_indices(rows[self.id_column])
        merged_outputs = take_rows(self.stored_outputs, indices)
        for name, values in merged_outputs.items():
            values[indices < 0] = outputs[name]
        return merged_outputs

    def _read_edges(self, rows: Rows) -> Edges:
        incoming = self._read_adjacency(rows, "source")
        outgoing = self._read_adjacency(rows, "target")
        if self.statistics.is_directed:
            return Edges.from_matrices(incoming, outgoing, self.statistics.strength)
        return Edges.from_matrices(incoming.maximum(outgoing), None, self.statistics.strength)

    def _read_adjacency(self, rows: Rows, endpoint: Literal["source", "target"]) -> sparse.csr_array:
        """Return the [N, K] weights of one direction. Edges to unknown nodes, even new ones, are dropped."""
        row_count = count_rows(rows)
        neighbor_ids = rows.get(f"{endpoint}s", [()] * row_count)
        degrees = [len(ids) for ids in neighbor_ids]
        neighbors = self.find_indices(np.concatenate([np.zeros(0, object), *neighbor_ids]))
        is_known = neighbors >= 0
        weights = None
        if (mean_weight := self.statistics.mean_weight) is not None:
            name = f"{endpoint}_weights"
            weights = self._flatten_lists(rows, name, degrees, mean_weight, f"one for each of `{endpoint}s`")
            validate_weights(weights, f"Input {name!r}")
            weights = weights[is_known] / mean_weight
        row_indices = np.repeat(np.arange(row_count), degrees)
        return build_adjacency(
            row_indices[is_known], neighbors[is_known], weights, (row_count, len(self.ids))
        )

    def _read_features(self, rows: Rows) -> Array:
        schema = self.statistics.schema
        row_count = count_rows(rows)

        def read_matrix(name: str, width: int, default: float | str, column_type: str) -> Array:
            hint = f"one for each {column_type} column of the node table, in its order"
            return self._flatten_lists(rows, name, [width] * row_count, default, hint).reshape(
                row_count, width
            )

        numbers = read_matrix("features", len(schema.numeric_columns), np.nan, "numeric")
        categories = read_matrix("categories", len(schema.category_levels), "", "categorical")
        return schema.encode_features(numbers, categories)

    def _flatten_lists(
        self, rows: Rows, name: str, lengths: list[int], default: float | str, hint: str
    ) -> Array:
        """Concatenate the list input `name`. An empty or absent list is filled with `default`."""
        dtype = object if isinstance(default, str) else np.float64
        parts: list[Any] = [np.zeros(0, dtype)]
        lists = rows.get(name, [()] * len(lengths))
        for node_id, length, values in zip(rows[self.id_column], lengths, lists, strict=True):
            if len(values) not in (0, length):
                raise InputError(
                    f"Node {node_id!r} has {len(values)} values in {name!r}. Give {length}: {hint}."
                )
            parts.append(values if len(values) else np.full(length, default, dtype))
        return np.concatenate(parts)

    @override
    def save(self, folder: Path) -> None:
        state = StateDirectory(folder)
        statistics = self.statistics
        labels = dict(self.stored_outputs)
        state.write_array("prediction", labels.pop("prediction"))
        state.write_table("nodes", {"id": self.ids, **labels})
        state.write_fields(statistics)
        state.write_fields(statistics.scaler)
        metadata = _Metadata(
            id_column=self.id_column,
            node_schema=statistics.schema,
            is_sparse=statistics.scaler.is_sparse,
            is_directed=statistics.is_directed,
            mean_weight=statistics.mean_weight,
        )
        state.write_json("graph", metadata)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        state = StateDirectory(folder)
        metadata = state.read_json("graph", _Metadata)
        statistics = state.read_fields(
            GraphStatistics,
            schema=metadata.node_schema,
            scaler=state.read_fields(FeatureScaler, is_sparse=metadata.is_sparse),
            is_directed=metadata.is_directed,
            mean_weight=metadata.mean_weight,
        )
        labels = state.read_table("nodes")
        ids = labels.pop("id")
        return cls(
            metadata.id_column, ids, statistics, {"prediction": state.read_array("prediction")} | labels
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingLookup(NodeLookup):
    """The lookup step before export, which has no stored outputs yet.

    Attributes:
        nodes: All known nodes, which `completed` scores.
    """

    nodes: Nodes

    @override
    def prepare(self, rows: Rows) -> Rows:
        return self.nodes.build_known_feed(self.find_indices(rows[self.id_column]))

    @override
    def completed(self, score: Callable[[Rows], Rows]) -> NodeLookup:
        batches = np.array_split(np.arange(len(self.ids)), len(self.ids) // SCORING_BATCH_SIZE + 1)
        outputs = concatenate_rows([score(self.nodes.build_known_feed(batch)) for batch in batches])
        return NodeLookup(self.id_column, self.ids, self.statistics, outputs)
