"""Loads, checks and stores the series.

`loading` converts a task's tables to a `SeriesStore`. Its `ForecastConfig` maps times to integer steps
(`clock`, `time_grid`) and values to the model's scale (`box_cox`), and its `Panel`s index values by step.
`known_tables` indexes the side tables that are known in advance, and `totals` adds the sums of a hierarchy.
"""
