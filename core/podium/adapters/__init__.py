"""Adapters that turn ordinary pandas, scikit-learn and Python code into operators and models.

A bundle refers to such code by its registered name, and stores only its fitted data. If the plugin is not an
installed package, or the fitted state cannot be saved, the run gives a submission but no bundle.
"""

from podium.adapters.function import FunctionOperator
from podium.adapters.model import PythonModel
from podium.adapters.transformer import TransformerOperator

__all__ = ["FunctionOperator", "PythonModel", "TransformerOperator"]
