"""The inputs of a recommend task.

`loading` parses the clicks by their `schema` into a `click_log`, and reads `item_content` from side tables.
`behaviours` reads other logs, such as page views. `holdout` selects the clicks that become training queries,
and `windows` gives the period of a query that has several true items.
"""
