"""Point-in-time features from side tables.

The layers, each of which imports only later ones: `operator` and `checks` (the registered parts), `synthesis`
(selects features), `aggregation` (computes them), `storage` (holds and joins the tables), `timeline` (the
public point-in-time API) and `kernels` (its compiled loops).
"""

from podium import hookimpl
from podium.hooks import Registered


@hookimpl
def podium_operators() -> Registered:
    """Register the operator that proposes the initial side-table features."""
    return {"history": "podium_table.history.operator:SideTables"}


@hookimpl
def podium_generators() -> Registered:
    """Register the generator that offers side-table candidates to the feature search."""
    return {"side_tables": "podium_table.history.operator:HistoryCandidates"}


@hookimpl
def podium_checks() -> Registered:
    """Register the check for tables that start too late."""
    return {"short_history": "podium_table.history.checks:check_history_length"}


@hookimpl
def podium_steps() -> Registered:
    """Register the step that computes side-table aggregations."""
    return {"history": "podium_table.history.aggregation.step:History"}
