"""What `cluster usage` and `cluster top` share: opening `usage_dir`, and the words for what is in it."""

import contextlib
import gc
import sys
from collections.abc import Iterator
from pathlib import Path

from clusterrun.cli import formatting
from clusterrun.errors import BadInput
from clusterrun.records.idling import Reason
from clusterrun.spec.cluster import Cluster

WIDEST_CELL = 40  # for text from users' files, so that one long name doesn't widen every row

_WORDS = {
    Reason.STARTUP: "start-up",
    Reason.UNUSED_GPUS: "unused GPUs",
    Reason.NONE: "-",
}


@contextlib.contextmanager
def opened(cluster: Cluster) -> Iterator[Path]:
    """The site's folder. An OSError within the block is explained as a fault of it."""
    if not cluster.usage_dir:
        raise BadInput(
            "No cluster file sets usage_dir, so runs leave no summaries.\n"
            "Create a shared folder with `install -d -m 1777 FOLDER`, and add `usage_dir: FOLDER` to the cluster file."
        )
    gc.disable()  # it would look through the records again and again as they are read, and find nothing
    try:
        yield Path(cluster.usage_dir)
    except OSError as error:
        raise BadInput(
            f"usage_dir is {cluster.usage_dir}: {error.strerror}.\nRun `clusterrun cluster check`."
        ) from None
    finally:
        gc.enable()


def reason_in_words(reason: Reason) -> str:
    return _WORDS.get(reason, reason.replace("_", " "))


def percent(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.0f}%"


def mention_skipped(files: int) -> None:
    if files:
        why = "not a run's report, or writable by others than its owner"
        print(f"Skipped {formatting.count(files, 'file')}: {why}.", file=sys.stderr)
