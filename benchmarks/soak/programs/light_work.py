"""Keeps a tenth of a core busy: enough to be seen, and little enough for hundreds of runs. light_work.py SECONDS"""

import sys
import time


def work_for(seconds: float) -> None:
    began, used_before = time.monotonic(), time.process_time()
    while (passed := time.monotonic() - began) < seconds:
        if time.process_time() - used_before > passed / 10:
            time.sleep(0.05)


if __name__ == "__main__":
    work_for(float(sys.argv[1]))
