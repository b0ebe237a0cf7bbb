"""Trains LightGBM with a custom SMAPE objective."""

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Data, Settings
from podium_forecast.models.losses import compute_smape_gradient, get_half_scales, smape
from podium_models.preprocessing.scaling import normalize_weights
from podium_models.trees.lightgbm_booster import CustomLoss, TrainedLightGBM, train_booster


def train_smape_booster(
    train: Data, valid: Data | None, settings: Settings, effort: Effort
) -> TrainedLightGBM:
    """Train a booster on SMAPE.

    Args:
        train: The training examples.
        valid: The examples for early stopping, if any.
        settings: LightGBM's settings. As in Huber's loss, gradients are linear in errors below "alpha".
        effort: The deadline, threads and seed.
    """
    weight = normalize_weights(train)
    half_scale = get_half_scales(train)
    alpha = settings["alpha"]
    evaluation = valid or train
    evaluation_weight = normalize_weights(evaluation)
    evaluation_half_scale = get_half_scales(evaluation)

    def compute_gradients(scores: Array) -> tuple[Array, Array]:
        errors = scores - train.y
        hessian = weight * compute_smape_gradient(errors, half_scale)
        return errors.clip(-alpha, alpha) * hessian, hessian

    def compute_loss(scores: Array) -> float:
        return float(np.mean(smape(scores - evaluation.y, evaluation_half_scale) * evaluation_weight))

    return train_booster(train, valid, settings, effort, CustomLoss(compute_gradients, compute_loss))
