"""Serves `hf://`, the repositories and buckets of the Hugging Face Hub, read-only.

Start with `store`, which has the backends. `address` parses a URL, `client` sends the requests, and `downloads` reads a
file's bytes.
"""
