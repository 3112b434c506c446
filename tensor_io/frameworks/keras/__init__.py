"""Keras: its variables and the `objects` that hold them, and loading its own `files` into those."""
