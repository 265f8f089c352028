"""The error with which a rank turns a request down, and how it words any other."""

_LONGEST_MESSAGE = 200


class Refused(Exception):
    """A save, a restore or a transfer cannot be done. The text says why, and is shown to the user."""


def brief(error: BaseException) -> str:
    """Return the error's type and the first line of its message."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line[:_LONGEST_MESSAGE]}"
