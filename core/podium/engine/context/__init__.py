"""The data that all jobs share: the split, the feature stages, the job store and each job's limits.

The main process writes the split and the stages to the `JobStore`. A worker reads them through its
`RunContext`, and writes the result of its `Job` back.
"""
