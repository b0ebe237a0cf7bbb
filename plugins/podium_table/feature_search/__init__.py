"""The "search" operator: greedy forward selection of generated features.

In each round, `generators` propose batches of candidates, `screening` scores each batch with small LightGBM
models, and `operator` accepts the candidates that lower the validation loss significantly.
"""
