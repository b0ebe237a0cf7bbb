"""Builds the run's features, and checks its data and settings.

The `FeaturePipeline` starts from the operators of stage 0. Each later operator extends the newest feature
set, as a job or in this process, which gives a new `FeatureStage`.
"""
