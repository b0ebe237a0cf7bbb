"""Stores a fitted scikit-learn estimator as JSON and arrays.

The stored form names no module. A class or a function is stored as its path among the parameters of the
unfitted estimator that the plugin registers, or as a key of `INNER_TYPES`, so loading can
construct nothing else.
"""

import json
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.impute import MissingIndicator
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from podium.arrays import Array, Rows

STRUCTURE_KEY = "structure"
SEQUENCE_TYPES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
INNER_TYPES = {
    inner_type.__name__: inner_type
    for inner_type in (FunctionTransformer, MissingIndicator, OneHotEncoder, StandardScaler, TfidfTransformer)
}
"""The transformers that scikit-learn's own transformers create in `fit`, by stored name."""


class UnsupportedStateError(ValueError):
    """A fitted attribute is not plain data."""


def save_estimator(fitted: Any, prototype: Any) -> Rows:
    """Return the state of `fitted`, a fitted clone of `prototype`, as numeric and Unicode arrays.

    Raises:
        UnsupportedStateError: An attribute has no stored form.
    """
    encoder = _Encoder(_list_parameters(prototype))
    structure = encoder.encode_value(fitted)
    return encoder.arrays | {STRUCTURE_KEY: np.array(json.dumps(structure).encode())}


def load_estimator(arrays: Rows, prototype: Any) -> Any:
    """Return the fitted estimator that `save_estimator` stored as `arrays`, given the same `prototype`."""
    return _Decoder(_list_parameters(prototype), arrays).decode_value(
        json.loads(arrays[STRUCTURE_KEY].item())
    )


def _list_parameters(prototype: Any) -> dict[str, Any]:
    return {"": prototype, **prototype.get_params()}


class _Encoder:
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.parameters = parameters
        self.arrays: Rows = {}

    def encode_value(self, value: Any) -> Any:
        """Return a JSON scalar, or a list of a tag and its operands."""
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray) and value.dtype == object:
            return ["objects", value.shape, self._encode_items(value.flat)]
        if isinstance(value, np.ndarray | np.generic):
            return ["array" if isinstance(value, np.ndarray) else "scalar", self._add_array(value)]
        if type(value) in SEQUENCE_TYPES.values():
            return [type(value).__name__, self._encode_items(value)]
        if type(value) is dict:
            return ["dict", self._encode_items(value), self._encode_items(value.values())]
        if isinstance(value, slice):
            return ["slice", self._encode_items([value.start, value.stop, value.step])]
        if isinstance(value, np.dtype):
            return ["dtype", value.str]
        if isinstance(value, pd.Series | pd.Index) and not isinstance(value, pd.MultiIndex):
            index = value.index if isinstance(value, pd.Series) else None
            return ["pandas", self._encode_items([value.to_numpy(), index, value.name])]
        if sparse.issparse(value) and value.format == "csr":
            parts = [value.data, value.indices, value.indptr, value.shape, sparse.isspmatrix(value)]
            return ["csr", self._encode_items(parts)]
        return self._encode_by_parameter(value)

    def _encode_by_parameter(self, value: Any) -> Any:
        for path, parameter in self.parameters.items():
            if type(parameter) is type(value) and hasattr(value, "get_params"):
                return ["estimator", path, self.encode_value(value.__getstate__() or {})]
            if parameter is value:
                return ["parameter", path]
        if INNER_TYPES.get(name := type(value).__name__) is type(value):
            return ["transformer", name, self.encode_value(value.__getstate__())]
        raise UnsupportedStateError(f"its fitted state holds a {name}, which is not data")

    def _encode_items(self, values: Any) -> list[Any]:
        return [self.encode_value(value) for value in values]

    def _add_array(self, value: Any) -> str:
        key = f"array/{len(self.arrays)}"
        self.arrays[key] = np.asarray(value)
        return key


def _build_pandas_object(items: list[Any]) -> pd.Index | pd.Series:
    values, index, name = items
    return pd.Index(values, name=name) if index is None else pd.Series(values, index, name=name)


def _build_sparse_matrix(items: list[Any]) -> Any:
    *parts, shape, is_matrix = items
    return (sparse.csr_matrix if is_matrix else sparse.csr_array)(tuple(parts), shape=shape)


_BUILDERS = SEQUENCE_TYPES | {
    "slice": lambda items: slice(*items),
    "pandas": _build_pandas_object,
    "csr": _build_sparse_matrix,
}


class _Decoder:
    def __init__(self, parameters: dict[str, Any], arrays: Rows) -> None:
        self.parameters = parameters
        self.arrays = arrays

    def decode_value(self, node: Any) -> Any:
        """Invert `_Encoder.encode_value`."""
        match node:
            case ["array", key]:
                return self.arrays[key]
            case ["scalar", key]:
                return self.arrays[key][()]
            case ["objects", shape, items]:
                return self._decode_objects(items).reshape(shape)
            case ["dict", keys, values]:
                return dict(zip(self._decode_items(keys), self._decode_items(values), strict=True))
            case ["dtype", name]:
                return np.dtype(name)
            case ["parameter", path]:
                return self.parameters[path]
            case ["estimator" | "transformer" as tag, key, state]:
                is_parameter = tag == "estimator"
                estimator_type = type(self.parameters[key]) if is_parameter else INNER_TYPES[key]
                estimator = object.__new__(estimator_type)
                estimator.__setstate__(self.decode_value(state))
                return estimator
            case [tag, items]:
                return _BUILDERS[tag](self._decode_items(items))
        return node

    def _decode_items(self, nodes: list[Any]) -> list[Any]:
        return [self.decode_value(node) for node in nodes]

    def _decode_objects(self, nodes: list[Any]) -> Array:
        return np.fromiter(self._decode_items(nodes), object, len(nodes))
