"""Selects the side-table features to compute. Only training imports it.

`profiling` describes the tables, and `candidates` enumerates `formulas` over `windows` from that profile.
`initial` keeps the best by `ranking`, and `generator` offers the rest to the feature search. `proposals`
converts both to features.
"""
