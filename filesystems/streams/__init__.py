"""Provides open files over any backend.

Start at `reading` and `writing`, whose files the rest of the package uses. Python's file objects are built on them in
layers: `drafts` lets a file be changed at any offset, `raw` and `duplex` are the raw `io` streams, and `layers` adds
buffers and text.
"""
