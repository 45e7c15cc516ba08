"""`python -m clusterrun.watchdog RUN_DIR`: the last line of every job's script.

The script's process becomes the restarter, which runs this command again as its child. That child is the supervisor.
"""

from __future__ import annotations

import sys
from pathlib import Path

from clusterrun.runs.layout import RunDir
from clusterrun.watchdog import restarter
from clusterrun.worker import tree

if __name__ == "__main__":
    run = RunDir(Path(sys.argv[1]))
    if not restarter.started_this_process():
        tree.adopt_orphans()  # so that a new supervisor finds what the last one started
        restarter.replace_this_process(run.attempts)

    tree.die_with_parent()
    from clusterrun.watchdog.process import main  # slow to import, and the restarter needs none of it

    sys.exit(main(run))
