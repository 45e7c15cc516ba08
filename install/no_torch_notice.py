"""Tells a job that its `python` is the one of the light install, which has no torch.

That happens where the job activates no environment of its own. light.py copies this file into the install, and has
Python import it at every start. So it imports nothing more until it has something to say.
"""

import os
import sys

_NOTICE = f"{sys.executable} is clusterrun's own Python, without torch. Activate your own environment for the job"


def _is_a_jobs_python() -> bool:
    """clusterrun starts its own processes with -E or -I."""
    return "CLUSTERRUN_RUN_DIR" in os.environ and not sys.flags.ignore_environment


def _lacks_torch() -> bool:
    from importlib.machinery import PathFinder

    return PathFinder.find_spec("torch") is None


def _add_to_import_errors() -> None:
    """`status` and `explain` quote the error that ended the program, so the notice goes there too."""
    print_error = sys.excepthook

    def add_and_print(kind, error, traceback):  # type: ignore[no-untyped-def]
        if isinstance(error, ModuleNotFoundError):
            error.msg = f"{error.msg}. {_NOTICE}"
        print_error(kind, error, traceback)

    sys.excepthook = add_and_print


if _is_a_jobs_python() and _lacks_torch():
    print(f"clusterrun: {_NOTICE}.", file=sys.stderr)
    _add_to_import_errors()
