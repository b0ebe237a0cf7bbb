"""Global models, which predict a target's scaled difference from its baseline forecast.

`forecasters` and `context_forecasters` declare the registered models, and import a training library only to
fit one. The other modules hold the implementations and the losses.
"""
