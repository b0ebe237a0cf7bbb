"""Turns the graph into feature columns for tabular models.

`fitting` computes the label-free `graph_statistics` once for each run, and `label_propagation` is fitted
inside each fold. `operators` proposes the columns of both to the engine.
"""
