"""Holds the limits and the refusals that the three clouds' signed URLs have in common."""

from __future__ import annotations

from ...errors import FailedPreconditionError, InvalidArgumentError, OpError

HOUR = 3600
WEEK = 7 * 24 * HOUR


def require_at_most(longest: int, seconds: int, what: str) -> None:
    """Refuses an expiry beyond `longest`. The libraries would sign for longer, and the service then refuse the URL."""
    if seconds > longest:
        raise InvalidArgumentError(f"expires is {seconds}, and {what} lasts at most {longest} seconds")


def cannot_sign(credentials: str, instead: str) -> OpError:
    """Makes the error for credentials that have no key to sign with."""
    return FailedPreconditionError(f"{credentials} cannot sign a URL: configure {instead}")
