"""Neural networks in NumPy.

`training` updates `layers` with `optimizers`, on the batches and learning rates of `schedule`. `mlp` is the
model built from them.
"""
