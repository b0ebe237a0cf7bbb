"""Analyses of the stored history that features depend on.

`seasonality`, `anomalies`, `donors`, `demand` and `table_selection` run once, before training, and their
results are stored in the bundle. `flat_runs` is applied to each history window.
"""
