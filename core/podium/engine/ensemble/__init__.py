"""Fits a blend of out-of-fold predictions. It depends on no trial, so it also blends whole runs.

`objective` defines the loss, `weights` minimizes it, `methods` turns weights into formulas, and `fitting`
selects a method and fits it. A new blend method is a function in `methods.METHODS`.
"""
