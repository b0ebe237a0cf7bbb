"""Trains one fold of one trial, in a worker.

`encoding` fits the features on the fold, `transforms` applies the settings that all models share, `fold_job`
fits the model, and `parity` checks and times its export. The result is a `FoldResult`.
"""
