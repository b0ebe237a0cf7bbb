"""Factorisation machines (FM) and field-aware ones (FFM).

`vocabulary` maps hashed keys to weight rows, `training` runs the `kernels` over blocks of rows, and
`parameters` predicts and exports. `models` trains from memory for the engine; `out_of_core` from disk.
"""
