"""Serves a snapshot to a Python process, and notes which configuration files the process writes.

The process runs in the real workdir, and `__file__` names the real file. Only where it reads a file that the snapshot
holds does it get the copy. `index.py` knows which files those are, `files.py` puts that between the program and the
functions that open files, and `modules.py` does so for imports and the main script.
"""
