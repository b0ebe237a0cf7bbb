"""Shares binned LightGBM datasets between the trials that one process trains."""

from threading import Lock
from typing import Any

from podium.arrays import compute_digest

MAX_CACHED_VALUES = 60_000_000
"""A binned value takes one or two bytes."""
MAX_DATASET_VALUES = MAX_CACHED_VALUES // 5
MAX_DATASETS = 24
DEFAULT_SAMPLE_ROWS = 200_000
"""LightGBM finds the bins of more rows than this from a random sample."""

_datasets: dict[str, tuple[Any, int]] = {}
"""Each dataset and its value count, from the least recently used."""
_lock = Lock()


def reuse_dataset(dataset: Any) -> Any:
    """Return a constructed `lightgbm.Dataset` that equals `dataset`, which is not constructed yet.

    Binning a fold takes as long as about 20 rounds, and many times that on wide data. The result is the same
    whether or not an earlier trial has binned the fold.
    """
    value_count = dataset.data.size
    if value_count > MAX_DATASET_VALUES:
        return dataset.construct()
    parameters = dataset.params
    is_sampled = len(dataset.data) > parameters.get("bin_construct_sample_cnt", DEFAULT_SAMPLE_ROWS)
    key = compute_digest(
        *(dataset.data.T, dataset.label, dataset.weight, dataset.group, dataset.init_score),
        sorted(dataset.get_params().items()),
        parameters.get("device_type"),
        is_sampled and parameters["seed"],
        parameters["feature_pre_filter"] and parameters["min_data_in_leaf"],
    )
    with _lock:
        _datasets[key] = _datasets.pop(key) if key in _datasets else (dataset.construct(), value_count)
        while (
            sum(count for _, count in _datasets.values()) > MAX_CACHED_VALUES or len(_datasets) > MAX_DATASETS
        ):
            del _datasets[next(iter(_datasets))]
        return _datasets[key][0]
