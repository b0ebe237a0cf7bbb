"""MLForecast's side of forecast.py, which runs this in the peer's own interpreter."""

import sys
import timeit

import lightgbm
import pandas as pd
from mlforecast import MLForecast
from mlforecast.target_transforms import LocalStandardScaler

FITTED_STEPS = 24

history = pd.read_parquet(sys.argv[1])
tree_count, leaf_count, horizon, repeats = map(int, sys.argv[2:])
history["code"] = pd.factorize(history["unique_id"])[0]
model = lightgbm.LGBMRegressor(
    n_estimators=tree_count, num_leaves=leaf_count, learning_rate=0.03, n_jobs=1, verbose=-1
)
forecaster = MLForecast(model, "h", lags=[1, 2, 3, 24, 48, 72], target_transforms=[LocalStandardScaler()])
latest = history.groupby("unique_id").tail(72 + FITTED_STEPS)
forecaster.fit(latest, static_features=["code"])
print(min(timeit.repeat(lambda: forecaster.predict(horizon), number=1, repeat=repeats)))
