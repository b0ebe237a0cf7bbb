"""A plugin's callback that raises is skipped, and a broken installation is reported."""

from types import SimpleNamespace

import pytest

import podium
from podium.errors import InstallationError
from podium.features import Operator
from podium.registry import discover
from podium_table.candidates import Generator
from podium_table.operators import Codes
from support import make_customer_task, run_quick_task


class FailsInPropose(Operator):
    stage = 1

    def propose(self, known, trying):
        raise ImportError("a third party's own dependency")


class FailsInBatches(Generator):
    def batches(self, round):
        raise ZeroDivisionError


def build_plugin(operators, generators=None):
    return SimpleNamespace(
        __name__="acme",
        podium_operators=podium.hookimpl(lambda: operators),
        podium_generators=podium.hookimpl(lambda: generators),
    )


@pytest.mark.slow
def test_run_skips_operator_whose_applies_raises(tmp_path, caplog):
    # A local class is pickled by value, since workers cannot import this module.
    class FailsInApplies(Operator):
        def applies(self, examples):
            return examples.columns["absent"].any()

        def propose(self, known, trying):
            raise AssertionError

    result = run_quick_task(
        make_customer_task(), tmp_path, plugins=[build_plugin({"faulty": FailsInApplies})]
    )
    assert result.validation_score > 0.8
    (message,) = [message for message in caplog.messages if "faulty" in message]
    assert "acme" in message and "absent" in message


@pytest.mark.slow
def test_feature_selection_continues_past_failing_operators_and_generators(monkeypatch):
    registry = discover([build_plugin({"faulty": FailsInPropose}, {"dividing": FailsInBatches})])
    monkeypatch.setattr("podium.engine.select_features.get_installed_registry", lambda: registry)
    built_in = [name for name in registry.get_names("generators") if name != "dividing"]
    task = make_customer_task(operators=["numbers", "faulty", "search"], exclude=built_in)
    assert "age" in podium.select_features(task, budget=300)
    assert [error.split()[:2] for error in registry.errors] == [
        ["Operator", "faulty"],
        ["Generator", "dividing"],
    ]


@pytest.mark.slow
def test_import_error_in_built_in_operator_stops_run(monkeypatch, tmp_path):
    monkeypatch.setattr(Codes, "generate_features", lambda *_: __import__("absent_package.module"))
    with pytest.raises(InstallationError, match="Operator 'codes' cannot import the package absent_package"):
        run_quick_task(make_customer_task(), tmp_path)
