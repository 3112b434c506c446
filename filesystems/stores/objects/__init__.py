"""Serves the object stores: S3, GCS and Azure. Each supplies single requests, and shares all the rest.

Start with `client`, whose abstract methods are the requests that a new store must supply. `store` builds files and
directories on them, and is the class to subclass. A write goes from `writer` through `upload`, which cuts it into
parts, to `changes`, which makes the last request safe to retry.

`s3`, `gcs` and `azure` are the stores. Their `*_direct` modules send bytes past the driver, and their `*_signing`
modules make signed URLs.
"""
