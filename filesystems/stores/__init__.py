"""Holds the backend of each store, and makes the one that a URL needs. None is imported before that.

Start with `memory`, a small and complete backend. The others are `local`, `objects` (S3, GCS and Azure), `sftp`,
`http`, `hub` (Hugging Face), `chained` (archives and caches) and `generic` (any other protocol that fsspec knows).

To add a store:

1. Subclass `Backend`, whose methods `core/backend.py` documents, and declare its `Guarantees`. An object store
   subclasses `ObjectStore` instead, and supplies the abstract methods in `objects/client.py`.
2. Give it the constructor `(protocol, authority, options)`, which must not connect yet.
3. Add a line to `_STORES` below. docs/architecture.md lists the other tables, extras and tests that name each store.

`shared` has the parts that a remote store builds on.
"""

from __future__ import annotations

import importlib
from typing import Any

from ..core.backend import Backend
from ..errors import InvalidArgumentError, OpError, UnimplementedError

# protocol: (our module, its backend class or factory, the extra that installs the driver)
_STORES = {
    "s3": ("objects.s3", "S3Backend", "s3"),
    "gs": ("objects.gcs", "GcsBackend", "gcs"),
    "az": ("objects.azure", "AzureBackend", "azure"),
    "sftp": ("sftp.server", "SftpBackend", "sftp"),
    "http": ("http", "HttpBackend", "http"),
    "https": ("http", "HttpBackend", "http"),
    "hf": ("hub.store", "create", "hf"),
    "memory": ("memory", "MemoryBackend", ""),
}


def create(protocol: str, authority: str, options: dict[str, Any]) -> Backend:
    """Makes the backend for a protocol, without connecting yet. `authority` is the URL's bucket or host."""
    module, name, extra = _STORES.get(protocol, ("generic", "UrlBackend", ""))
    try:
        backend_class = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        backend: Backend = backend_class(protocol, authority, dict(options))
    except ImportError as error:
        advice = f"install tensorenv with its [{extra}] extra" if extra else "install it"
        raise UnimplementedError(f"the driver for {protocol}:// is missing ({error}): {advice}") from error
    except OpError:
        raise
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the URL or a storage option is wrong: {error}") from error
    return backend
