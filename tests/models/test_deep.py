"""The training loop, losses and export that every PyTorch network shares."""

import math
from itertools import permutations

import numpy as np
import pytest
import torch
from torch import nn

from podium.effort import Effort
from podium_deep.layers import LearnedMissing
from podium_deep.losses import lambdarank, logloss, mixed_auc
from podium_deep.network import Network
from podium_deep.training import Plan, to_tensor, train_module, use_seed

pytestmark = pytest.mark.slow


def build_linear_module():
    with use_seed(Effort()):
        return nn.Linear(1, 1)


def test_train_module_matches_adamw():
    module = build_linear_module()
    reference = build_linear_module()
    plan = Plan(epochs=20, batch_size=None, rate=0.1, decay=0.2, schedule="constant")
    train_module(module, lambda _: (module.weight - 3).square().sum(), 1, plan, Effort())
    weight = reference.weight.item()
    mean = 0.0
    square = 0.0
    for step in range(1, 21):
        gradient = 2 * (weight - 3)
        mean = 0.9 * mean + 0.1 * gradient
        square = 0.99 * square + 0.01 * gradient**2
        weight = 0.98 * weight - 0.1 * mean / (1 - 0.9**step) / math.sqrt(square / (1 - 0.99**step))
    assert module.weight.item() == pytest.approx(weight, rel=1e-4)


def test_early_stopping_restores_best_weights():
    module = build_linear_module()
    errors = iter([3, 1, 2, 2, 2, 0])
    weights = []

    def validate():
        weights.append(module.weight.item())
        return next(errors)

    result = train_module(
        module, lambda _: module.weight.sum(), 8, Plan(patience=3), Effort(), validate=validate
    )
    assert (result.rounds, result.error, len(weights)) == (2, 1, 5)
    assert module.weight.item() == weights[1] != weights[-1]
    assert not module.training


def test_refit_runs_planned_rounds_and_restores_torch_state():
    module = build_linear_module()
    progress = []
    state = torch.random.get_rng_state()
    plan = Plan(batch_size=10, rounds=3)
    effort = Effort(threads=3)
    threads = torch.get_num_threads()
    train_module(module, lambda _: module(torch.rand(1)).sum(), 40, plan, effort, after_step=progress.append)
    np.testing.assert_allclose(progress, np.arange(1, 13) / 12)
    assert torch.equal(torch.random.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_lambdarank_matches_pairwise_reference(rng):
    query = np.repeat([5, 2, 9], [4, 1, 6])
    scores = rng.normal(size=11)
    y = rng.integers(3, size=11) * 1.0
    discount = [1 / math.log2(2 + (scores[query == q] > s).sum()) for q, s in zip(query, scores, strict=True)]
    terms = [
        abs(discount[a] - discount[b]) * (y[a] - y[b]) * math.log1p(math.exp(scores[b] - scores[a]))
        for a, b in permutations(range(11), 2)
        if query[a] == query[b] and y[a] > y[b]
    ]
    actual = lambdarank(to_tensor(scores[:, None]), to_tensor(y), to_tensor(query))
    assert actual.item() == pytest.approx(np.mean(terms), rel=1e-5)


def test_mixed_auc_averages_logloss_and_pairwise_loss():
    scores = torch.tensor([[2.0], [0.5], [1.0]])
    y = torch.tensor([1.0, 0.0, 0.0])
    pairs = np.log1p(np.exp([-1.5, -1.0])).mean()
    assert mixed_auc(scores, y).item() == pytest.approx((logloss(scores, y).item() + pairs) / 2)


def test_learned_missing_masks_only_in_training_mode():
    layer = LearnedMissing(2, masking=0.5)
    numbers = torch.tensor([[5.0, math.nan]]).repeat(400, 1)
    with use_seed(Effort()):
        assert 0.4 < (layer(numbers)[:, 0] == 0).float().mean() < 0.6
    assert (layer.eval()(numbers) == torch.tensor([5.0, 0.0])).all()


def test_network_reads_extra_columns_and_returns_hidden_factors(harness, rng):
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(1, 1)

        def forward(self, numbers, codes, history):
            pooled = history.mean(dim=1, keepdim=True)
            return torch.cat([self.head(pooled), pooled], dim=1)

    history = rng.normal(size=(400, 5))
    train, valid = harness.split_data(
        np.zeros((400, 1)), 100 + 9 * history.mean(axis=1), columns={"history": history}
    )
    settings = {"rate": 0.2, "batch_size": 50}
    network = Network(lambda _: Pooling(), train, valid, settings, Effort(), columns=["history"])
    expected = np.column_stack([valid.y, history[valid.rows].mean(axis=1)])
    np.testing.assert_allclose(network.predict(valid), expected, atol=0.05)
    np.testing.assert_allclose(harness.predict_with_onnx(network, valid), expected, atol=0.05)


def test_network_uses_custom_loss_and_batch_selector(harness, rng):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(1))

        def forward(self, numbers, codes, keys):
            batch_keys.append(keys.tolist())
            return keys[:, None] + self.bias

    def make_loss(data):
        y = to_tensor(data.y)
        return lambda outputs, indices: (outputs[:, 0] - y[indices]).square().mean()

    batch_keys = []
    keys = np.arange(80.0) // 4
    train, valid = harness.split_data(np.zeros((80, 1)), 2 * keys + 1, columns={"keys": keys})
    network = Network(
        lambda _: Lookup(),
        train,
        None,
        {"rate": 0.1, "batch_size": 10},
        Effort(),
        ["keys"],
        loss=make_loss,
        batch=lambda inputs, indices: [inputs[0][indices], inputs[1][indices], 2 * inputs[2][indices]],
        groups=keys[train.rows],
    )
    assert all(len(batch) == 4 * len(set(batch)) for batch in batch_keys)
    np.testing.assert_allclose(network.predict(valid)[:, 0], valid.y, atol=0.02)


def test_realmlp_trains_without_hidden_layers(harness, rng):
    x = rng.normal(size=(200, 1))
    train, valid = harness.split_data(x, x[:, 0])
    trained = harness.fit("realmlp", train, valid, depth=0, batch_size=32)
    assert np.std(trained.predict(valid)[:, 0] - valid.y) < 0.3
