"""Computes aggregations of side tables, in training and in serving.

`specs` declares an aggregation. `event_index` sorts each group of events into arrays for the kernels. The
`step` looks up a batch of rows in those indexes, and saves them in the bundle.
"""
