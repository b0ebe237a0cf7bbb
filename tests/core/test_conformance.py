"""The built-in table components pass the conformance suite, and each faulty component fails its check."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import podium
import podium_deep
import podium_models
import podium_table
import podium_table.crosses
import podium_table.history
from podium.expressions import Column, Expr, Lookup, Vocabulary
from podium.features import Feature, Fitted, Operator, Proposal
from podium.folds import Fold, Validator
from podium.models import Model, Trained
from podium.steps import Step
from podium.testing import ConformanceError, conformance, sample_tasks

BUILT_IN = [podium_table, podium_table.history, podium_table.crosses, podium_models, podium_deep]


# `extra_mean` needs a task with `extra_train`, on which tests/table/test_extra_data.py checks it.
# `trend` needs a regression with `time`, on which tests/table/test_columns.py checks it.
CHECKS = [
    check for plugin in BUILT_IN for check in conformance(plugin) if check.part not in ("extra_mean", "trend")
]


def test_checks_cover_each_kind_of_built_in_component():
    expected = {"numbers-time_leakage", "search-own_targets", "autocross-export", "history-save_and_load"}
    expected |= {"lightgbm-deadline", "linear-export", "realmlp-export", "kfold-seed", "auc-direction"}
    assert expected <= set(map(str, CHECKS))


def test_plugin_without_checkable_components_is_rejected():
    with pytest.raises(ConformanceError, match="nothing would be checked"):
        conformance(SimpleNamespace())


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_built_in_component_passes_check(check):
    check()


def build_shop_code(examples):
    return Vocabulary(Column("shop"), examples.columns["shop"])


def sum_targets_by_shop(examples, rows, evaluate):
    code = build_shop_code(examples)
    codes = evaluate(code)[rows]
    totals, counts = (np.bincount(codes, x, code.levels) for x in (examples.target[rows], None))
    return code, codes, totals, counts


@dataclass
class ShopMean:
    leaked_rows: str

    def fit(self, examples, rows, evaluate):
        seen = np.arange(len(examples)) if self.leaked_rows == "all" else rows
        code, codes, totals, counts = sum_targets_by_shop(examples, seen, evaluate)
        others = (totals[codes] - examples.target[seen] + 0.5) / counts[codes]
        return Fitted(
            Lookup(code, (totals + 0.5) / (counts + 1)), others if self.leaked_rows == "later" else None
        )


class Offset(Step):
    name = "offset"
    reads = frozenset(["size"])

    def __init__(self, offset=0):
        self.offset = offset

    def prepare(self, rows):
        return rows | {"moved": rows["size"] - (rows["size"].mean() if self.offset is None else self.offset)}

    def save(self, folder):
        pass

    @classmethod
    def load(cls, folder, version):
        return cls()


class Doubled(Expr):
    def compute(self, rows, values):
        return 2 * values

    def emit(self, graph):
        return graph.value(self.inputs[0])


def make_step_proposer(step):
    return lambda examples: Proposal(
        [Feature("moved", Column("moved"))], step.prepare(examples.columns), [step]
    )


def count_all_sales(examples):
    counts = examples.task.tables["sales"].path["shop"].value_counts()
    code = build_shop_code(examples)
    return Proposal([Feature("sales", Lookup(code, np.append(counts.reindex(code.values), [0, 0])))])


def make_operator(propose_features):
    return type(
        "Faulty",
        (Operator,),
        {"propose": lambda self, known, trying: propose_features(known.examples), "default": False},
    )


def make_feature_operator(source):
    return make_operator(lambda examples: Proposal([Feature("faulty", source)]))


@dataclass
class FunctionModel(Trained):
    function: object

    def predict(self, data):
        return self.function(data).astype(float)[:, None]

    def export(self):
        return self

    def emit(self, graph, x):
        return graph.cast(graph.op("Gather", x, [0], axis=1), np.float64)


def make_model(function, get_delay=lambda effort: 0):
    def fit(self, train, valid, settings, effort):
        time.sleep(get_delay(effort))
        return FunctionModel(function)

    return type("Faulty", (Model,), {"fit": fit})


def make_validator(folds, forward=False):
    return type("Faulty", (Validator,), {"split": lambda self, examples, rng: [folds], "forward": forward})


VIOLATIONS = {
    "all targets": ("operators", make_feature_operator(ShopMean("all")), "held_out_targets", "a leak"),
    "own target": ("operators", make_feature_operator(ShopMean("own")), "own_targets", "from other rows"),
    "later targets": ("operators", make_feature_operator(ShopMean("later")), "time_leakage", "only the past"),
    "later events": ("operators", make_operator(count_all_sales), "time_leakage", "strictly before"),
    "batch mean": (
        "operators",
        make_operator(make_step_proposer(Offset(None))),
        "batch_and_row_order",
        "never from the rows",
    ),
    "lost state": ("operators", make_operator(make_step_proposer(Offset(3))), "save_and_load", "Save all"),
    "wrong emit": (
        "operators",
        make_feature_operator(Doubled((Column("size"),))),
        "export",
        "differ in ONNX",
    ),
    "reads y": ("models", make_model(lambda data: data.y), "held_out_targets", "never read `data.y`"),
    "ranks": (
        "models",
        make_model(lambda data: pd.Series(data.x[:, 0]).rank().to_numpy()),
        "batch_and_row_order",
        "batch",
    ),
    "export mismatch": (
        "models",
        make_model(lambda data: 2 * data.x[:, 0]),
        "export",
        "differs from `predict`",
    ),
    "late": (
        "models",
        make_model(lambda data: data.x[:, 0], lambda e: 4.3 * (e.remaining < 0.1)),
        "deadline",
        "should_stop",
    ),
    "overlap": (
        "validators",
        make_validator(Fold(np.arange(400), np.arange(300, 600))),
        "held_out_rows",
        "disjoint",
    ),
    "backward": (
        "validators",
        make_validator(Fold(np.arange(300, 600), np.arange(300)), True),
        "time_leakage",
        "forward",
    ),
    "wrong direction": (
        "metrics",
        podium.Metric(lambda y, p: -abs(y - p).mean()),
        "direction",
        "greater_is_better",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("violation", VIOLATIONS)
def test_faulty_component_fails_check_with_remedy(violation):
    kind, part, check_name, expected_message = VIOLATIONS[violation]
    hooks = {f"podium_{kind}": lambda self: {"faulty": part}, "podium_steps": lambda self: {"offset": Offset}}
    plugin = type("Plugin", (), {name: podium.hookimpl(hook) for name, hook in hooks.items()})()
    (check,) = (check for check in conformance(plugin, sample_tasks()["binary"]) if check.name == check_name)
    with pytest.raises(ConformanceError, match=expected_message):
        check()
