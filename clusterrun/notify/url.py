"""Sends one notice to the Apprise URL on standard input. A program, to keep Apprise out of the supervisor."""

from __future__ import annotations

import json
import logging
import os
import re
import sys

from clusterrun.errors import BadInput
from clusterrun.optional_dependencies import install_command

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_TYPES = {"completed": "SUCCESS", "failed": "FAILURE"}


def check_url(number: int, url: str) -> None:
    """At submission, since nobody is there to see it fail later."""
    if command := install_command("notify"):
        raise BadInput(f"A URL in notify needs the `notify` extra. Install what it lacks with:\n  {command}")
    import apprise

    logging.getLogger("apprise").disabled = True  # it quotes the URL
    # A variable may be set only by `setup`.
    if not _VARIABLE.search(url) and not apprise.Apprise().add(url):
        raise BadInput(
            f"Notifier {number} has a URL that Apprise can't use (not shown, as it may be secret).\n"
            "Try it with `apprise -vv -b test URL`."
        )


def _send(url: str) -> bool:
    import apprise

    service = apprise.Apprise()
    service.add(_VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), url))
    return bool(
        service.notify(
            title=os.environ["CLUSTERRUN_TITLE"],
            body=os.environ["CLUSTERRUN_MESSAGE"],
            body_format=apprise.NotifyFormat.TEXT,
            notify_type=getattr(apprise.NotifyType, _TYPES.get(os.environ["CLUSTERRUN_STATE"], "WARNING")),
        )
    )


if __name__ == "__main__":
    sys.exit(not _send(json.load(sys.stdin)))
