"""The `clusterrun` command. It loads no library until it has set the user's packages aside."""

import os
import sys

from clusterrun.interpreter import leave_out_the_users_packages


def main() -> None:
    leave_out_the_users_packages()
    from clusterrun.cli.app import app
    from clusterrun.errors import BadInput

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="clusterrun")
    except BadInput as error:
        _refuse(str(error))
    except OSError as error:  # such as a run directory that is deleted under `wait`
        _refuse(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except UnicodeEncodeError as error:
        _refuse(f"{error.object!a} can't be written in {error.encoding}.\nUse a UTF-8 locale, such as LC_ALL=C.UTF-8.")
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # as in `clusterrun status | true`, where Python's own flush would complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _refuse(text: str) -> None:
    print(f"clusterrun: {text}", file=sys.stderr)
    sys.exit(2)


def __getattr__(name: str) -> object:
    """`app` can be imported from here too."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from clusterrun.cli.app import app

    return app
