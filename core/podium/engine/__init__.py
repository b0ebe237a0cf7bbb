"""The engine that runs every kind of task. Plugins do not import it.

Each layer imports only those below it, which import-linter checks:

1. `run`, `replay`, `blend_runs`, `select_features`: the commands.
2. `artifacts`, `export`: the run directory's files, and the bundle.
3. `search`: which job runs next. The sampler, pruner, time budget and cost model are replaceable.
4. `ensemble`, `training`, `features`, `execution`: blend fitting, fold jobs, operator jobs and workers.
5. `context`: the data that all jobs share.
"""
