"""Makes the package's loggers. They log at INFO and DEBUG only, and so are silent unless the program asks."""

import logging

from .redaction import without_secrets


def printable(text: object) -> str:
    """Shows control characters, direction overrides and stray bytes as escapes."""
    shown = str(text)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def _make_safe(entry: logging.LogRecord) -> bool:
    entry.msg, entry.args = printable(without_secrets(entry.getMessage())), ()
    return True


def logger(module: str) -> logging.Logger:
    """Gives a module's logger. No line of it shows a credential, and no file's name can forge a line."""
    log = logging.getLogger(module)
    log.addFilter(_make_safe)
    return log
