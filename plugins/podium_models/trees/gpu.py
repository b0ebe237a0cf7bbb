"""Decides whether a booster trains on a GPU."""

import ctypes
import sys
from functools import cache

MIN_GPU_VALUES = 1_000_000
"""With fewer rows times features, the fixed cost of each round makes a GPU slower than a core."""


@cache
def has_gpu() -> bool:
    """Return whether the CUDA driver reports a device. It honours CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    device_count = ctypes.c_int(0)
    return not (driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(device_count))) and bool(
        device_count
    )


def should_use_gpu(value_count: int) -> bool:
    """Return whether to train on a GPU, for a matrix of `value_count` rows times features."""
    return value_count >= MIN_GPU_VALUES and has_gpu()
