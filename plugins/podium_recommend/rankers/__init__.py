"""Models that score candidates.

`listwise` is a small network, `boosted` and `item_pairs` use LightGBM, `din` attends to the user's history,
and `baselines` rank by one source's score.
"""
