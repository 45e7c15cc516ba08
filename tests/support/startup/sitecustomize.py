"""Makes the tests' programs start and end sooner. Most of the suite's CPU time goes on their imports.

conftest.py puts this folder on PYTHONPATH. clusterrun's own processes ignore that, and the probe's tests replace it.
"""

import atexit
import gc
import os
import sys

# Collections take a quarter of torch's import, and most of the interpreter's exit.
gc.set_threshold(1_000_000)
atexit.register(gc.freeze)

# torch imports these if they are installed. Without a GPU they have no use, and its CPU builds come without them.
if not os.access("/dev/nvidiactl", os.F_OK) and not os.access("/dev/kfd", os.F_OK):
    sys.modules.update(cuda=None, triton=None)
