"""A manager's `mirror=`: a second run, to which steps are uploaded in the background. Start at `saver`.

The run that is saved into is the *first tier*. A step keeps its number and its `sequence` in the mirror, so the steps
of both tiers have one order. A step is *owed* while the mirror should have it and does not.

| module | answers |
|---|---|
| `saver` | how a save, a pruning and a `wait` differ in a mirrored run |
| `tier` | what is known of the mirror, and which step goes next |
| `owed` | which steps are owed |
| `upload` | how one step's files get there, from one process or from a group |
| `uploader` | when the background thread works, and what becomes of its errors |
"""
