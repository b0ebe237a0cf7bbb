"""AutoCross: a search for crosses of categorical fields, and an interpretable linear model on them.

`binning` turns features into fields. `beam_search` proposes crosses of fields, which `evaluation` ranks with
the regression in `solver` and `kernels`. `operator` emits the accepted crosses as features, and `model` fits
the same regression on them.
"""

from podium import hookimpl
from podium.hooks import Registered


@hookimpl
def podium_operators() -> Registered:
    """Register the "autocross" operator."""
    return {"autocross": "podium_table.crosses.operator:AutoCross"}


@hookimpl
def podium_models() -> Registered:
    """Register the "crosses_lr" model."""
    return {"crosses_lr": "podium_table.crosses.model:CrossesLR"}
