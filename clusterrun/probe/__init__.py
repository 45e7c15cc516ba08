"""What runs inside the user's program, to show the worker its progress.

It loads alone into the user's interpreter (Python 3.8 and later), so it has standard library and relative imports only.
`agent.py` starts it. `steps/`, `peers/`, `failures/`, `sampler.py` and `sigterm.py` measure, and write into the slot
(`slot.py`), which the worker reads. `restarts/` and `divergence/` look at its checkpoints, batches and weights, and
`code/` serves it a snapshot. `program.py` is what a program may call. Every thread is started by `side_threads.py`, and
reads other threads only through `stacks/snapshots.py`.
"""
