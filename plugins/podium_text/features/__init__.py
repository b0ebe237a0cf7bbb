"""The features of the "text" operator.

`fitting` learns a `step.TextStep` from the training rows. The step computes features from `similarities`,
`alignment`, `topics`, `nearest_texts` and `pair_graph`, and prepares the arrays on which the learners in
`target_encoding` are fitted inside each fold.
"""
