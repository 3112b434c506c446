"""Signs URLs, which let someone without credentials make one kind of request of one file."""

from __future__ import annotations

import operator
from typing import SupportsIndex, get_args

from ...core.backend import SignedMethod
from ...core.failures import reporting
from ...core.paths import PathArg
from ...errors import InvalidArgumentError, WrongTypeError
from .registry import locate


def signed_url(url: PathArg, expires: int = 3600, method: SignedMethod = "GET") -> str:
    """A web URL with which anyone can make that request of a file on S3, GCS or Azure, for `expires` seconds.

    The file need not exist. The result is a credential, and ends early if the credentials that signed it do.
    """
    location = locate(url)
    with reporting("sign", location):
        if isinstance(expires, bool) or not isinstance(expires, SupportsIndex):
            raise WrongTypeError(f"expires must be a whole number of seconds, not {type(expires).__name__}")
        if expires < 1:
            raise InvalidArgumentError(f"expires must be at least 1 second, not {expires}")
        if method not in get_args(SignedMethod):
            raise InvalidArgumentError(f"method must be one of {', '.join(get_args(SignedMethod))}, not {method!r}")
        location.require_intact_url()
        if location.is_root:  # whose URL would list the bucket, or delete it
            raise InvalidArgumentError("the URL names no file")
        return location.backend.signed_url(location.path, method, operator.index(expires))
