"""Runs jobs in worker processes or on a Dask cluster.

The scheduler takes jobs from a `JobSource`, starts each when the `ResourcePool` has memory for it, and passes
its result or error to the job's callback. Results travel through the job store.
"""
