"""LightGBM as the learner of a task's `quantiles`."""

from typing import Any, override

from podium.effort import Effort
from podium.models import Data, Trained
from podium.quantiles import QuantileLearner
from podium_models.trees.lightgbm_booster import TrainedLightGBM

MAX_ROUNDS = 200
EARLY_STOPPING_ROUNDS = 10


class LightGBMQuantiles(QuantileLearner):
    """Fits small trees with large leaves, because residuals are mostly noise."""

    @override
    def fit_scale(self, train: Data, valid: Data, effort: Effort) -> Trained:
        parameters = {
            "objective": "gamma",
            "num_leaves": 15,
            "min_data_in_leaf": 40,
            "feature_fraction": 0.6,
            "max_delta_step": 2.0,
        }
        return _train_with_early_stopping(train, valid, parameters, effort)

    @override
    def fit_quantile(self, train: Data, valid: Data, level: float, effort: Effort) -> Trained:
        parameters = {
            "objective": "quantile",
            "alpha": level,
            "num_leaves": 6,
            "min_data_in_leaf": round(10 / min(level, 1 - level)),
        }
        return _train_with_early_stopping(train, valid, parameters, effort)


def _train_with_early_stopping(
    train: Data, valid: Data, parameters: dict[str, Any], effort: Effort
) -> TrainedLightGBM:
    import lightgbm

    parameters = parameters | {
        "learning_rate": 0.1,
        "max_bin": 127,
        "feature_pre_filter": False,
        "num_threads": effort.threads,
        "seed": effort.seed % (2**31 - 1),
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    dataset = lightgbm.Dataset(train.x, train.y, weight=train.weight, params=parameters)
    booster = lightgbm.Booster(parameters, dataset)
    booster.add_valid(dataset.create_valid(valid.x, valid.y, weight=valid.weight, params=parameters), "valid")
    losses: list[float] = []
    best_round = 1
    for round_count in range(1, MAX_ROUNDS + 1):
        booster.update()
        losses.append(booster.eval_valid()[0][2])
        best_round = 1 + losses.index(min(losses))
        if round_count >= best_round + EARLY_STOPPING_ROUNDS or effort.should_stop("quantile_round"):
            break
    return TrainedLightGBM(booster, max(1, min(best_round, booster.current_iteration())), effort.threads)
