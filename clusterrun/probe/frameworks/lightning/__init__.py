"""Lightning, under both its names: `lightning.pytorch` and `pytorch_lightning`. No module here imports either.

Its loops are wrapped rather than given a callback, since no hook of a callback comes where a step is wholly counted.
"""
