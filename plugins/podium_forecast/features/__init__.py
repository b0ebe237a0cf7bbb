"""Computes features from the history before each forecast origin.

`step` builds a `HistoryWindow` for a request, `lags` and `retail` compute each feature family from it, and
`columns` assembles the model inputs. Training shares this code. `reconciled_step` extends `step` to totals.
"""
