"""Decides which job runs next, and which trials are exported.

The `Planner` takes trials from the `TrialQueue`, and reports their results to the `Leaderboard`, which alone
changes trial state. Four policies are protocols, each in a module with its default implementation:

- `podium.samplers.Sampler` proposes a model's next settings;
- `pruner.Pruner` stops a trial after its first folds;
- `time_budget.TimeBudget` divides the time, and holds the only clock that the search reads;
- `cost_model.CostModel` estimates export time and latency.

To replace one, implement its protocol in its module, and pass it to the `Planner` in `podium.engine.run`.
"""
