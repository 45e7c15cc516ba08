"""The error that a user can correct."""


class BadInput(Exception):
    """A mistake that the user can correct. Commands print it without a traceback and exit with status 2."""


class Mistake(ValueError):
    """A bad value, found by code that doesn't know its file. `Document.explain` turns it into `BadInput`.

    `problem` goes on from "KEY is VALUE, ", and ends with the remedy.
    """

    def __init__(self, key: str | tuple[str, ...], problem: str) -> None:
        super().__init__(problem)
        self.key = tuple(key.split(".")) if isinstance(key, str) else key
