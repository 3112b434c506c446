"""What the mode of a private file or directory means for its copies."""

from __future__ import annotations

import stat


def allowed_by(limit: int) -> int:
    """The bits that a copy may have, given the whole `st_mode` of a file or a directory that limits it.

    If the group, or others, may read the limit, it hides nothing from them: so a file that a team may write to stays so
    when it is replaced. Otherwise they get no more than they have there.
    """
    reading = stat.S_IROTH | stat.S_IXOTH if stat.S_ISDIR(limit) else stat.S_IROTH
    allowed = limit | ~(stat.S_IRWXG | stat.S_IRWXO)
    for shift in (0, 3):  # others, and the group
        if limit >> shift & reading == reading:
            allowed |= stat.S_IRWXO << shift
    return allowed
