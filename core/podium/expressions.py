"""Feature expressions. Each primitive has a NumPy and an ONNX implementation, so a formula is written once.

>>> evaluate(log(Column("price") / Column("rooms")), {"price": np.array([8.0]), "rooms": np.array([8.0])})
array([0.])
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, compute_digest
from podium.onnx_graph import Graph
from podium.parsing import MISSING_SPELLINGS
from podium.trees import Forest, build_search_tree


class Expr(ABC):
    """A formula that gives one value per row.

    The operators `+ - * / // % **`, `abs`, `<` and `>` on expressions and floats build new expressions.
    To add a primitive, subclass this class and implement `compute` and `emit` with equal results.

    Args:
        inputs: The operands.
        *state: Every other value that affects the result: arrays, bytes or objects with a stable `repr`.

    Attributes:
        inputs: The operands.
        is_code: Whether the values are integer codes. Other expressions give doubles, or strings.
        is_cached: Whether an `Evaluator` keeps the values between calls, as it does for codes. Set it on an
            expensive primitive.
        key: A hash of the class name, `inputs` and `state`. Expressions with equal keys are computed once.
    """

    is_code = False
    is_cached = False
    key: str

    def __init__(self, inputs: tuple[Expr, ...], *state: object) -> None:
        self.inputs = inputs
        self.key = compute_digest(type(self).__name__, [expr.key for expr in inputs], *state)

    @abstractmethod
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        """Compute the values with NumPy.

        Args:
            rows: The input columns, each with N rows.
            *inputs: The computed values of `self.inputs`, each [N] or a scalar.

        Returns:
            [N] values, or a scalar for a constant.
        """

    @abstractmethod
    def emit(self, graph: Graph) -> str:
        """Add the ONNX nodes that match `compute` to `graph`, and return the name of the [N] result.

        Get the operands with `graph.value` or `graph.number`, which add each expression only once.
        """

    def columns(self) -> set[str]:
        """Return the names of the input columns that the expression reads, directly or through operands."""
        return self._columns

    @cached_property
    def _columns(self) -> set[str]:
        return set().union(*(expr.columns() for expr in self.inputs))

    def __add__(self, other: Operand) -> Expr:
        return Apply("Add", self, other)

    def __sub__(self, other: Operand) -> Expr:
        return Apply("Sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return Apply("Sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return Apply("Mul", self, other)

    def __truediv__(self, other: Operand) -> Expr:
        return Apply("Div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return Apply("Div", other, self)

    def __floordiv__(self, other: Operand) -> Expr:
        return Apply("Floor", self / other)

    def __mod__(self, other: Operand) -> Expr:
        return self - self // other * other

    def __pow__(self, other: Operand) -> Expr:
        return Apply("Pow", self, other)

    def __neg__(self) -> Expr:
        return Apply("Neg", self)

    def __abs__(self) -> Expr:
        return Apply("Abs", self)

    def __lt__(self, other: Operand) -> Expr:
        return Apply("Less", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return Apply("Greater", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


type Operand = Expr | float


class Column(Expr):
    """An input column: numbers as doubles, or strings.

    Args:
        name: The column's name.
        part: For an [N, K] array, the index along its second axis.
    """

    def __init__(self, name: str, part: int | None = None) -> None:
        super().__init__((), name, part)
        self.name = name
        self.part = part

    @override
    def columns(self) -> set[str]:
        return {self.name}

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        values = rows[self.name] if self.part is None else rows[self.name][:, self.part]
        return values if values.dtype == object else values.astype(np.float64, copy=False)

    @override
    def emit(self, graph: Graph) -> str:
        name = graph.input(self.name)
        if graph.sample[name].dtype not in (object, np.float64):
            name = graph.cast(name, np.float64)
        return name if self.part is None else graph.op("Gather", name, self.part, axis=1)


class Constant(Expr):
    """The scalar `value`, as a double."""

    def __init__(self, value: float) -> None:
        super().__init__((), float(value))
        self.value = np.array(value, np.float64)

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.value

    @override
    def emit(self, graph: Graph) -> str:
        return graph.constant(self.value)


_PREDICATES: dict[str, Callable[..., Any]] = {
    "Less": np.less,
    "Greater": np.greater,
    "Equal": np.equal,
    "IsNaN": np.isnan,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Log": np.log,
    "Exp": np.exp,
    "Sqrt": np.sqrt,
    "Sin": np.sin,
    "Max": np.maximum,
    "Min": np.minimum,
    "Where": np.where,
    **_PREDICATES,
}


class Apply(Expr):
    """An elementwise ONNX operator on doubles. Comparisons give 0 or 1.

    Args:
        kind: The name of the ONNX operator, such as "Add" or "Where".
        *operands: Its inputs.
    """

    def __init__(self, kind: str, *operands: Operand) -> None:
        super().__init__(tuple(x if isinstance(x, Expr) else Constant(x) for x in operands), kind)
        self.kind = kind

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(_FUNCTIONS[self.kind](*(np.asarray(x, np.float64) for x in inputs)), np.float64)

    @override
    def emit(self, graph: Graph) -> str:
        names = [graph.number(expr) for expr in self.inputs]
        if self.kind == "Where":
            names[0] = graph.cast(names[0], bool)
        result = graph.op(self.kind, *names)
        return graph.cast(result, np.float64) if self.kind in _PREDICATES else result


log, exp, sqrt, sin = (partial(Apply, kind) for kind in ("Log", "Exp", "Sqrt", "Sin"))
maximum, minimum, equal = (partial(Apply, kind) for kind in ("Max", "Min", "Equal"))
is_missing = partial(Apply, "IsNaN")
where = partial(Apply, "Where")


class Code(Expr):
    """An expression that gives integer codes, which can index a `Lookup`.

    Attributes:
        levels: The number of codes. Values range from 0 to `levels - 1`.
    """

    is_code = True
    levels: int


class Vocabulary(Code):
    """Ordinal encoding: the index of a value among the sorted distinct training values.

    Args:
        source: The strings or numbers to encode.
        seen: The training values of `source`.

    Attributes:
        values: The sorted distinct values, without missing values.
        missing: The code of a missing value, `len(values)`.
        unseen: The code of any value that is not in `values`, `len(values) + 1`.

    >>> code = Vocabulary(Column("city"), np.array(["Oslo", "Lima"], object))
    >>> evaluate(code, {"city": np.array(["Oslo", "", "Rome"], object)})
    array([1, 2, 3])
    """

    def __init__(self, source: Expr, seen: Array) -> None:
        values = pd.unique(seen)
        if values.dtype == object:
            self.values = np.array(sorted(set(values) - MISSING_SPELLINGS), object)
        else:
            self.values = np.sort(values[~np.isnan(values)]).astype(np.float64)
        super().__init__((source,), self.values)
        self.missing, self.unseen, self.levels = range(len(self.values), len(self.values) + 3)

    def restrict_to(self, codes: Array) -> Expr:
        """Return these codes as a vocabulary of fewer rows would give them, without renumbering.

        Args:
            codes: [N] codes of the rows whose values stay known. Any other value gets `unseen`.
        """
        is_known = np.bincount(codes, minlength=self.levels) > 0
        is_known[self.missing :] = True
        if is_known.all():
            return self
        return Lookup(self, np.where(is_known, np.arange(self.levels), self.unseen))

    @cached_property
    def _codes_by_spelling(self) -> dict[str, int]:
        """The code of each string, including every reader's spelling of missing values and booleans."""
        codes = {value: code for code, value in enumerate(self.values)}
        for word in ("true", "false"):
            forms = (word, word.title(), word.upper())
            if seen := [codes[form] for form in forms if form in codes]:
                codes |= dict.fromkeys(forms, seen[0])
        return codes | dict.fromkeys(sorted(MISSING_SPELLINGS), self.missing)

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        indices, distinct = pd.factorize(inputs[0], use_na_sentinel=False)
        if self.values.dtype == object:
            return np.array([self._codes_by_spelling.get(value, self.unseen) for value in distinct], int)[
                indices
            ]
        codes = np.searchsorted(self.values, distinct)
        codes[np.append(self.values, np.nan)[codes] != distinct] = self.unseen
        return np.where(np.isnan(distinct), self.missing, codes)[indices]

    @override
    def emit(self, graph: Graph) -> str:
        if self.values.dtype == object:
            source = graph.value(self.inputs[0])
            keys = np.array(list(self._codes_by_spelling), object)
            codes = np.array(list(self._codes_by_spelling.values()))
        else:
            source = graph.number(self.inputs[0])
            keys = np.append(self.values, np.nan)
            codes = np.arange(self.unseen)
        default = np.array([self.unseen])
        return graph.op("LabelEncoder", source, keys_tensor=keys, values_tensor=codes, default_tensor=default)


class Bin(Code):
    """Binning: the number of edges below a value. NaN gets the last code, `len(edges) + 1`.

    Args:
        source: The numbers to bin.
        edges: The bin edges, in ascending order.
    """

    def __init__(self, source: Expr, edges: Array) -> None:
        self.edges = np.asarray(edges, np.float64)
        super().__init__((source,), self.edges)
        self.levels = len(edges) + 2

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return np.where(np.isnan(inputs[0]), self.levels - 1, np.searchsorted(self.edges, inputs[0]))

    @override
    def emit(self, graph: Graph) -> str:
        source = graph.number(self.inputs[0])
        leaf = Forest([build_search_tree(self.edges)]).emit(graph, graph.op("Unsqueeze", source, [1]))
        codes = graph.cast(graph.op("Reshape", leaf, [-1]), np.int64)
        return graph.op("Where", graph.op("IsNaN", source), self.levels - 1, codes)


class Lookup(Expr):
    """A table lookup, which gives doubles.

    Args:
        code: The index into `table`.
        table: [code.levels] values.

    Raises:
        ValueError: `table` does not have one entry per code.
    """

    def __init__(self, code: Code, table: Array) -> None:
        if len(table) != code.levels:
            raise ValueError(f"Lookup table must have code.levels={code.levels} entries, got {len(table)}.")
        self.table = np.asarray(table, np.float64)
        super().__init__((code,), self.table)

    @override
    def compute(self, rows: Rows, *inputs: Array) -> Array:
        return self.table[inputs[0]]

    @override
    def emit(self, graph: Graph) -> str:
        return graph.op("Gather", self.table, graph.value(self.inputs[0]))


class Evaluator:
    """Computes expressions on the columns `rows`. It caches codes, which are expensive and often shared."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._codes: Rows = {}

    def __call__(self, expr: Expr) -> Array:
        """Return the [N] values of `expr`, or a scalar for a constant."""
        return self._evaluate_cached(expr, {})

    def evaluate_together(self, exprs: Iterable[Expr]) -> list[Array]:
        """Return the values of each of `exprs`. A shared operand is computed once, so all stay in memory."""
        numbers: Rows = {}
        return [self._evaluate_cached(expr, numbers) for expr in exprs]

    def _evaluate_cached(self, expr: Expr, numbers: Rows) -> Array:
        cache = self._codes if expr.is_code or expr.is_cached else numbers
        if expr.key not in cache:
            cache[expr.key] = expr.compute(
                self.rows, *(self._evaluate_cached(x, numbers) for x in expr.inputs)
            )
        return cache[expr.key]


def evaluate(expr: Expr, rows: Rows) -> Array:
    """Return the [N] values of `expr` on the columns `rows`, or a scalar for a constant."""
    return Evaluator(rows)(expr)
