"""The default sampler, on a synthetic loss."""

from podium.engine.search.sampler import TPESampler
from podium.models import Knob, Model


class TunedModel(Model):
    defaults = {"rate": 0.1, "a": 0, "b": 0, "c": 0, "d": 0}
    knobs = [Knob("rate", [0.01, 0.02, 0.05, 0.1]), *(Knob(name, range(10)) for name in "abcd")]
    scale_factors = {"rate": 0.4}

    def fit(self, train, valid, settings, effort):
        raise AssertionError("A sampler trains nothing.")


def compute_loss(settings):
    values = TunedModel.defaults | settings
    return values["rate"] + sum((values[name] - 7) ** 2 for name in "cd")


def run_sampler(model, trial_count, fixed=None):
    fixed = fixed or {}
    tried = [dict(fixed)]
    while len(tried) < trial_count:
        settings = TPESampler().sample_settings(model, tried, list(map(compute_loss, tried)), fixed)
        if settings is None:
            break
        tried.append(settings)
    return tried


def test_important_knobs_change_alone_and_then_tpe_approaches_the_optimum(capfd):
    tried = run_sampler(TunedModel(), 30)
    assert tried[1:5] == [{"rate": 0.05}, *({"rate": 0.05, name: 1} for name in "abc")]
    assert min(settings.get("rate", 0.1) for settings in tried[:8]) == 0.05
    # Uniform sampling has a mean loss of 29.
    assert sum(map(compute_loss, tried[-10:])) / 10 < 10
    assert run_sampler(TunedModel(), 8) == tried[:8]
    assert capfd.readouterr() == ("", "")


def test_fixed_settings_are_kept_and_a_search_without_seeds_ends():
    fixed = {"rate": 0.1, "a": 3, "b": 3, "c": 3, "seed": 5}
    tried = run_sampler(TunedModel(), 30, fixed)
    assert all(settings.items() >= fixed.items() for settings in tried)
    assert sorted(settings.get("d", 0) for settings in tried) == list(range(10))
