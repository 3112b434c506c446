"""Holds the parts that the remote stores share. None of them is a store itself.

- `requests` has the deadline and the retry loop, and `http_errors` says what a status or an exception means.
- `drivers` makes a driver once in each process, and `switches` and `spellings` prepare its options.
- `ranges` is a reader that makes ranged requests, and `whole_file` a writer for a store that takes only whole files.
- `direct` moves large bodies without the driver, and `redirects` keeps credentials from other origins.
"""
