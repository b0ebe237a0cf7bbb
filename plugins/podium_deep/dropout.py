"""Dropout with cached masks, which is several times faster on a CPU than drawing each mask."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from podium_deep.training import to_tensor

MIN_MASK_POOL_SIZE = 1 << 22


def apply_dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """Return `values` with dropout at `rate` if `training` is set, and otherwise unchanged.

    Each mask is a random window of one long cached mask: drawing new masks would take half of an epoch.
    """
    if not (training and rate):
        return values
    size = values.numel()
    pool = _get_mask_pool(rate, max(MIN_MASK_POOL_SIZE, 2 << size.bit_length()))
    start = int(torch.randint(len(pool) - size, ()))
    return values * pool[start : start + size].view(values.shape)


@lru_cache(maxsize=8)
def _get_mask_pool(rate: float, size: int) -> Tensor:
    return to_tensor((np.random.default_rng(0).random(size, np.float32) >= rate) / np.float32(1 - rate))
