"""Fits the final blend: once without the audit rows for the reported score, and once on all rows."""

from dataclasses import dataclass, replace

import numpy as np

from podium.arrays import Array, Rows
from podium.engine.context.split import Split
from podium.engine.context.subsampling import sample_units
from podium.engine.ensemble.decision_rules import DecisionRule, fit_decision_rule
from podium.engine.ensemble.methods import Blend, BlendData, choose_method, fit_method
from podium.engine.ensemble.objective import normalize_weights
from podium.errors import InputError
from podium.examples import Examples
from podium.expressions import Expr
from podium.formulas import logit, sigmoid
from podium.registry import Registry

MAX_BLEND_UNITS = 30_000


@dataclass(frozen=True)
class FittedBlend:
    """A blend, with its decision rule and out-of-fold predictions.

    Attributes:
        blend: The formulas.
        examples: The examples, after the domain's own tuning.
        decision_rule: Converts probabilities to labels, if the submission holds labels.
        predictions: [examples, width], out of fold, with NaN for examples that no fold validates.
        tuning_fit: The blend that was fitted without the audit rows, which gives the reported score.
            None on that fit itself.
    """

    blend: Blend
    examples: Examples
    decision_rule: DecisionRule | None
    predictions: Array
    tuning_fit: FittedBlend | None

    @property
    def tuning_predictions(self) -> Array:
        """[examples, width], out of fold, from weights that were fitted without the audit rows."""
        return (self.tuning_fit or self).predictions

    def compute_score(self, rows: Array) -> float:
        """Return the task's metric on the example indexes `rows`."""
        predictions = self.predictions[rows]
        rule = self.decision_rule
        return self.examples.judge(rows)(rule.adjust_probabilities(predictions) if rule else predictions)

    def predict_labels(self, probabilities: Array) -> Array:
        """Return the class label [N] for each row of `probabilities` [N, width]."""
        assert self.decision_rule is not None
        return self.decision_rule.predict_labels(probabilities, self.examples.classes)


def fit_blend(
    examples: Examples,
    split: Split,
    predictions: Rows,
    registry: Registry | None = None,
    tuning_members: Rows | None = None,
) -> FittedBlend:
    """Fit a blend to all validated rows, and another without the audit rows for the reported score.

    Args:
        examples: Supplies the target, the metric and the task's `blend`.
        split: The folds that gave `predictions`.
        predictions: Each member's out-of-fold predictions [examples, width + hidden factors], by name.
        registry: Supplies plugins' blend methods. None uses the installed plugins.
        tuning_members: Like `predictions`, the members that were selected without the audit rows. Each blend
            then chooses its method on its own rows. By default, both have the same members and method.
    """
    tuning_rows = split.exclude_audit_rows(split.validated)

    def fit_on_rows(members: Rows, rows: Array, method: str | None = None) -> FittedBlend:
        data = BlendData(
            examples, members, sample_units(examples, rows, MAX_BLEND_UNITS), split.folds[-1].valid
        )
        blend = _calibrate_quantile(fit_method(method or choose_method(data), data, registry), data)
        blended = np.full((len(examples), examples.width), np.nan)
        blended[split.validated] = blend.predict(data.select_columns(split.validated))
        tuned = _apply_postprocessor(examples.tuned(rows, blended[rows]), rows, blended[rows])
        return FittedBlend(blend, tuned, fit_decision_rule(tuned, rows, blended[rows]), blended, None)

    tuning_fit = fit_on_rows(tuning_members or predictions, tuning_rows)
    final = fit_on_rows(predictions, split.validated, None if tuning_members else tuning_fit.blend.method)
    return replace(final, blend=_apply_test_prior(final.blend, examples), tuning_fit=tuning_fit)


def _calibrate_quantile(blend: Blend, data: BlendData) -> Blend:
    """Shift a blend so that the metric's quantile level is the fraction of targets below it."""
    examples = data.examples
    if examples.metric.loss != "quantile" or examples.problem != "regression":
        return blend
    residuals = examples.target[data.rows] - blend.predict(data.select_columns(data.rows))[:, 0]
    weights = normalize_weights(examples, data.rows)
    offset = np.quantile(residuals, examples.metric.quantile_level, weights=weights, method="inverted_cdf")
    return replace(blend, scores=[blend.scores[0] + float(offset)])


def _apply_postprocessor(examples: Examples, rows: Array, predictions: Array) -> Examples:
    postprocess = examples.metric.postprocess
    if not callable(postprocess):
        return examples
    restore = postprocess(examples.restore, examples.truth[rows], examples.restored(rows, predictions[:, 0]))
    if not isinstance(restore, Expr):
        raise InputError(
            f"postprocess of metric {examples.metric.name!r} returned a {type(restore).__name__}, expected "
            "a formula of its first argument. Build it with podium.expressions."
        )
    return replace(examples, restore=restore)


def _apply_test_prior(blend: Blend, examples: Examples) -> Blend:
    if (test_prior := examples.task.test_prior) is None:
        return blend
    train_prior = np.average(examples.target, weights=examples.weight)
    shift = np.log(test_prior / (1 - test_prior)) - np.log(train_prior / (1 - train_prior))
    return replace(blend, scores=[sigmoid(logit(blend.scores[0]) + float(shift))])
