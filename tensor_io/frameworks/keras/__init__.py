"""Adapts Keras. Start with `objects`; `hooks` has the state outside variables, and `files` loads Keras's own files."""
