"""The files of a run directory, other than the bundle.

`summary`, `importance` and `plan` compute their contents, and `writers` stages them. `run_directory` commits
them together, replacing only files that `ownership` has recorded. `hashing` names the saved jobs.
"""
