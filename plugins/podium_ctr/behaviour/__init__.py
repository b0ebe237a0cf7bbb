"""Features that compare a candidate item with the user's earlier clicks.

`schema` finds the history and item tables, which `clicks` and `items` index. `fitting` learns the item
similarities and the token vocabulary, `step` computes the `columns` for any rows, and `operator` proposes
them as features.
"""
