"""The error with which a rank turns a request down."""


class Refused(Exception):
    """A save, a restore or a transfer cannot be done. The text says why, and is shown to the user."""
