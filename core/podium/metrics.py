"""The description of a metric, and its lookup by name."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from podium.errors import InputError, suggest_name
from podium.importing import import_reference
from podium.registry import Registry

if TYPE_CHECKING:
    from podium.arrays import Array
    from podium.expressions import Expr

PredictionType = Literal["value", "probability", "label", "rank"]
Loss = Literal["l2", "l1", "quantile", "poisson", "tweedie", "logloss", "auc", "rank"]
type Postprocessor = Callable[[Expr, Array, Array], Expr]
"""`postprocess(prediction, truth, out_of_fold)` returns the final prediction as a formula of the expression
`prediction`. It may fit constants on the [N] arrays `truth` and `out_of_fold`, in the target's unit."""

_PREDICTION_TYPE_BY_RULE = {"multipliers": "label", "cut_points": "label", "top_k": "probability"}


@dataclass(frozen=True)
class Metric:
    """A scoring function, with the properties that guide training. Register it with `podium_metrics`.

    Attributes:
        function: `function(truth, prediction)` returns the score. It also receives `weight`, `group`,
            `query`, `event`, `k`, `quantile` and `variance_power` if it has parameters with those names. Two
            classes are numbered 0 (negative) and 1 (positive); more classes are numbered in sorted order.
        takes: What `prediction` holds. "value": [N] regression values. "probability": [N] for the positive
            class, or [N, K] with more than two classes. "label": [N] class indices. "rank": [N] scores of
            which only the order within a query matters.
        greater_is_better: Whether a higher score is better.
        loss: The training loss that best approximates the metric.
        log_target: Whether models should fit log(1 + target).
        relative: Whether errors are relative to the target, so that small targets get more weight.
        best: The perfect score. None means 1 if `greater_is_better`, otherwise 0.
        name: The name in results and reports.
        k: The cutoff of a ranking metric such as "ndcg@10".
        quantile: The level of the "quantile" loss, in (0, 1). None means the median.
        variance_power: The power of the "tweedie" loss, in (1, 2). None means 1.5.
        rank_target: Whether only the order of the predictions matters, so that models should fit ranks.
        postprocess: What is tuned on the out-of-fold predictions. For "label", either "multipliers" of the
            class probabilities (the default), or "cut_points" on the expected index of ordered classes. For
            "probability", "top_k" submits the `k` most probable labels. For "value", a `Postprocessor`.
        without_query: The metric that the same name stands for in a task without a `query`.

    Raises:
        InputError: An attribute is out of range, or `postprocess` does not apply to `takes`.
    """

    function: Callable[..., float]
    takes: PredictionType = "value"
    greater_is_better: bool = False
    loss: Loss = "l2"
    log_target: bool = False
    relative: bool = False
    best: float | None = None
    name: str = "custom"
    k: int | None = None
    quantile: float | None = None
    variance_power: float | None = None
    rank_target: bool = False
    postprocess: Literal["multipliers", "cut_points", "top_k"] | Postprocessor | None = None
    without_query: Metric | None = None

    def __post_init__(self) -> None:
        for key, allowed in (("takes", get_args(PredictionType)), ("loss", get_args(Loss))):
            if (value := getattr(self, key)) not in allowed:
                raise InputError(f"Metric has an unknown {key}={value!r}. {suggest_name(value, allowed)}")
        for key, low, high in (("quantile", 0, 1), ("variance_power", 1, 2)):
            if (value := getattr(self, key)) is not None and not low < value < high:
                raise InputError(f"Metric {self.name!r} has {key}={value}, expected it in ({low}, {high}).")
        rule = self.postprocess
        if rule and self.takes != ("value" if callable(rule) else _PREDICTION_TYPE_BY_RULE.get(rule)):
            raise InputError(
                f"Metric has postprocess={rule!r} with takes={self.takes!r}. Use a function for 'value', "
                "'multipliers' or 'cut_points' for 'label', or 'top_k' for 'probability'."
            )

    @property
    def quantile_level(self) -> float:
        """The level of the "quantile" loss: `quantile`, or 0.5."""
        return self.quantile or 0.5

    @property
    def tweedie_power(self) -> float:
        """The power of the "tweedie" loss: `variance_power`, or 1.5."""
        return self.variance_power or 1.5

    def bind(self, **extras: Any) -> Callable[..., float]:
        """Return `function(truth, prediction)`, with the attributes and `extras` that it accepts bound."""
        parameters = {"quantile": self.quantile, "variance_power": self.variance_power}
        arguments = {name: value for name, value in parameters.items() if value} | extras | {"k": self.k}
        return partial(
            self.function, **{name: arguments[name] for name in arguments if self.has_parameter(name)}
        )

    def has_parameter(self, parameter: str) -> bool:
        """Return whether `function` has a parameter named `parameter`."""
        # Evaluating annotations would fail on a name that is imported only under TYPE_CHECKING.
        return parameter in inspect.signature(self.function, annotation_format=Format.STRING).parameters

    def compute_error(self, score: float) -> float:
        """Return the distance of `score` from the perfect score, so that lower is always better."""
        best = float(self.greater_is_better) if self.best is None else self.best
        return best - score if self.greater_is_better else score - best


def find_metric(name: str, registry: Registry, kind: str = "metrics", *, has_query: bool = True) -> Metric:
    """Look up a registered metric.

    Args:
        name: Its name, in any letter case. "ndcg@10" finds "ndcg@k" and sets `k` to 10. "pinball@0.9" finds
            "pinball" and sets the parameter of its loss, `quantile` or `variance_power`, to 0.9.
        registry: The installed plugins.
        kind: The registry section to search.
        has_query: Whether the task has a `query`. If not, `Metric.without_query` takes precedence.

    Raises:
        InputError: No metric has that name, or its parameter is out of range.
    """
    name = name.lower()
    metric: Metric
    match = re.fullmatch(r"(.+)@(\d*\.?\d+)", name)
    if match and match[1] in registry.get_names(kind):
        metric = replace(registry.get(kind, match[1]), name=name)
        if metric.loss == "quantile":
            return replace(metric, quantile=float(match[2]))
        if metric.loss == "tweedie":
            return replace(metric, variance_power=float(match[2]))
    cutoff = re.search(r"@(\d{1,6})", name)
    metric = registry.get(kind, name.replace(cutoff[0], "@k") if cutoff else name)
    metric = metric if has_query else metric.without_query or metric
    return replace(metric, name=name, k=int(cutoff[1]) if cutoff else None)


def import_metric(reference: str, directory: Path) -> Metric | Callable[..., float]:
    """Import the function or `Metric` that a task names as "module:attribute".

    Args:
        reference: The module is a file in `directory`, or else an installed module.
        directory: The directory of the task file.

    Raises:
        InputError: The import fails, or gives another type of object.
    """
    metric = import_reference(reference, directory)
    if isinstance(metric, Metric):
        return replace(metric, name=reference.partition(":")[2]) if metric.name == "custom" else metric
    if not callable(metric):
        raise InputError(f"{reference!r} is {metric!r}, expected a function or a podium.Metric.")
    return metric
