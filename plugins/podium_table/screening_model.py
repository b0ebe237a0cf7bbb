"""The small LightGBM model that screens candidate features."""

from typing import TYPE_CHECKING, Any

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples

if TYPE_CHECKING:
    from lightgbm import Booster


def train_screening_model(
    examples: Examples,
    train: tuple[Array, Array],
    effort: Effort,
    *,
    round_count: int,
    target_offset: float,
    valid: tuple[Array, Array] | None = None,
    **parameters: Any,
) -> Booster:
    """Train LightGBM on a sample of the examples, with their problem's objective and their `fit_weight`.

    Args:
        examples: Supplies the target and the weights.
        train: The features [N, F] and the example indices [N] of the training rows.
        effort: Supplies the thread count and the seed.
        round_count: The maximum number of boosting rounds.
        target_offset: Subtracted from a regression's target, and ignored for classes. LightGBM stores labels
            as float32, which would merge values such as 1.7e9 + 20.
        valid: The same pair as `train`, for early stopping.
        **parameters: Further LightGBM parameters.

    Returns:
        The booster. For a regression it predicts the target minus `target_offset`.
    """
    import lightgbm

    def create_dataset(x: Array, rows: Array, reference: lightgbm.Dataset | None) -> lightgbm.Dataset:
        label = examples.target[rows] - (target_offset if examples.problem == "regression" else 0)
        weight = None if examples.fit_weight is None else examples.fit_weight[rows]
        return lightgbm.Dataset(x, label, reference=reference, weight=weight)

    train_set = create_dataset(*train, reference=None)
    valid_sets = None if valid is None else [create_dataset(*valid, reference=train_set)]
    parameters |= {
        "objective": examples.problem,
        "num_class": examples.width,
        "force_col_wise": True,
        "num_threads": effort.threads,
        "seed": effort.seed,
        "verbose": -1,
    }
    return lightgbm.train(parameters, train_set, round_count, valid_sets=valid_sets)
