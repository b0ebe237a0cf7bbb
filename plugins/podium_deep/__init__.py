"""The "realmlp" and "tabm" models, and the PyTorch parts that other plugins' networks share.

`network.Network` preprocesses the features, runs `training` with one of `losses`, and through `export` gives
`scorers` that need no PyTorch.
"""

from podium import hookimpl


@hookimpl
def podium_models() -> dict[str, str]:
    """Return the import path of each model, by its registered name."""
    return {"realmlp": "podium_deep.realmlp:RealMLP", "tabm": "podium_deep.tabm:TabM"}
