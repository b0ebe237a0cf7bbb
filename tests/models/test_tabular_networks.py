"""RealMLP, TabM and the SOAP optimizer."""

import numpy as np
import pytest
import torch

from podium.effort import Effort
from podium_deep.losses import Loss
from podium_deep.optimizers import create_optimizer
from podium_deep.realmlp import RealMLP, build_published_settings
from podium_deep.realmlp_module import RealMLPModule
from podium_deep.tabm_module import BatchEnsembleLayer, PiecewiseLinearEmbedding
from podium_deep.training import Plan, to_tensor
from podium_models.losses import compute_probabilities
from podium_models.neural.optimizers import Adam, Soap
from podium_models.neural.schedule import StepSchedule
from podium_models.preprocessing.scaling import Preprocessor

pytestmark = pytest.mark.slow


def make_correlated_least_squares(rng):
    """Return the gradient function of an ill-conditioned loss on weights, [12, 5], and its minimum."""
    inputs = rng.normal(size=(64, 12)) * np.logspace(0, -2, 12) @ np.linalg.qr(rng.normal(size=(12, 12)))[0]
    solution = rng.normal(size=(12, 5))
    return lambda weights: (inputs.T @ inputs @ (weights - solution)).astype(np.float32), solution


def test_soap_converges_on_correlated_inputs_where_adam_stalls(rng):
    compute_gradient, solution = make_correlated_least_squares(rng)
    errors = {}
    for optimizer_type in (Adam, Soap):
        optimizer = optimizer_type(np.zeros(solution.shape, np.float32))
        for rate in np.linspace(0.2, 0, 150).tolist():
            optimizer.step(compute_gradient(optimizer.values), rate)
        errors[optimizer_type] = np.abs(optimizer.values - solution).mean()
    weights = torch.zeros(solution.shape)
    optimizer = create_optimizer(
        "soap", params=[weights], rate=0.2, decay=0, betas=(0.9, 0.99), decoupled=True
    )
    for factor in np.linspace(1, 0, 150).tolist():
        weights.grad = torch.from_numpy(compute_gradient(weights.numpy()))
        optimizer.step(factor, 1)
    assert max(errors[Soap], np.abs(weights.numpy() - solution).mean()) < 0.2 * errors[Adam]


def test_coslog4_matches_published_schedules():
    steps = StepSchedule(100, Effort())
    for steps.progress in np.linspace(0, 1, 23):
        rate = (1 - np.cos(2 * np.pi * np.log2(1 + 15 * steps.progress))) / 2
        decay = (1 + np.cos(np.pi * (max(1, 2 * steps.progress) - 1))) / 2
        assert Plan(schedule="coslog4").compute_factors(steps) == pytest.approx((rate, decay))


@pytest.mark.parametrize("problem", ["regression", "binary"])
def test_published_realmlp_learns_and_exports(harness, rng, problem):
    x = np.column_stack([rng.normal(size=400), rng.integers(3, size=400), rng.integers(12, size=400)])
    signal = x[:, 0] + x[:, 1] + x[:, 2] % 2 - 1.5
    y = signal if problem == "regression" else (signal > 0).astype(int)
    train, valid = harness.split_data(x, y, problem, levels=[5, 14])
    settings = build_published_settings(train.examples) | {"width": 32, "epochs": 16, "batch_size": 64}
    trained = harness.fit("realmlp", train, valid, **settings)
    assert np.corrcoef(trained.predict(valid)[:, 0], signal[valid.rows])[0, 1] > 0.9
    assert trained.module.dropout == 0
    harness.check_export(trained, valid)


def test_ntk_initialization_gives_each_unit_unit_variance_and_a_zero_within_the_data(harness, rng):
    train, _ = harness.split_data(rng.normal(size=(200, 3)), rng.normal(size=200))
    preprocessor = Preprocessor.fit(train)
    module = RealMLPModule(preprocessor, train, RealMLP.defaults | {"ntk": True, "width": 16}).eval()
    inputs = [
        torch.from_numpy(preprocessor.transform_numbers(train.x)),
        torch.zeros(150, 0, dtype=torch.int64),
    ]
    outputs = []
    with torch.no_grad():
        module.initialize_parameters(*inputs)
        module.hidden[-1].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
        module(*inputs)
    np.testing.assert_allclose(outputs[0].std(0, correction=0), 1, atol=1e-3)
    assert ((outputs[0].amin(0) < 0) & (outputs[0].amax(0) > 0)).all()


def test_clip_output_keeps_predictions_within_the_training_targets(harness):
    x = np.linspace(0, 1, 200)[:, None]
    train, valid = harness.split_data(x, 50 + 10 * x[:, 0])
    maxima = [
        harness.fit(
            "realmlp", train, None, depth=0, epochs=8, batch_size=32, frequency=0.01, clip_output=clip
        )
        .predict(valid)
        .max()
        for clip in (True, False)
    ]
    assert maxima[0] == pytest.approx(train.y.max())
    assert maxima[1] > train.y.max() + 0.5


def test_piecewise_linear_embedding_interpolates_between_quantiles(rng):
    values = rng.lognormal(size=101).astype(np.float32)
    layer = PiecewiseLinearEmbedding(1, 4, 1).requires_grad_(False)
    layer.initialize_parameters(torch.from_numpy(values[:, None]))
    layer.weight.zero_()
    layer.bias.zero_()
    layer.bin_weight.copy_(torch.tensor([1.0, -2.0, 3.0, 0.0]))
    expected = np.interp(values, np.quantile(values, np.linspace(0, 1, 5)), [-1, 0, -2, 1, 1])
    np.testing.assert_allclose(layer(torch.from_numpy(values[:, None]))[:, 0], expected, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
def test_batch_ensemble_layer_matches_separate_members(training):
    layer = BatchEnsembleLayer(torch.randn(3, 1, 5), 4).requires_grad_(False).train(training)
    layer.output_scale.normal_()
    x = torch.randn(7, 5)
    expected = [
        x @ layer.input_scale[member, 0].diag() @ layer.weight @ layer.output_scale[member, 0].diag() + bias
        for member, bias in enumerate(layer.bias)
    ]
    np.testing.assert_allclose(layer(x), torch.stack(expected), atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 3])
def test_tabm_predicts_the_mean_probability_of_its_members(harness, rng, class_count):
    x = rng.normal(size=(200, 2))
    y = np.digitize(x[:, 0], [0.5, 1.0][: class_count - 1])
    train, valid = harness.split_data(x, y, "binary" if class_count == 2 else "multiclass")
    trained = harness.fit("tabm", train, None, width=16, epochs=4, batch_size=32, masking=0.0)
    actual = compute_probabilities(trained.predict(valid))
    numbers = to_tensor(Preprocessor.fit(train).transform_numbers(valid.x))
    logits = trained.module.train()(numbers, numbers[:, :0].long()) + trained.module.prior
    members = [compute_probabilities(member) for member in logits.detach().cpu().numpy()]
    np.testing.assert_allclose(actual, np.mean(members, axis=0), atol=1e-5)


@pytest.mark.parametrize("name", ["l2", "logloss", "auc", "rank"])
def test_ensemble_loss_is_the_mean_loss_of_its_members(name):
    scores = torch.randn(3, 6, 1)
    arguments = (torch.tensor([0.0, 1, 0, 1, 1, 0]), torch.rand(6), torch.tensor([0, 0, 0, 1, 1, 1]))
    expected = np.mean([Loss(name)(member, *arguments) for member in scores])
    assert Loss(name)(scores, *arguments).item() == pytest.approx(expected, rel=1e-5)


def test_binary_label_smoothing_equals_two_class_label_smoothing():
    scores = torch.tensor([[2.0], [-0.5]])
    y = torch.tensor([1.0, 0.0])
    expected = Loss("logloss")(torch.cat([0 * scores, scores], 1), y, label_smoothing=0.2)
    assert Loss("logloss")(scores, y, label_smoothing=0.2).item() == pytest.approx(expected.item())
    assert expected != Loss("logloss")(scores, y)
