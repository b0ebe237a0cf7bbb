"""Compare Podium's conversion of Chronos checkpoints with `chronos-forecasting`, and time it.

    PYTHONPATH=DIRECTORY python bench/speed/forecast_pretrained.py amazon/chronos-bolt-small amazon/chronos-2

`chronos-forecasting` needs an older `tokenizers` than Podium's, so install it in a directory of its own:
`pip install --target DIRECTORY chronos-forecasting`.
"""

import argparse
import time

import numpy as np
import torch
from chronos import BaseChronosPipeline

from podium.model_files import ModelSource
from podium_forecast.features.context import CONTEXT
from podium_forecast.models.pretrained import create_chronos_runtime, read_checkpoint

SHAPE = (2, 2, 300)
"""Origins, targets and steps."""
HORIZON = 48


def generate_contexts() -> np.ndarray:
    """Return seasonal random walks, with a gap in one and a late start in another."""
    rng = np.random.default_rng(0)
    contexts = np.sin(np.arange(SHAPE[-1]) * np.pi / 12) + rng.normal(0, 0.1, SHAPE).cumsum(axis=-1)
    contexts[0, 0, 200:240] = contexts[1, 1, :150] = np.nan
    return contexts.astype(np.float32)


def forecast_with_library(model: str, contexts: np.ndarray) -> np.ndarray:
    """Return the library's [origins, targets, HORIZON] medians."""
    pipeline = BaseChronosPipeline.from_pretrained(model)
    inputs = torch.from_numpy(contexts)
    is_bolt = type(pipeline).__name__ == "ChronosBoltPipeline"
    quantiles, _ = pipeline.predict_quantiles(
        inputs.flatten(0, 1) if is_bolt else inputs, prediction_length=HORIZON, quantile_levels=[0.5]
    )
    return np.stack(list(quantiles)).reshape(*SHAPE[:2], HORIZON)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    contexts = generate_contexts()
    for model in parser.parse_args().models:
        source = ModelSource(model, None, "model", "pretrained")
        emitter = read_checkpoint(source, SHAPE[2], SHAPE[1], HORIZON)
        runtime = create_chronos_runtime(emitter)
        start_time = time.process_time()
        forecasts = runtime({CONTEXT: contexts})["forecasts"].reshape(*SHAPE[:2], -1)[..., :HORIZON]
        seconds = (time.process_time() - start_time) / np.prod(SHAPE[:2])
        error = abs(forecasts - forecast_with_library(str(emitter.weights_path.parent), contexts)).max()
        print(f"{model}: maximum difference {error:.2g}, {seconds:.3f} CPU-seconds for each series")


if __name__ == "__main__":
    main()
