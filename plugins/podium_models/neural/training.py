"""The mini-batch training loop for NumPy networks."""

import math
from collections.abc import Callable

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium_models.neural.layers import DenseLayers, Dropout
from podium_models.neural.optimizers import Adam, Muon, OptimizerName, Soap, assign_optimizers
from podium_models.neural.schedule import StepSchedule, shuffle_batches

_OPTIMIZERS = {"adam": Adam, "muon": Muon, "soap": Soap}


def train_layers(
    layers: DenseLayers,
    x: Array,
    compute_gradient: Callable[[Array, Array], Array],
    *,
    step_count: int,
    batch_count: int,
    learning_rate: float,
    weight_decay: float,
    rng: np.random.Generator,
    effort: Effort,
    groups: Array | None = None,
    dropout: Dropout | None = None,
    on_epoch_end: Callable[[int], None] | None = None,
    optimizer: OptimizerName = "muon",
) -> None:
    """Train `layers` in place on a cosine schedule.

    Args:
        layers: The network.
        x: Inputs, float32 [N, F].
        compute_gradient: Maps a batch's scores, [B, K], and its row indices, [B], to the float32 gradient of
            the batch loss with respect to the scores, [B, K].
        step_count: The maximum number of optimizer steps. The deadline may reduce it.
        batch_count: Batches per epoch.
        learning_rate: The peak learning rate.
        weight_decay: Decoupled weight decay. Biases do not decay.
        rng: Shuffles the rows.
        effort: Gives the deadline.
        groups: A key per row, [N]. Adjacent rows with the same key stay in one batch.
        dropout: Applied to the hidden layers.
        on_epoch_end: Called with the epoch count after each epoch, including a partial last one.
        optimizer: Updates the hidden layers' weights. Adam updates the output layer and the biases.
    """
    names = [*assign_optimizers(optimizer, len(layers.weights) - 1), "adam"]
    optimizers = [
        (_OPTIMIZERS[name](weight, weight_decay), Adam(bias))
        for name, weight, bias in zip(names, layers.weights, layers.biases, strict=True)
    ]
    schedule = StepSchedule(step_count, effort)
    while not schedule.is_finished:
        for batch in shuffle_batches(len(x), batch_count, rng, groups):
            activations = layers.forward(x.take(batch, axis=0), dropout)
            output_gradient = compute_gradient(activations[-1], batch)
            gradients = layers.backward(activations, output_gradient, dropout.gain if dropout else 1)
            step_size = learning_rate * schedule.learning_rate_factor
            for inputs, gradient, (weight_optimizer, bias_optimizer) in zip(
                activations[:-1], gradients, optimizers, strict=True
            ):
                weight_optimizer.step(inputs.T @ gradient, step_size)
                bias_optimizer.step(gradient.sum(axis=0), step_size)
            schedule.record_step()
            if schedule.is_finished:
                break
        if on_epoch_end:
            on_epoch_end(math.ceil(schedule.step_count / batch_count))
