"""Exports a PyTorch module to ONNX by tracing it."""

import io
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from podium_deep.scorers import OnnxModule

TRACER_OPSET = 20
"""The newest opset that the tracer supports. None of the operators that it writes changed in opset 21."""


def export_module(module: nn.Module, sample: Mapping[str, Tensor]) -> OnnxModule:
    """Trace `module(*sample.values())`. Every axis of every input is dynamic in the result.

    Tracing freezes Python branches and `len(x)` at the sample's values: write `x.shape[0]` or -1.

    Args:
        module: A module that returns one tensor. It is put in eval mode.
        sample: Example inputs in call order, by ONNX input name.

    Returns:
        A picklable `Scorer` that does not need PyTorch.
    """
    buffer = io.BytesIO()
    axes = {name: {axis: f"{name}_{axis}" for axis in range(value.ndim)} for name, value in sample.items()}
    with warnings.catch_warnings(), torch.no_grad():
        # The tracer is deprecated, but the dynamo exporter takes seconds per model.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "Exporting a model to ONNX with a batch_size other than 1")
        # A recurrent layer compares its input and state widths, which are the same for every batch.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.nn\.modules\.rnn")
        torch.onnx.export(
            module.eval(),
            tuple(sample.values()),
            buffer,
            dynamo=False,
            opset_version=TRACER_OPSET,
            input_names=list(sample),
            dynamic_axes=axes,
        )
    return OnnxModule(buffer.getvalue())
