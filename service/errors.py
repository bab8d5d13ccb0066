"""Refusals that have an HTTP status of their own. Any other InputError is a 422."""

from ragtune.errors import InputError


class NotFound(InputError):
    """Nothing is stored under that name."""


class Conflict(InputError):
    """The request does not fit what has happened since."""


class Forbidden(InputError):
    """The caller's token does not allow it."""
