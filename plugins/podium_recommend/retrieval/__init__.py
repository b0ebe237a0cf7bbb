"""Candidate retrieval, shared by training and serving.

The `step` walks the graphs of the `index` from each query's history, merges the sources' lists by
`rank_fusion`, and computes the `features` of each candidate. These include its `purchases` by the same
user, and its `links` from the items in the history. Its `config` is stored as JSON.
"""
