"""Notices weights that are no longer finite, and keeps them out of the program's checkpoints.

`guard.py` hooks in, and judges each save. `watch.py` tells a suspicion from a divergence. `finite_weights.py` follows
one optimizer's parameters from step to step, with the readings of `finite_values.py`. `kept_checkpoints.py` knows which
files must not be lost.
"""
