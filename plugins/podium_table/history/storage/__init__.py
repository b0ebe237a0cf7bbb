"""Reads, joins and stores side tables.

`loading` reads the tables that `join_graph` finds into typed `tables`, with event times set by `dating` and
`clocks`. A `database` joins them by `key_hashing`. Tables that exceed memory get a `disk_index`.
`refresh` checks new rows and rewrites a table with them, and `recent_rows` holds them in `buffers` instead.
"""
