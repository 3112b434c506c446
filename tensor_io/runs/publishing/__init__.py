"""Brings a model's weights to servers as patches. Start at `publisher`, and then read `follower`.

A publisher's directory is a run, whose steps are its *versions*. Some are whole bundles. The others are patches, which
`formats/bundle/patch` reads as the whole version that they give, so every call that takes a checkpoint takes one.

| module | answers |
|---|---|
| `publisher` | whether a version can be a patch, and which versions stay |
| `last_weights` | what has changed since the last version, from the one copy that is kept of it |
| `follower` | which version a live model is to get |
| `catching_up` | how each of its tensors gets there most cheaply, verified before any changes |
"""
