"""A PyTorch module as a `Trained` model: preprocessing, loss, early stopping and export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Data, Settings, Trained
from podium_deep.export import export_module
from podium_deep.losses import Loss
from podium_deep.scorers import NetworkScorer
from podium_deep.training import Plan, get_device, to_tensor, train_module, use_seed
from podium_models.preprocessing.scaling import Preprocessor, TargetScale, normalize_weights

PREDICTION_BATCH_SIZE = 2048
INITIALIZATION_ROW_COUNT = 4096

type BatchLoss = Callable[[Tensor, Tensor], Tensor]
"""Maps a module's outputs for a batch, [B, K], and the batch's row indices, [B], to a scalar loss."""
type BatchSelector = Callable[[Sequence[Tensor], Tensor], list[Tensor]]
"""Maps the tensors `[numbers, codes, *columns]` of all rows, and row indices, [B], to a module's inputs."""


def select_rows(inputs: Sequence[Tensor], indices: Tensor) -> list[Tensor]:
    """Return the rows `indices`, [B], of each tensor in `inputs`."""
    return [values[indices] for values in inputs]


class Network(Trained):
    """Trains a module that is called as `module(numbers, codes, *columns)`.

    `numbers` is float32 [B, numeric features] with NaN for missing, and `codes` is int64
    [B, categorical features]. The module returns [B, examples.width], and may append hidden factors as
    further columns. In training mode, an ensemble may return [members, B, examples.width], and each member
    then has its own loss. These methods of the module are called if it has them:

    - `initialize_parameters(*inputs)`, before training, with a random sample of the training rows;
    - `parameter_groups(plan)`, which gives `train_module` its `parameters`;
    - `set_progress(progress)`, after each step, with a fraction from 0 to 1.

    Args:
        build: Creates the module from the fitted `Preprocessor`. It is called with PyTorch seeded.
        train: The training data.
        valid: The data for early stopping, or None in a refit.
        settings: `Plan`'s fields, "loss", "label_smoothing" and "min_count" are read.
        effort: Gives the deadline, seed and thread count.
        columns: Names in `Examples.feed` of further inputs. Floats are passed as float32.
        loss: Creates the loss function for `train` and for `valid`, in place of the setting "loss". The
            target is then not standardized: the module's outputs are the predictions.
        auxiliary_loss: A further term of the training loss, which early stopping ignores.
        batch: Selects the module's inputs for a batch, for columns that do not hold one entry per row.
        groups: A key per training row, [N]. Adjacent rows with the same key stay in one batch.
        max_standard_score: The bound on scaled numbers, in standard deviations.

    Attributes:
        module: The trained module, in eval mode.
    """

    tolerance = 1e-4

    def __init__(
        self,
        build: Callable[[Preprocessor], nn.Module],
        train: Data,
        valid: Data | None,
        settings: Settings,
        effort: Effort,
        columns: Sequence[str] = (),
        *,
        loss: Callable[[Data], BatchLoss] | None = None,
        auxiliary_loss: BatchLoss | None = None,
        batch: BatchSelector = select_rows,
        groups: Array | None = None,
        max_standard_score: float = 3.0,
    ) -> None:
        examples = train.examples
        self._columns = columns
        self._effort = effort
        self._width = examples.width
        self._select_batch = batch
        self._preprocessor = Preprocessor.fit(train, settings.get("min_count", 2), max_standard_score)
        self._scale = TargetScale(np.zeros(examples.width), 1.0) if loss else TargetScale.fit(train)
        stops_on_metric = False
        if loss is None:
            named_loss = Loss.following(examples, settings.get("loss"))
            self._label_smoothing = settings.get("label_smoothing", 0.0)
            loss = partial(self._make_batch_loss, named_loss)
            stops_on_metric = examples.problem == "binary" and examples.metric.loss in ("rank", "auc")
            if named_loss.name == "rank" and examples.query is not None:
                stops_on_metric = True
                groups = examples.query[train.rows]
        inputs = self._build_inputs(train)
        with use_seed(effort):
            self.module = build(self._preprocessor).to(get_device())
            if hasattr(self.module, "initialize_parameters"):
                sample = torch.randperm(len(train.y))[:INITIALIZATION_ROW_COUNT].to(get_device())
                with torch.no_grad():
                    self.module.initialize_parameters(*batch(inputs, sample))

        plan = Plan.from_settings(settings)
        # The first and last rows, so that no axis of the traced sample has length 1.
        self._sample = batch(inputs, to_tensor(np.array([0, len(train.y) - 1])))
        target_loss = loss(train)

        def compute_batch_loss(indices: Tensor) -> Tensor:
            outputs = self.module(*batch(inputs, indices))
            value = target_loss(outputs, indices)
            return value + auxiliary_loss(outputs, indices) if auxiliary_loss else value

        validate = None if valid is None else self._make_validator(valid, None if stops_on_metric else loss)
        has_parameter_groups = hasattr(self.module, "parameter_groups")
        self.rounds = train_module(
            self.module,
            compute_batch_loss,
            len(train.y),
            plan,
            effort,
            validate=validate,
            groups=groups,
            parameters=self.module.parameter_groups(plan) if has_parameter_groups else None,
            after_step=getattr(self.module, "set_progress", None),
        ).rounds

    @override
    def predict(self, data: Data) -> Array:
        with use_seed(self._effort), torch.no_grad():
            outputs = self._compute_outputs(self._build_inputs(data)).cpu().numpy()
        return np.hstack(
            [self._scale.inverse_transform(outputs[:, : self._width]), outputs[:, self._width :]]
        )

    @override
    def export(self) -> NetworkScorer:
        names = ["$numbers", "$codes", *self._columns]
        module = export_module(self.module, dict(zip(names, self._sample, strict=True)))
        factor_count = self.module(*self._sample).shape[1] - self._width
        scale = TargetScale(
            np.append(self._scale.centre, np.zeros(factor_count)),
            np.append(np.full(self._width, self._scale.spread), np.ones(factor_count)),
        )
        return NetworkScorer(module, self._preprocessor, scale)

    def _make_validator(
        self, valid: Data, make_loss: Callable[[Data], BatchLoss] | None
    ) -> Callable[[], float]:
        """Return a function that computes the validation loss, or without `make_loss` the metric's error."""
        inputs = self._build_inputs(valid)
        if make_loss is None:
            compute_metric = valid.examples.judge(valid.rows)
            return lambda: valid.examples.metric.compute_error(
                compute_metric(self._compute_outputs(inputs)[:, :1].double().sigmoid().cpu().numpy())
            )
        compute_loss = make_loss(valid)
        indices = to_tensor(np.arange(len(valid.y)))
        return lambda: float(compute_loss(self._compute_outputs(inputs), indices))

    def _make_batch_loss(self, loss: Loss, data: Data) -> BatchLoss:
        is_regression = data.examples.problem == "regression"
        targets, offsets = map(to_tensor, self._scale.split_targets(data.y, is_regression))
        weight = None if data.weight is None else to_tensor(normalize_weights(data))
        query = None if data.examples.query is None else to_tensor(data.examples.query[data.rows])

        def compute_loss(outputs: Tensor, indices: Tensor) -> Tensor:
            return loss(
                outputs[..., : self._width] + offsets,
                targets[indices],
                None if weight is None else weight[indices],
                None if query is None else query[indices],
                self._label_smoothing if self.module.training else 0.0,
            )

        return compute_loss

    def _build_inputs(self, data: Data) -> list[Tensor]:
        feed = data.examples.feed(data.rows) if self._columns else {}
        arrays = [self._preprocessor.transform_numbers(data.x), self._preprocessor.transform_codes(data.x)]
        return [to_tensor(values) for values in (*arrays, *(feed[name] for name in self._columns))]

    def _compute_outputs(self, inputs: Sequence[Tensor]) -> Tensor:
        batches = to_tensor(np.arange(len(inputs[0]))).split(PREDICTION_BATCH_SIZE)
        return torch.cat([self.module(*self._select_batch(inputs, indices)) for indices in batches])
