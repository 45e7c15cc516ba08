"""A job's code and configuration: which files they are, and the copy that `snapshot: true` keeps of them.

`selection.py` chooses the files at `submit`, with `search.py`. `store.py` puts them in the run directory. The program
still runs in its real workdir, so that every path it writes to means what it always did. Only its reads of those files
are turned to the copy: in Python by `probe/code/`, and in bash by `bash_scripts.py`.
"""
