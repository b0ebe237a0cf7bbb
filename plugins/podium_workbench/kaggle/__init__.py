"""Kaggle downloads.

`download` finds a directory's tables. `task_inference` proposes a task for them, with the keys from
`table_inference`, `forecast_inference` or `recommend_inference`, and the joins from `side_tables`.
`task_file` writes the proposal as a task.toml, and `sample_submission` shapes predictions like the sample.
"""
