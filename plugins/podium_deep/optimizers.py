"""The Adam, Muon and SOAP optimizers for PyTorch tensors.

They call PyTorch's fused Adam kernel directly. Its optimizer classes spend 1.5 s importing a compiler, and
their checks take longer than the update of a small network.
"""

from collections.abc import Iterable, Sequence
from typing import Any, override

import torch
from torch import Tensor

from podium_models.neural.optimizers import Eigenbasis, orthogonalize_update


class Adam:
    """Adam for one group of parameters.

    Args:
        params: The tensors that `step` updates in place.
        rate: The peak learning rate.
        decay: The weight decay per unit of learning rate.
        betas: The decay rates of the first and second moments.
        decoupled: True for AdamW's decay, False for an L2 penalty in the gradient.
    """

    def __init__(
        self, params: Iterable[Tensor], rate: float, decay: float, betas: Sequence[float], decoupled: bool
    ) -> None:
        self.parameters = list(params)
        self._rate = rate
        self._decay = decay
        self._betas = betas
        self._kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
        self._moments = {
            param: (torch.zeros_like(param), torch.zeros_like(param)) for param in self.parameters
        }
        self._step_count = 0

    def step(self, rate_factor: float, decay_factor: float) -> None:
        """Update the parameters that have a gradient, with the rate and the decay times these factors."""
        if parameters := [parameter for parameter in self.parameters if parameter.grad is not None]:
            self._step_count += 1
            self._update(parameters, self._rate * rate_factor, self._decay * decay_factor)

    def _update(self, parameters: list[Tensor], rate: float, decay: float) -> None:
        self._apply_adam(parameters, parameters, [parameter.grad for parameter in parameters], rate, decay)

    def _apply_adam(
        self,
        parameters: list[Tensor],
        targets: list[Tensor],
        gradients: list[Tensor],
        rate: float,
        decay: float,
    ) -> None:
        """Update the moments of `parameters` with `gradients`, and apply Adam's step to `targets`."""
        self._kernel(
            targets,
            gradients,
            [self._moments[parameter][0] for parameter in parameters],
            [self._moments[parameter][1] for parameter in parameters],
            [],
            [targets[0].new_full((), self._step_count)] * len(targets),
            lr=rate,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class Muon(Adam):
    """Orthogonalized Nesterov momentum for weight matrices. It takes `Adam`'s arguments."""

    @override
    def _update(self, parameters: list[Tensor], rate: float, decay: float) -> None:
        beta = self._betas[0]
        for matrix in parameters:
            momentum = self._moments[matrix][0].mul_(beta).add_(matrix.grad)
            update = orthogonalize_update(momentum * beta + matrix.grad)
            matrix.mul_(1 - rate * decay).sub_(update, alpha=rate)


class Soap(Adam):
    """Adam in the eigenbasis of each matrix's gradients (Vyas et al., 2024). It takes `Adam`'s arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._bases = {matrix: Eigenbasis(matrix, torch) for matrix in self.parameters}

    @override
    def _update(self, parameters: list[Tensor], rate: float, decay: float) -> None:
        gradients = []
        for matrix in parameters:
            self._bases[matrix].update(matrix.grad, *self._moments[matrix])
            gradients.append(self._bases[matrix].rotate_matrix(matrix.grad))
        updates = [torch.zeros_like(matrix) for matrix in parameters]
        self._apply_adam(parameters, updates, gradients, rate, 0.0)
        for matrix, update in zip(parameters, updates, strict=True):
            matrix.mul_(1 - rate * decay).add_(self._bases[matrix].unrotate_matrix(update))


def create_optimizer(optimizer: str = "adam", orthogonal: bool = False, **arguments: Any) -> Adam:
    """Return the `optimizer` "adam", "muon" or "soap" with `Adam`'s `arguments`. `orthogonal` means Muon."""
    return {"adam": Adam, "muon": Muon, "soap": Soap}["muon" if orthogonal else optimizer](**arguments)
