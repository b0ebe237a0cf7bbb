"""The Box-Cox transform between observed values and the scale that models use."""

from typing import Annotated, Self

import numpy as np

from podium.arrays import Array, sample_by_stride
from podium.expressions import Column, Expr, evaluate, maximum
from podium.formulas import apply_box_cox, invert_box_cox
from podium.state import StoredModel, stored_as


class BoxCox(StoredModel):
    """A shifted Box-Cox transform.

    Attributes:
        power: From 0, the logarithm, to 1, the identity.
        shift: Added to the values first, so that zeros have a logarithm.
        is_signed: Whether values may be negative. If not, the inverse is clipped at 0.
    """

    power: Annotated[float, stored_as("power")]
    shift: Annotated[float, stored_as("shift")] = 0.0
    is_signed: Annotated[bool, stored_as("is_signed")] = False

    @classmethod
    def fit(cls, values: Array, power: float, shift: float | None = None) -> Self:
        """Return a transform for a column: the identity if it has a negative value or no positive one.

        Args:
            values: [N] The training values, with NaN for missing.
            power: The requested power.
            shift: The shift. None selects one that keeps zeros near the smallest positive values.
        """
        positive = values[values > 0]
        is_signed = bool((values < 0).any())
        if is_signed or not positive.size:
            return cls(power=1, is_signed=is_signed)
        low_quantile = float(np.quantile(sample_by_stride(positive, 100_000), 0.01))
        return cls(power=power, shift=shift or low_quantile * (0.5 if (values == 0).any() else 0.05))

    def transform(self, values: Array) -> Array:
        """Return [N] `values` on the model's scale. NaN stays NaN."""
        if self.power == 1:
            return values
        return evaluate(apply_box_cox(Column("x"), self.power), {"x": np.maximum(values, 0) + self.shift})

    def inverse_transform(self, values: Expr) -> Expr:
        """Return the expression that converts `values` from the model's scale to the column's units."""
        if self.power < 1:
            values = invert_box_cox(values, self.power) - self.shift
        return values if self.is_signed else maximum(values, 0)

    def compute_inverse_gradient(self, values: Array) -> Array:
        """Return the change in each of the untransformed `values` per unit of the model's scale."""
        return (abs(values) + self.shift) ** (1 - self.power)
